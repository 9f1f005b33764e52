"""The plain data that crosses the boundaries between packages and between processes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from batchllm.task_kinds import TASK_KINDS, TaskKind, TaskName

if TYPE_CHECKING:
    import pyarrow as pa

Row = dict[str, Any]


class Place(NamedTuple):
    """Where an image stands among a request's messages."""

    message: int
    offset: int  # in the characters of its text


class Image(NamedTuple):
    path: str
    digest: str  # the SHA-256 of the file
    page: int | None = None  # from 0, if the file is a PDF
    # These two are for an image that came inside a message. The others go before the last question.
    place: Place | None = None
    extent: tuple[int, int] | None = None  # the offset and size of its bytes in the file

    @property
    def key(self) -> str:
        """Equal for equal images. Sorted by it, a PDF's pages stay together and in order."""
        return self.digest if self.page is None else f"{self.digest}#{self.page:06}"

    @property
    def name(self) -> str:
        """For messages. Bytes from a cell wait in a scratch file, whose path would help nobody."""
        if self.place:
            return "an image in the messages"
        file = "the cell's content" if self.path.endswith(self.digest[:32]) else self.path
        return file if self.page is None else f"page {self.page + 1} of {file}"


@dataclass
class RowBatch:
    """Consecutive input rows. The lists run in parallel."""

    rows: list[Row] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    malformed: dict[int, str] = field(default_factory=dict)
    excerpts: dict[int, str] = field(default_factory=dict)  # of malformed lines
    causes: dict[int, str] = field(default_factory=dict)  # under which `status` counts those
    unterminated: set[int] = field(default_factory=set)  # last lines that have no line end
    # The same rows with their own types, when the file had types.
    table: pa.Table | None = None
    # By row and then by column: the row's images, or why they cannot be read.
    images: list[dict[str, list[Image] | str]] = field(default_factory=list)

    def problem(self, at: int, quoting: bool) -> str:
        """What is wrong with a malformed row."""
        excerpt = self.excerpts.get(at) if quoting else None
        return f"{self.malformed[at]}: {excerpt}" if excerpt else self.malformed[at]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def penalized(self) -> bool:
        return (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Constraint:
    kind: Literal["choices", "multiple", "json_schema", "regex", "grammar"]
    source: str  # what the user wrote; JSON for choices and schemas
    grammar: str = field(compare=False)  # the same in llguidance's form; choices need none
    choices: tuple[str, ...] = field(default=(), compare=False)
    # Each accepted text, and the index of its choice.
    spellings: tuple[tuple[str, int], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Settings:
    """How to answer, apart from the weights and the prompt."""

    task: TaskName = "generate"
    raw: bool = False
    chat_template: str | None = None
    template_args: str = "{}"  # JSON, to stay hashable
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None
    scores: bool = False
    logprobs: int | None = None
    max_tokens: int = 1024
    truncate: bool = False
    thinking: bool | None = None  # None leaves it to the chat template
    thinking_budget: int | None = None
    pooling: str | None = None  # None leaves it to the model's file
    # Only an OpenAI line sets these three.
    reasoning_effort: str | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()  # by token
    dimensions: int | None = None
    explains: bool = False  # for `try`: find out what the model would write in place of a label

    @property
    def kind(self) -> TaskKind:
        return TASK_KINDS[self.task]

    @property
    def is_random(self) -> bool:
        return self.sampling.temperature > 0 and self.kind.writes_text and not self.scores

    def answer_room(self, context_tokens: int) -> int:
        """The tokens that `truncate` keeps free for the answer."""
        return min(self.max_tokens, context_tokens // 2) if self.kind.writes_text else 0

    def shaping(self) -> dict[str, Any]:
        """What belongs in a request's key.

        Defaults are left out, so that a setting added in a later version changes no stored key.
        """
        values: dict[str, Any] = {}
        names = ("task", "raw", "chat_template", "template_args", "stop", "scores", "logprobs")
        from_lines = ("reasoning_effort", "logit_bias", "dimensions")
        for name in (*names, "thinking", "thinking_budget", "pooling", *from_lines):
            if getattr(self, name) != getattr(Settings, name):
                values[name] = getattr(self, name)
        for name, value in vars(self.sampling).items():
            if value != getattr(Sampling, name) and (self.is_random or name.endswith("_penalty")):
                values[name] = float(value) if name not in ("seed", "top_k") else value
        if self.constraint:
            values[self.constraint.kind] = self.constraint.source
        return values


class Span(NamedTuple):
    """A stretch of one message that came from the row and not from the job's instructions."""

    message: int
    start: int
    end: int
    may_be_cut: bool = True


class Extras(NamedTuple):
    """What only some requests have."""

    spans: tuple[Span, ...] | None = None  # None if all the text counts as the row's
    images: tuple[Image, ...] = ()
    settings: Settings | None = None  # the row's own, in place of its step's


class Key(NamedTuple):
    """Names one answer in the log."""

    setup: str  # a hash of the weights and the settings
    request: bytes  # a hash of the rendered messages and images
    repeat: int
    sample: int


class Request(NamedTuple):
    ticket: int  # its answer comes back with this number
    key: Key
    step: int  # which of the worker's settings apply
    messages: str  # JSON
    extras: Extras = Extras()


LITTLE_PROBABILITY = 0.25


class Doubt(NamedTuple):
    """The model hardly considered any of the labels."""

    share: float  # of the probability that they hold, at most
    wanted: str  # what it would have written; empty in all but the first few rows


@dataclass(slots=True)
class Answer:
    """One row of the answer log, without its key."""

    finish_reason: Literal["stop", "length", "skipped", "error"]
    output: str | None = None
    error: str | None = None
    cause: str | None = None  # of the error, or else of closing the thoughts early
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # With these three, a later run can tell whether other limits would alter the answer.
    max_tokens: int = 0
    context_tokens: int = 0
    truncated: bool = False
    reasoning: str | None = None
    confidence: float | None = None
    scores: list[float] | None = None
    labels: list[str] | None = None  # what the scores are of, where each row has its own choices
    logprobs: list[dict[str, Any]] | None = None
    embedding: Any = None
    score: float | None = None
    doubt: Doubt | None = None  # never stored

    def fail(self, cause: str, message: str) -> Answer:
        self.finish_reason, self.cause, self.error = "error", cause, message
        return self


# The result columns that come from an answer, in their order.
ANSWER_COLUMNS = (
    *("output", "parsed", "confidence", "scores", "logprobs", "reasoning", "reasoning_cut"),
    *("embedding", "score", "truncated", "finish_reason", "error", "prompt_tokens"),
    *("cached_tokens", "output_tokens", "finished_at"),
)
# Failures that other `resources` may cure.
RESOURCE_CAUSES = ("out of memory", "crash", "not a number")
LOSSY_CACHES = ("q8_0", "q4_0")
FAILED_CHECK = "check"
CUT_OFF = "cut off"  # the failure of an answer that ran out of tokens
# Why thoughts were closed early: at `thinking: N`, or to leave the answer room in `max_tokens`.
THOUGHTS_CUT = THINKING_BUDGET, THINKING_LIMIT = "thinking budget", "thinking limit"
CUTS = {
    "cut_off": "cut off by `max_tokens`",
    "truncated": "with the text cut by `truncate`",
    "reasoning_cut": "with the thoughts closed early",
}


@dataclass(frozen=True)
class ModelFiles:
    path: str
    mmproj: str | None = None
    lora: str | None = None


class Modelfile(NamedTuple):
    """What an Ollama model brings beside its weights."""

    system: str
    messages: list[dict[str, str]]
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def overlaps(self, other: Shard) -> bool:
        """A row belongs to shard I of N if its number leaves I when divided by N."""
        return (self.index - other.index) % math.gcd(self.count, other.count) == 0


@dataclass
class Counters:
    """Work done by an engine. Counters of several steps or workers add up."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    native_seconds: float = 0.0  # the part spent inside llama.cpp's decode calls
    feeding_seconds: float = 0.0  # the part spent on prompts and forced tokens
    fed_tokens: int = 0
    computed_tokens: int = 0
    slot_seconds: float = 0.0  # busy slots, summed over time

    def add(self, other: Counters) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
