"""The join of the input rows with their answers, as a stream of tables in input order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchllm.records import ANSWER_COLUMNS, Settings
from batchllm.store.answers import ANSWER_SCHEMA
from batchllm.store.carried import CarriedColumns
from batchllm.store.ledger import Ledger
from batchllm.store.parsed import parsed_column, parsed_type

MARK = {b"batchllm": b"results"}
_ORIGIN = {"source_file": pa.string(), "source_row": pa.int64()}
_ROWS_AT_ONCE = 20_000


@dataclass(frozen=True)
class Answered:
    """One model's part in one step."""

    model: str
    step: str | None
    settings: Settings
    ledger: Ledger


def _asked_for(settings: Settings) -> dict[str, bool]:
    kind = settings.constraint.kind if settings.constraint else None
    return {
        "parsed": kind == "json_schema",
        "confidence": kind == "choices",
        "scores": settings.scores,
        "logprobs": settings.logprobs is not None,
        "reasoning": bool(settings.thinking) or '"enable_thinking": true' in settings.template_args,
        "reasoning_cut": bool(settings.thinking_budget),
        "embedding": settings.task == "embed",
        "truncated": settings.truncate,
    }


class _StepColumns:
    """One step's result columns, which are the same for every model."""

    def __init__(self, parts: list[Answered]) -> None:
        self._settings, self._step = parts[0].settings, parts[0].step
        asked = [_asked_for(part.settings) for part in parts]
        names = [name for name in ANSWER_COLUMNS if any(a.get(name, True) for a in asked)]
        # A model may think unasked, and an OpenAI line may ask for log probabilities.
        possible = [
            name for name in ("reasoning", "reasoning_cut", "logprobs") if name not in names
        ]
        stored = [name for name in [*names, *possible] if name != "parsed"]
        self.answers = {part.model: part.ledger.answers(stored) for part in parts}
        names += [name for name in possible if self._first(name) is not None]
        self._names = sorted(names, key=ANSWER_COLUMNS.index)
        self._width = len(self._first("embedding") or []) if "embedding" in names else 0
        self.main = next(name for name in ("parsed", "embedding", "output") if name in names)
        if "parsed" in names and self._settings.constraint:
            outputs = (part for each in self.answers.values() for part in each.scan("output"))
            self._parsed_type = parsed_type(self._settings.constraint.source, outputs)
        self.empty = self.columns(ANSWER_SCHEMA.empty_table())

    def _first(self, column: str) -> Any:
        values = (answers.first(column) for answers in self.answers.values())
        return next((value for value in values if value is not None), None)

    def columns(self, answers: pa.Table) -> dict[str, Any]:
        columns = {name: self._column(name, answers) for name in self._names}
        if not self._step:
            return columns
        return {self._step: columns.pop(self.main)} | {
            f"{self._step}_{n}": c for n, c in columns.items()
        }

    def _column(self, name: str, answers: pa.Table) -> Any:
        constraint = self._settings.constraint
        if name == "parsed":
            whole = pc.if_else(answers["error"].is_null(), answers["output"], None)
            return parsed_column(whole.to_pylist(), self._parsed_type)
        if name == "scores" and constraint:
            lists = answers["scores"].combine_chunks()
            fields = [pc.list_element(lists, at) for at in range(len(constraint.choices))]
            return pa.StructArray.from_arrays(fields, constraint.choices, mask=lists.is_null())
        if name == "embedding" and self._width:
            return answers[name].cast(pa.list_(pa.float32(), self._width))
        return answers[name].fill_null(False) if name == "reasoning_cut" else answers[name]


class Results:
    def __init__(self, carried: CarriedColumns, parts: list[Answered]) -> None:
        self._carried, self._inputs = carried, carried.schema()
        self._samples = {part.model: part.ledger.samples for part in parts}
        steps = dict.fromkeys(part.step for part in parts)
        self._steps = [_StepColumns([p for p in parts if p.step == step]) for step in steps]
        self.models = list(self._samples)
        # The column with each step's answer.
        self.main_columns = {n: n or step.main for n, step in zip(steps, self._steps, strict=True)}
        ours = {"model": pa.string(), "sample": pa.int32()}
        ours |= {name: column.type for step in self._steps for name, column in step.empty.items()}
        self._order = [name for name in [*ours, *_ORIGIN] if name != "finished_at"]
        self._order += ["finished_at"] * ("finished_at" in ours)
        ours |= _ORIGIN
        # Some readers ignore letter case in column names.
        reserved = {name.lower() for name in ours}
        taken = reserved | {name.lower() for name in self._inputs.names}
        self.input_names = {}
        for original in self._inputs.names:
            name = original
            while original.lower() in reserved and name.lower() in taken:
                name = f"input_{name}"
            taken.add(name.lower())
            self.input_names[original] = name
        fields = zip(self.input_names.values(), self._inputs.types, strict=True)
        self.schema = pa.schema([*fields, *((name, ours[name]) for name in self._order)], MARK)

    def __iter__(self) -> Iterator[pa.Table]:
        """Only rows that every step has answered. It can be read once."""
        return (table for table, _ in self.numbered())

    def numbered(self) -> Iterator[tuple[pa.Table, Any]]:
        """Each table, and the number of the input row behind each of its rows."""
        at_once = max(1, _ROWS_AT_ONCE // sum(self._samples.values()))
        if any("embedding" in n or "logprobs" in n for s in self._steps for n in s.empty):
            at_once = max(1, at_once // 10)
        before = 0
        for origins, inputs in self._carried.tables(self._inputs):
            for start in range(0, len(origins[0]), at_once):
                columns = [column[start : start + at_once] for column in (*origins, *inputs)]
                tables, rows = zip(*(self._joined(m, columns) for m in self._samples), strict=True)
                table, numbers = pa.concat_tables(tables), np.concatenate(rows)
                if len(tables) > 1:
                    table = table.take(numbers.argsort(kind="stable"))
                if len(table):
                    yield table, before + start + np.sort(numbers)
            before += len(origins[0])

    def _joined(self, model: str, carried: list[Any]) -> tuple[pa.Table, Any]:
        samples = self._samples[model]
        count = len(carried[0]) * samples
        answers = [step.answers[model].take(count) for step in self._steps]
        answered = [pc.is_valid(table["finish_reason"]).to_numpy() for table in answers]
        entries = np.flatnonzero(np.logical_and.reduce(answered))
        rows = entries // samples
        if len(entries) < count or samples > 1:
            carried = [column.take(rows) for column in carried]
            answers = [table.take(entries) for table in answers]
        ours = dict(zip(_ORIGIN, carried, strict=False))
        ours |= {
            "model": pa.repeat(model, len(rows)),
            "sample": (entries % samples).astype("int32"),
        }
        for step, table in zip(self._steps, answers, strict=True):
            ours |= step.columns(table)
        columns = [*carried[len(_ORIGIN) :], *(ours[name] for name in self._order)]
        return pa.table(columns, schema=self.schema), rows
