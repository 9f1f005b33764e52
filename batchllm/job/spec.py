"""The keys that say what a job asks. The reference page and the JSON Schema come from `Spec`."""

from enum import EnumType
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from batchllm.inputs.finding import OwnFile, pattern_of
from batchllm.job.input_spec import InputSpec
from batchllm.job.machine_spec import Resources, Slurm
from batchllm.job.section import Section
from batchllm.job.values import (
    FilePath,
    Many,
    NonEmpty,
    TemplateText,
    as_typed,
    inline_or_file,
    model_source,
    named_file,
    says_something,
    schema_or_file,
    switch_or_budget,
)
from batchllm.job.yaml_source import as_json
from batchllm.task_kinds import TASK_KINDS, TaskKind, TaskName

TEMPLATE_KEYS = ("system", "prompt", "query")


class Penalties(Section):
    repeat: float = Field(default=1, gt=0)
    """Divides the logit of each token that the answer already has. 1 is off."""
    presence: float = 0
    """Subtracted from the logit of each token that the answer already has."""
    frequency: float = 0
    """Subtracted from a token's logit once for each time that the answer has it."""


class SamplingKeys(Section):
    max_tokens: int = Field(default=1024, ge=1, le=1 << 24)
    """The longest answer, thoughts included."""
    temperature: float = Field(default=0, ge=0)
    """0 always takes the likeliest token."""
    top_k: int = Field(default=0, ge=0, le=1 << 24)
    """Sample from this many of the likeliest tokens. 0 is off."""
    top_p: float = Field(default=1, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    min_p: float = Field(default=0, ge=0, le=1)
    """Leave out tokens that are less likely than this share of the likeliest."""
    penalties: Penalties | None = None
    """Make repeats less likely."""
    seed: int = 0
    """Another seed draws other samples."""
    stop: Many[NonEmpty] = []
    """Texts that end the answer. They are removed from it."""
    thinking: Annotated[bool | int, BeforeValidator(switch_or_budget)] | None = None
    """`false`, `true`, or the most tokens to think for. Default: as the chat template has it."""


class ModelSpec(SamplingKeys):
    source: Annotated[str, BeforeValidator(model_source)]
    """A GGUF file, a safetensors folder, `hf:OWNER/REPO` or `ollama:NAME:TAG`."""
    name: NonEmpty | None = None
    """The value of the `model` column. Default: the file's or repository's name."""
    mmproj: Annotated[str, BeforeValidator(model_source)] | None = None
    """The projector of a vision model: a GGUF file or a model to convert. Default: its own."""
    lora: Annotated[str, BeforeValidator(model_source)] | None = None
    """A LoRA adapter: a GGUF file or a PEFT folder, local or `hf:`."""
    chat_template: Annotated[str, BeforeValidator(partial(inline_or_file, r"\{[{%]"))] | None = None
    """A Jinja template, or a file with one, in place of the model's own."""
    template_args: Annotated[dict[str, Any], BeforeValidator(lambda v: as_json(v, True))] = {}
    """Variables for the chat template, such as `reasoning_effort`."""
    pooling: (
        Annotated[Literal["mean", "cls", "last"], BeforeValidator(lambda v: str(v).lower())] | None
    ) = None
    """For `task: embed`: how the tokens' vectors become one (`mean`, `cls` or `last`)."""
    samples: int | None = Field(default=None, ge=1, le=10_000)
    """This model's answers for each row, in place of the job's `samples`."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str | Path) else value


def _rows_or_file(value: Any) -> Any:
    if not isinstance(value, dict):
        return as_typed(value) if isinstance(value, list | tuple) else value
    if value.keys() & {"answer", "output"}:
        return [as_typed(value)]
    return {"path" if key == "file" else key: item for key, item in value.items()}


Examples = Annotated[
    Annotated[list[dict[str, Any]], Tag("[rows]")] | Annotated[InputSpec, Tag("[file]")],
    Discriminator(lambda value: "[rows]" if isinstance(value, list) else "[file]"),
    BeforeValidator(_rows_or_file),
]


class PromptKeys(SamplingKeys):
    system: TemplateText | None = None
    """The system message: a Jinja template, or `{file: PATH}`."""
    prompt: Annotated[TemplateText, Field(min_length=1)] | None = None
    """The user message, in the same forms. Default: the row's own, such as its `messages`."""
    examples: Examples | None = None
    """Rows with an `answer`, or a file of them. The model sees them as earlier turns."""
    raw: bool = False
    """Send the prompt as it is, with no chat template."""
    images: Many[NonEmpty] = []
    """Columns that hold image paths (relative to the input file) or image bytes."""
    when: NonEmpty | None = None
    """A Jinja condition. Rows for which it is false, blank or missing are skipped."""
    each: NonEmpty | None = None
    """A Jinja expression that gives a list. The prompt runs for each element, as `item`."""
    check: NonEmpty | None = None
    """A Jinja condition on the row, `output` and `parsed`. An answer must pass it."""
    attempts: int = Field(default=1, ge=1, le=100)
    """How often an answer is sampled in all, until one passes `check`."""
    truncate: bool = False
    """Cut the row's text when the prompt is too long for the model. Otherwise the row fails."""
    choices: Annotated[Many[NonEmpty], Field(min_length=2)] | None = None
    """The answer is one of these: labels, or each label with its definition. Adds `confidence`."""
    choices_from: NonEmpty | None = None
    """The column with each row's own choices. Adds `confidence`."""
    multiple: bool = False
    """The answer is any number of the choices, as a list in `parsed`."""
    json_schema: (
        Annotated[dict[str, Any], BeforeValidator(schema_or_file), AfterValidator(says_something)]
        | None
    ) = None
    """The answer is JSON in this schema: inline, a file or a pydantic class. Adds `parsed`."""
    regex: NonEmpty | None = None
    """The answer matches this regular expression."""
    grammar: Annotated[str, BeforeValidator(partial(inline_or_file, r"::=|start\s*:"))] | None = (
        None
    )
    """The answer fits this Lark or GBNF grammar, given inline or as a file."""
    scores: bool = False
    """With `choices`: give each one's probability in `scores`, and pick the highest."""
    logprobs: int | None = Field(default=None, ge=0, le=100)
    """Give each output token's log probability, and this many alternatives."""
    task: TaskName = "generate"
    """`embed` writes a normalised vector to `embedding`, and `rerank` a number to `score`."""
    query: Annotated[TemplateText, Field(min_length=1)] | None = None
    """For `task: rerank`: what `prompt` is scored against, in the same forms."""
    definitions: SkipJsonSchema[dict[str, str] | None] = None  # if `choices` was a mapping
    # The paths behind `{file: PATH}` and `examples`, by their key.
    read_from: SkipJsonSchema[dict[str, OwnFile]] = Field(default={}, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _unfold(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        paths = {key: named_file(value.get(key)) for key in TEMPLATE_KEYS}
        value = {**value, "read_from": {k: OwnFile(path) for k, path in paths.items() if path}}
        if isinstance(choices := value.get("choices"), EnumType):
            members: list[Any] = list(choices)
            value["choices"] = [member.value for member in members]
        elif choices is not None and hasattr(choices, "tolist"):  # such as a column's unique values
            value["choices"] = choices.tolist()
        elif isinstance(choices, dict):
            texts = {label: as_typed(text) for label, text in choices.items()}
            defined = {n: "" if text is None else choices[n] for n, text in texts.items()}
            value |= {"choices": list(choices), "definitions": defined}
        return value

    @model_validator(mode="after")
    def _note_the_examples_file(self) -> Self:
        if isinstance(entry := self.examples, InputSpec) and entry.table is None:
            self.read_from["examples"] = OwnFile(str(pattern_of(entry)), entry.sheet)
        return self

    @property
    def has_labels(self) -> bool:
        return bool(self.choices or self.choices_from)

    @property
    def has_confidence(self) -> bool:
        return self.has_labels and not self.multiple

    @property
    def kind(self) -> TaskKind:
        return TASK_KINDS[self.task]

    @property
    def is_a_chat(self) -> bool:
        return self.kind.writes_text and not self.raw


class StepSpec(PromptKeys):
    name: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The step's column, and the variable by which later steps read its answer."""
    model: ModelSpec | None = None
    """This step's own model: a name from `models`, a source, or a whole entry."""


class Spec(PromptKeys):
    extends: Many[str] = []
    """Files to take defaults from."""
    models: Many[ModelSpec] = []
    """Required. Every model answers every row."""
    inputs: Many[InputSpec] = []
    """Required. Files, globs or folders."""
    output: FilePath | None = None
    """Required. The folder for the results."""
    keep: Many[str] | None = None
    """The input columns to carry into the results. Default: all."""
    samples: int = Field(default=1, ge=1, le=10_000)
    """Answers for each row and model. They differ only with a `temperature` above 0."""
    steps: Many[StepSpec] = []
    """Several prompts for each row, which can read each other's answers."""
    publish: Literal["one_file", "per_file"] = "one_file"
    """`per_file` writes a file in `results/` for each input file, in place of `results.parquet`."""
    accumulate: bool = False
    """Keep the results of rows that have left the inputs."""
    max_failed: float = Field(default=0, ge=0, le=1)
    """The share of a run's rows that may fail before it exits with code 3."""
    checkpoint_seconds: float = Field(default=30, gt=0)
    """The most finished work that a kill can cost."""
    resources: Resources = Field(default_factory=Resources)
    """The planner decides whatever is left out."""
    slurm: Slurm = Field(default_factory=Slurm)
    """For `batchllm slurm`."""

    @property
    def own_files(self) -> list[OwnFile]:
        return [file for keys in (self, *self.steps) for file in keys.read_from.values()]
