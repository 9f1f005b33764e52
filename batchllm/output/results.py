"""The join of the input rows with their answers, as a stream of tables in input order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchllm.output.step_columns import StepColumns
from batchllm.pipeline.selection import Selection

MARK = {b"batchllm": b"results"}
_ORIGIN = {"source_file": pa.string(), "source_row": pa.int64()}
_ROWS_AT_ONCE = 20_000
_DOCUMENT = {"text", "pages"}


class Results:
    def __init__(self, selection: Selection, explode: str | None = None) -> None:
        """The step `explode` gets a row for each item, as a job without steps always does."""
        job, self._carried = selection.job, selection.carried
        self._inputs = self._carried.schema()
        tables = {task: selection.table(task) for task in job.tasks}
        self._samples = {task.name: task.samples for task in job.tasks}
        self._entries_a_row = max(t.size for t in tables.values()) * len(self._samples)
        self._entries_a_row //= max(1, selection.rows)
        exploded = next((step.each for step in job.steps if step.name == explode), None)
        # The tables in which some OpenAI lines ask for several answers, by model.
        self._split_lines = {
            task.name: table
            for task, table in tables.items()
            if not (task.step.name or task.step.prompt) and table.has_items
        }
        self.has_items = exploded is not None or bool(self._split_lines)
        self._steps = [
            StepColumns(
                {task: table for task, table in tables.items() if task.step is step},
                is_exploded=self.has_items and step.name == explode,
            )
            for step in job.steps
        ]
        self.models = list(self._samples)
        named = zip(job.steps, self._steps, strict=True)
        # The column with each step's answer.
        self.main_columns = {step.name: step.name or columns.main for step, columns in named}
        # A document is held once, however many of its chunks have a row. Parquet can do that for
        # a text, but a list can only be left out of the later rows.
        whole = set(exploded.variables if exploded else ())
        whole |= _DOCUMENT if whole & _DOCUMENT and {*self._inputs.names} >= _DOCUMENT else set()
        cut = [field for field in self._inputs if field.name in whole]
        self._repeated = {field.name for field in cut if field.type == pa.string()}
        self._in_first_rows = [f.name for f in cut if f.name == "pages" and f.type.num_fields]
        self._in_first_rows += ["body"] * bool(self._split_lines and "body" in self._inputs.names)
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
        text_once = pa.dictionary(pa.int32(), pa.string())
        types = (text_once if f.name in self._repeated else f.type for f in self._inputs)
        fields = zip(self.input_names.values(), types, strict=True)
        self.schema = pa.schema([*fields, *((name, ours[name]) for name in self._order)], MARK)

    def __iter__(self) -> Iterator[pa.Table]:
        """Only rows that every step has answered. It can be read once."""
        return (table for table, _ in self.numbered())

    def numbered(self) -> Iterator[tuple[pa.Table, Any]]:
        """Each table, and the number of the input row behind each of its rows."""
        at_once = max(1, _ROWS_AT_ONCE // max(1, self._entries_a_row))
        if any("embedding" in n or "logprobs" in n for s in self._steps for n in s.empty):
            at_once = max(1, at_once // 10)
        before = 0
        for origins, inputs in self._carried.tables(self._inputs):
            for start in range(0, len(origins[0]), at_once):
                columns = [column[start : start + at_once] for column in (*origins, *inputs)]
                for at, name in enumerate(self._inputs.names, len(origins)):
                    if name in self._repeated:
                        columns[at] = columns[at].dictionary_encode()
                joined = (self._joined(model, columns, before + start) for model in self.models)
                tables, rows = zip(*joined, strict=True)
                table, numbers = pa.concat_tables(tables), np.concatenate(rows)
                if len(tables) > 1:
                    table = table.take(numbers.argsort(kind="stable"))
                if len(table):
                    yield table, before + start + np.sort(numbers)
            before += len(origins[0])

    def choices(self, model: str, row: int, sample: int) -> list[int]:
        """For each answer that an OpenAI line asks for, which of its `n` it is."""
        if not (table := self._split_lines.get(model)):
            return [0]
        cell = row * table.samples + sample
        entries = table.entries_of(range(cell, cell + 1))
        return list(map(int, table.choices[entries.start : entries.stop]))

    def _joined(self, model: str, carried: list[Any], first_row: int) -> tuple[pa.Table, Any]:
        samples, count = self._samples[model], len(carried[0])
        cells = range(first_row * samples, (first_row + count) * samples)
        taken = [(step.is_exploded, *step.take(model, cells)) for step in self._steps]
        # Each result row's cell, and which of an exploded step's values it has.
        shown = next((own for is_exploded, _, _, own in taken if is_exploded), taken[0][-1])
        answered = [done if is_exploded else done[shown] for is_exploded, _, done, _ in taken]
        values = np.flatnonzero(np.logical_and.reduce(answered))
        shown = shown[values]
        rows = shown // samples
        are_as_they_come = len(rows) == count and samples == 1 and not self.has_items
        ours = {"model": pa.repeat(model, len(rows)), "sample": (shown % samples).astype("int32")}
        for is_exploded, columns, _, _ in taken:
            for name, column in columns.items():
                picked = values if is_exploded else shown
                ours[name] = column if are_as_they_come else column.take(picked)
        if not are_as_they_come:
            picks = dict.fromkeys(self._inputs.names, rows)
            for name in self._in_first_rows:
                is_later = ours["item_index"].fill_null(0).to_numpy() > 0
                picks[name] = pa.array(rows, mask=is_later)
            all_picks = [rows] * len(_ORIGIN) + list(picks.values())
            carried = [column.take(pick) for column, pick in zip(carried, all_picks, strict=True)]
        ours |= dict(zip(_ORIGIN, carried, strict=False))
        ordered = [*carried[len(_ORIGIN) :], *(ours[name] for name in self._order)]
        return pa.table(ordered, schema=self.schema), rows
