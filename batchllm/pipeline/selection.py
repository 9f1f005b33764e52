"""Some of a job's units, with each task's requests as the answers so far make them.

A step that reads others is rendered when its table is first asked for, and again only if the
answers that it reads have changed.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchllm.disk import digest_of
from batchllm.job.tasks import Task
from batchllm.pipeline import repeats
from batchllm.pipeline.answers import Answers
from batchllm.pipeline.carried import CarriedColumns
from batchllm.pipeline.checks import Checker, checked_columns
from batchllm.pipeline.item_lists import gathered
from batchllm.pipeline.pending import Chosen
from batchllm.pipeline.rendering import Earlier, constant_head
from batchllm.pipeline.request_files import Kind, RequestFile
from batchllm.pipeline.request_table import Mask, RequestTable, State
from batchllm.pipeline.staging import FIRST_VERSION
from batchllm.pipeline.units import Unit
from batchllm.texts import parse_json

if TYPE_CHECKING:
    from batchllm.pipeline.workspace import Workspace


@dataclass(frozen=True)
class _Level:
    """A task's requests as they are rendered, or after so many passes of its check."""

    table: RequestTable
    versions: list[str]  # of each unit's requests

    def answered_version(self, unit: int) -> str:
        return digest_of(self.versions[unit], self.table.standing.versions[unit])


class Selection:
    """Here, units are known by their number in `units`."""

    def __init__(self, workspace: Workspace, units: list[Unit]) -> None:
        self.workspace, self.job, self.units = workspace, workspace.job, units
        self._staging = workspace.staging
        self.unit_rows = [self._staging.facts(unit).rows for unit in units]
        self._first_rows: list[int] = np.cumsum([0, *self.unit_rows]).tolist()
        self.rows = self._first_rows[-1]
        self._levels: dict[Task, list[_Level]] = {}
        self._unchanged: dict[Task, _Level] = {}  # first levels, which a refresh may find again

    @cached_property
    def carried(self) -> CarriedColumns:
        keep = None if self._staging.wanted.all_columns else self.job.spec.keep
        return CarriedColumns(list(map(self._staging.carried, self.units)), keep, self.job.columns)

    def table(self, task: Task) -> RequestTable:
        return self._levels_of(task)[-1].table

    def tables_behind(self, task: Task) -> list[RequestTable]:
        """With those of the attempts that failed its check."""
        return [level.table for level in self._levels_of(task)]

    def version(self, task: Task, unit: int) -> str:
        """Differs whenever a unit's requests or their answers do."""
        return self._levels_of(task)[-1].answered_version(unit)

    def refresh(self, tasks: Iterable[Task] | None = None) -> None:
        """Look at the log again, for these tasks and those that run after them."""
        tasks = list(self.job.tasks if tasks is None else tasks)
        wave = min((task.step.wave for task in tasks), default=self.job.waves)
        for task in [task for task in self._levels if task in tasks or task.step.wave > wave]:
            self._levels.pop(task)[0].table.forget()

    def choose(self, task: Task, mask: Mask) -> Chosen:
        """Some of a task's entries, with their prompts."""
        levels = self._levels_of(task)
        units = levels[-1].table.units_with(mask)
        files = self._files(task, levels[:-1], levels[-1].versions, units, with_prompts=True)
        return Chosen(levels[-1].table, mask, files, constant_head(task))

    def counts(self, groups: NDArray[np.uint32], count: int) -> NDArray[np.int64]:
        """For each group of input rows, its result rows in each State."""
        found = np.zeros((count, len(State)), np.int64)
        for name in self.job.model_names:
            tables = [self.table(task) for task in self.job.tasks if task.name == name]
            if self.job.spec.each or (not self.job.spec.steps and tables[0].has_items):
                are_shown = ~tables[0].of_kind(Kind.NO_ITEMS)
                states, owners = tables[0].states[are_shown], tables[0].for_entries(groups)
                owners = owners[are_shown]
            else:
                states = np.minimum.reduce([table.least_by_cell(table.states) for table in tables])
                owners = np.repeat(groups, tables[0].samples)
            for state in State:
                found[:, state] += np.bincount(owners[states == state], minlength=count)
        return found

    def _levels_of(self, task: Task) -> list[_Level]:
        if task not in self._levels:
            levels = [self._first_level(task)]
            while task.step.check and not levels[-1].table.is_checked:
                versions = list(map(levels[-1].answered_version, range(len(self.units))))
                files = list(self._files(task, levels, versions, range(len(self.units))).values())
                is_last = len(levels) == task.step.keys.attempts
                is_checked = is_last or not any(file.any_retried for file in files)
                levels.append(_Level(levels[0].table.with_files(files, is_checked), versions))
            self._levels[task] = levels
        return self._levels[task]

    def _first_level(self, task: Task) -> _Level:
        numbers, upstream = range(len(self.units)), self.job.upstream(task)
        versions = [
            digest_of([self.version(other, n) for other in upstream]) if upstream else FIRST_VERSION
            for n in numbers
        ]
        if task not in self._unchanged or self._unchanged[task].versions != versions:
            workspace, files = (
                self.workspace,
                list(self._files(task, [], versions, numbers).values()),
            )
            identity = workspace.identities[task]
            common = (workspace.database, workspace.log, identity.setup, task.settings)
            table = RequestTable(*common, task.samples, files, identity.projector)
            if any(file.any_random for file in files):
                table.repeats = self._count_repeats(task, table)
            self._unchanged[task] = _Level(table, versions)
        return self._unchanged[task]

    def _count_repeats(self, task: Task, table: RequestTable) -> Path:
        """They count from the job's first row, so this needs the units before ours too."""
        database, every = self.workspace.database, self.workspace.units
        units = every[: every.index(self.units[-1]) + 1]
        starts = self._first_rows if task.step.reads else table.starts
        offsets = list(map(dict(zip(self.units, starts, strict=False)).get, units))
        if task.step.reads:
            origins = [self._staging.origins(unit, task) for unit in units]
            return repeats.count_by_origin(database, origins, offsets, table.rows_sql(starts))
        files = [self._staging.first_requests(unit, task, False).path for unit in units]
        return repeats.count_by_request(database, files, offsets, task.samples)

    def _files(
        self,
        task: Task,
        below: list[_Level],
        versions: list[str],
        units: Iterable[int],
        with_prompts: bool = False,
    ) -> dict[int, RequestFile]:
        """Those of the level above `below`, which are made unless they are at hand."""
        staging, level = self._staging, len(below)
        if not level and not task.step.reads:
            return {n: staging.first_requests(self.units[n], task, with_prompts) for n in units}

        def find(n: int) -> RequestFile | None:
            return staging.find_requests(self.units[n], task, level, versions[n], with_prompts)

        found = {n: find(n) for n in units}
        if missing := [n for n, file in found.items() if not file]:
            if level:
                self._check(task, below, versions, missing)
            else:
                self._render(task, versions, missing)
        return {n: file for n in found if (file := found[n] or find(n))}

    def _render(self, task: Task, versions: list[str], units: list[int]) -> None:
        upstream = {}
        for other in self.job.upstream(task):
            columns = ["finish_reason", other.settings.kind.column]
            columns += ["confidence"] * (f"{other.step.name}_confidence" in task.step.confidences)
            upstream[other] = self.table(other).answers(columns, units)
        for n in units:
            unit, cell = self.units[n], self._first_rows[n] * task.samples
            with self._staging.writing_requests(unit, task, 0, versions[n]) as writer:
                renderer = self._staging.renderer(task, writer)
                for batch in self._staging.rows(unit):
                    cells = range(cell, cell := cell + len(batch.rows) * task.samples)
                    renderer.add(batch, self._earlier(upstream, cells))

    def _earlier(self, upstream: dict[Task, Answers], cells: range) -> list[Earlier]:
        found: list[Earlier] = [{} for _ in cells]
        for task, answers in upstream.items():
            table = self.table(task)
            entries = table.entries_of(cells)
            columns = answers.take(len(entries), entries.start)
            if task.step.each:
                by_name = dict(zip(columns.column_names, columns.columns, strict=True))
                columns = pa.table(gathered(by_name, table.items(cells)))
            for earlier, answer in zip(found, columns.to_pylist(), strict=True):
                reason, value = answer["finish_reason"], answer[task.settings.kind.column]
                if task.step.answers_in_json:
                    is_a_list = isinstance(value, list)
                    value = list(map(parse_json, value)) if is_a_list else parse_json(value)
                earlier[str(task.step.name)] = (reason, value)
                if "confidence" in answer:
                    earlier[f"{task.step.name}_confidence"] = (reason, answer["confidence"])
        return found

    def _check(
        self, task: Task, below: list[_Level], versions: list[str], units: list[int]
    ) -> None:
        table, checker = below[-1].table, Checker(task, may_quote=self.job.spec.keep is None)
        answers = table.answers(checked_columns(task), units)
        files = self._files(task, below[:-1], below[-1].versions, units, with_prompts=True)
        for n, file in files.items():
            answers.take(0, table.starts[n])
            with self._staging.writing_requests(
                self.units[n], task, len(below), versions[n]
            ) as out:
                checker.check(file, answers, out)
