"""A checked job, unfolded into tasks: one for each model and step."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from batchllm.inputs.files import InputFile
from batchllm.job.choices import Choices, ChoicesFrom, listing
from batchllm.job.conditions import Condition
from batchllm.job.items import Each
from batchllm.job.messages import CONVERSATIONS, chat_column
from batchllm.job.spec import ModelSpec, PromptKeys, SamplingKeys, Spec
from batchllm.job.templates import Template
from batchllm.records import Constraint, Modelfile, Row, Settings


class Turn(NamedTuple):
    role: str
    text: str
    marked: list[tuple[int, int]]  # the stretches that are data, and not the job's instructions


@dataclass(frozen=True)
class Step:
    name: str | None  # None in a job without `steps`
    keys: PromptKeys  # with the job's filled in
    system: Template | None
    prompt: Template | None
    conditions: tuple[Condition, ...]
    each: Each | None
    check: Condition | None
    constraint: Constraint | None
    reads: tuple[str, ...]  # earlier steps
    prompt_reads: tuple[str, ...]  # without those that only its check reads
    columns: tuple[str, ...]  # the input columns that shape its prompt, through those steps too
    wave: int  # steps of one wave do not depend on each other
    query: Template | None = None
    choices_from: ChoicesFrom | None = None
    confidences: tuple[str, ...] = ()  # of earlier steps, as it reads them: NAME_confidence
    examples: tuple[Turn, ...] = ()

    @property
    def reads_whole_rows(self) -> bool:
        parts = (self.system, self.query, self.prompt, self.each)
        return any(part and part.reads_whole_row for part in parts)

    @property
    def answers_in_json(self) -> bool:
        return self.keys.multiple or self.keys.json_schema is not None

    @property
    def scores_own_choices(self) -> bool:
        """Only then does the log have `labels`."""
        return bool(self.choices_from) and self.keys.scores

    @property
    def definitions(self) -> str:
        """As the model is shown them."""
        texts = self.keys.definitions or {}
        choices = {label: texts.get(label, "").strip() for label in self.keys.choices or []}
        return listing(choices, self.keys.multiple)

    def after_the_prompt(self, choices: Choices) -> str:
        """What a row's own labels stand for, unless a template shows that itself."""
        assert self.choices_from
        if any(t and self.choices_from.name in t.variables for t in (self.system, self.prompt)):
            return ""
        listed = listing(choices, self.keys.multiple)
        return f"\n\n{listed}" if listed else ""

    @cached_property
    def each_column(self) -> str | None:
        """The column whose elements are the items, if `each` is just that."""
        name = self.each.bare_name if self.each else None
        return None if name in self.reads else name

    @cached_property
    def image_columns(self) -> list[str]:
        """The row's columns that hold images. `images: item` stands for the column of `each`."""
        listed = self.each_column
        return [listed if listed and name == "item" else name for name in self.keys.images]

    def columns_in(self, row: Row) -> tuple[str, ...]:
        """With `conversations`, in the rows that take their messages from there."""
        if "messages" in self.columns and chat_column(row) == CONVERSATIONS:
            return (*self.columns, CONVERSATIONS)
        return self.columns


@dataclass(frozen=True, eq=False)
class Task:
    name: str  # the value of the `model` column
    step: Step
    model: ModelSpec
    settings: Settings
    samples: int
    sampling_layers: tuple[SamplingKeys, ...] = ()  # what the job, the model and the step say
    # An Ollama model's. It stays unread while the output holds answers computed without it.
    modelfile: Modelfile | Literal["unread"] | None = None

    @property
    def label(self) -> str:
        return f"{self.name} / {self.step.name}" if self.step.name else self.name


@dataclass(frozen=True)
class Job:
    path: Path | None
    spec: Spec
    output: Path
    steps: list[Step]
    tasks: list[Task]  # by model, then by step
    columns: list[str]  # the input columns that the job names
    first_columns: list[str]  # those of the first rows, whose spelling holds for all files
    listed_files: list[InputFile]  # when it was loaded

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys(task.name for task in self.tasks))

    @property
    def waves(self) -> int:
        return 1 + max(step.wave for step in self.steps)

    @property
    def reads_whole_rows(self) -> bool:
        return any(step.reads_whole_rows for step in self.steps)

    def upstream(self, task: Task) -> list[Task]:
        return [t for t in self.tasks if t.name == task.name and t.step.name in task.step.reads]


def with_sampling(settings: Settings, keys: SamplingKeys) -> Settings:
    """Apply the sampling keys that were written down."""
    given = keys.model_dump(include=set(SamplingKeys.model_fields), exclude_unset=True)
    penalties = {f"{name}_penalty": value for name, value in given.pop("penalties", {}).items()}
    if (thinking := given.pop("thinking", None)) is not None:
        budget = None if isinstance(thinking, bool) else thinking
        settings = replace(settings, thinking=bool(thinking), thinking_budget=budget)
    return replace(
        settings,
        max_tokens=given.pop("max_tokens", settings.max_tokens),
        stop=tuple(given.pop("stop", settings.stop)),
        sampling=replace(settings.sampling, **given, **penalties),
    )


def settings_for(step: Step, model: ModelSpec, layers: Iterable[SamplingKeys]) -> Settings:
    settings = Settings(
        task=step.keys.task,
        raw=step.keys.raw,
        chat_template=model.chat_template,
        template_args=json.dumps(model.template_args, sort_keys=True),
        constraint=step.constraint,
        scores=step.keys.scores,
        logprobs=step.keys.logprobs,
        truncate=step.keys.truncate,
        pooling=model.pooling if step.keys.kind.gives_vectors else None,
    )
    for layer in layers:
        settings = with_sampling(settings, layer)
    if settings.raw or not settings.kind.writes_text:  # these have no chat template
        settings = replace(settings, thinking=None, thinking_budget=None)
    # A constraint says where its answer ends; an inherited stop string would break it.
    return replace(settings, stop=()) if step.constraint or step.choices_from else settings
