"""What a job's `task` can be. The rest of the code asks for these traits, and never for a name.

A new kind needs a line here, a `Work` in the engine, and its column in the answer log.
"""

from dataclasses import dataclass
from typing import Literal

TaskName = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class TaskKind:
    column: str  # the result column with its answer
    endpoints: tuple[str, ...]  # in OpenAI's batch files
    # Or else the model takes plain text in one piece, and gives one pooled output.
    writes_text: bool
    gives_vectors: bool = False  # which no template can read
    takes_a_query: bool = False  # beside the prompt


TASK_KINDS: dict[TaskName, TaskKind] = {
    "generate": TaskKind("output", ("chat/completions", "completions", "responses"), True),
    "embed": TaskKind("embedding", ("embeddings",), writes_text=False, gives_vectors=True),
    "rerank": TaskKind("score", (), writes_text=False, takes_a_query=True),
}


def task_for(endpoint: str) -> TaskName | None:
    return next((name for name, kind in TASK_KINDS.items() if endpoint in kind.endpoints), None)
