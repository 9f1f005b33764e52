"""What a parent and its child processes send each other, as pickles over private pipes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from batchllm.records import Answer, Counters, ModelFiles, Settings


@dataclass(frozen=True)
class Assignment:
    """One model, and the settings of each step that it is to answer."""

    files: ModelFiles
    steps: list[Settings]
    today: datetime
    kernel_code: bytes = b""  # if the plan has our kernels
    is_on_trial: bool = False  # if the plan is one that gives way when its workers cannot start

    @property
    def embeds(self) -> bool:
        return not self.steps[0].kind.writes_text

    @property
    def pooling(self) -> str | None:
        return "rank" if self.steps[0].kind.takes_a_query else self.steps[0].pooling


class Call(NamedTuple):
    function: str  # by name, because the parent cannot import it
    arguments: tuple[Any, ...]


class LogTo(NamedTuple):
    path: str


class Environment(NamedTuple):
    variables: dict[str, str]


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    error: Exception


class Loading(NamedTuple):
    share: float


class Report(NamedTuple):
    """A worker's first report says that it is ready, and every one that it is alive."""

    answers: list[tuple[int, Answer]]
    counters: Counters  # since the last report
    busy_slots: int


class Exited(NamedTuple):
    code: int
