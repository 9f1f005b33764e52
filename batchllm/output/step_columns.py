"""One step's result columns, which are the same for every model."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchllm.job.tasks import Task
from batchllm.output.parsed import parsed_column, parsed_type
from batchllm.pipeline.answers import ANSWER_SCHEMA
from batchllm.pipeline.carried import common_type, converted, fits_parquet, typed
from batchllm.pipeline.item_lists import NO_CELLS, Items, gathered
from batchllm.pipeline.request_table import RequestTable
from batchllm.records import ANSWER_COLUMNS
from batchllm.task_kinds import TASK_KINDS

Columns = dict[str, Any]
# A model may think unasked, and an OpenAI line may ask for log probabilities.
_MAY_COME_UNASKED = ("reasoning", "reasoning_cut", "logprobs")


def _asked_for(task: Task) -> dict[str, bool]:
    settings = task.settings
    return {
        **{each.column: each is settings.kind for each in TASK_KINDS.values()},
        "output": True,
        "parsed": task.step.answers_in_json,
        "confidence": task.step.keys.has_confidence,
        "scores": settings.scores,
        "logprobs": settings.logprobs is not None,
        "reasoning": bool(settings.thinking) or '"enable_thinking": true' in settings.template_args,
        "reasoning_cut": bool(settings.thinking_budget),
        "truncated": settings.truncate,
    }


class StepColumns:
    def __init__(self, tables: dict[Task, RequestTable], is_exploded: bool) -> None:
        """An exploded step has a result row for each item. Otherwise, items become lists."""
        first = next(iter(tables))
        self._step, self._settings, self.is_exploded = first.step, first.settings, is_exploded
        self._tables = {task.name: table for task, table in tables.items()}
        asked = [_asked_for(task) for task in tables]
        names = [name for name in ANSWER_COLUMNS if any(a.get(name, True) for a in asked)]
        possible = [name for name in _MAY_COME_UNASKED if name not in names]
        stored = [name for name in [*names, *possible] if name != "parsed"]
        stored += ["item"] if is_exploded else []
        stored += ["labels"] if self._step.scores_own_choices else []
        self._answers = {model: table.answers(stored) for model, table in self._tables.items()}
        names += [name for name in possible if self._first(name) is not None]
        self._names = sorted(names, key=ANSWER_COLUMNS.index)
        self._width = self._common_width() if "embedding" in names else 0
        self.main = "parsed" if "parsed" in names else self._settings.kind.column
        if self._step.keys.multiple:
            self._parsed_type = pa.list_(pa.string())
        elif "parsed" in names and self._settings.constraint:
            self._parsed_type = parsed_type(self._settings.constraint.source, self._scan("output"))
        self._item_type = _item_type(self._scan("item")) if is_exploded else pa.null()
        self.empty = self._columns(ANSWER_SCHEMA.empty_table(), NO_CELLS)

    def _scan(self, column: str) -> Any:
        return (part for answers in self._answers.values() for part in answers.scan(column))

    def _first(self, column: str) -> Any:
        values = (answers.first(column) for answers in self._answers.values())
        return next((value for value in values if value is not None), None)

    def _common_width(self) -> int:
        """Of the embeddings, or 0 if OpenAI lines have asked for several `dimensions`."""
        width = len(self._first("embedding") or [])
        if any(file.any_shortened for table in self._tables.values() for file in table.files):
            for column in self._scan("embedding"):
                if pc.any(pc.not_equal(pc.list_value_length(column), width)).as_py():
                    return 0
        return width

    def take(self, model: str, cells: range) -> tuple[Columns, NDArray[np.bool_], NDArray[np.intp]]:
        """The next cells' columns, and for each value whether it is answered, and its cell."""
        table, prefix = self._tables[model], f"{self._step.name}_" if self._step.name else ""
        items = table.items(cells) if self._step.each or self.is_exploded else None
        answers = self._answers[model].take(len(items.indexes) if items else len(cells))
        columns = self._columns(answers, items)
        is_answered = np.asarray(pc.is_valid(columns[f"{prefix}finish_reason"]))
        return (
            columns,
            is_answered,
            items.cells if items and self.is_exploded else np.arange(len(cells)),
        )

    def _columns(self, answers: pa.Table, items: Items | None) -> Columns:
        columns = {name: self._column(name, answers) for name in self._names}
        if self._step.each and items and not self.is_exploded:
            columns = gathered(columns, items)
        if name := self._step.name:
            main = columns.pop(self.main)
            columns = {name: main} | {f"{name}_{n}": column for n, column in columns.items()}
        if not (self.is_exploded and items):
            return columns
        return {
            "item": converted(_items(answers["item"]), self._item_type),
            "item_index": pa.array(items.indexes, mask=items.indexes < 0),
            **columns,
        }

    def _column(self, name: str, answers: pa.Table) -> Any:
        constraint = self._settings.constraint
        if name == "parsed":
            whole = pc.if_else(answers["error"].is_null(), answers["output"], None)
            return parsed_column(whole.to_pylist(), self._parsed_type)
        if name == "scores" and self._step.scores_own_choices:
            return _named_scores(answers["labels"], answers["scores"])
        if name == "scores" and constraint:
            lists = answers["scores"].combine_chunks()
            fields = [pc.list_element(lists, at) for at in range(len(constraint.choices))]
            return pa.StructArray.from_arrays(fields, constraint.choices, mask=lists.is_null())
        if name == "embedding" and self._width:
            return answers[name].cast(pa.list_(pa.float32(), self._width))
        return answers[name].fill_null(False) if name == "reasoning_cut" else answers[name]


def _named_scores(labels: pa.ChunkedArray, scores: pa.ChunkedArray) -> pa.Array:
    """A list of `{choice, score}`, as one struct cannot have each row's own fields."""
    fields = [pc.list_flatten(column).combine_chunks() for column in (labels, scores)]
    lengths = pc.list_value_length(scores).fill_null(0).to_numpy()
    return pa.ListArray.from_arrays(
        np.concatenate([[0], np.cumsum(lengths)]),
        pa.StructArray.from_arrays(fields, ["choice", "score"]),
        mask=scores.combine_chunks().is_null(),
    )


def _items(texts: pa.ChunkedArray) -> pa.Array:
    return typed([json.loads(text) if text else None for text in texts.to_pylist()])


def _item_type(columns: Any) -> pa.DataType:
    """As with an input's column: where the type varies, it is text."""
    kinds = {_items(column).type for column in columns} - {pa.null()}
    kind = common_type(*sorted(kinds, key=str)) if kinds else pa.string()
    return kind if fits_parquet(kind) else pa.string()
