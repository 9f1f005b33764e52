"""Answer a selection's pending requests: wave by wave, and one model after another."""

from collections.abc import Callable

import numpy as np

from batchllm.job.tasks import Task
from batchllm.pipeline.pending import Pending, settled_answers
from batchllm.pipeline.request_files import Kind
from batchllm.pipeline.request_table import Mask, State
from batchllm.pipeline.selection import Selection
from batchllm.runner.checkpoints import Checkpoints
from batchllm.runner.model_runs import ModelRuns
from batchllm.runner.publication import EarlyPublication
from batchllm.runner.task_groups import NO_SAMPLE, TaskGroup, check_embedding_widths, groups_of


class Answering:
    def __init__(self, selection: Selection, runs: ModelRuns, retry_failed: bool = False) -> None:
        self._selection, self._runs, self._retry_failed = selection, runs, retry_failed
        self._database = selection.workspace.database
        self.groups = groups_of(selection.workspace)
        self.announce: Callable[[Task, Mask], None] = lambda *_: None  # what a task has to do
        self.early: EarlyPublication | None = None
        self._has_checked_models = False

    def to_do(self, task: Task, is_first_attempt: bool = True) -> Mask:
        below = State.DONE if self._retry_failed and is_first_attempt else State.FAILED
        return np.asarray(self._selection.table(task).states < below)

    def unfinished_rows(self) -> Mask:
        tasks, table = self._selection.job.tasks, self._selection.table
        return np.asarray(np.any([table(task).rows_with(self.to_do(task)) for task in tasks], 0))

    def due(self, task: Task, rows: Mask, kind: Kind, is_first_attempt: bool = True) -> Mask:
        table = self._selection.table(task)
        mask = self.to_do(task, is_first_attempt) & table.for_entries(rows)
        return np.asarray(mask & table.of_kind(kind))

    def pending(self, masks: dict[Task, Mask], by_unit: bool = False) -> Pending | None:
        if not any(mask.any() for mask in masks.values()):
            return None
        chosen = [self._selection.choose(task, mask) for task, mask in masks.items()]
        return Pending(self._database, chosen, by_unit)

    def run(self, rows: Mask) -> None:
        for wave in range(self._selection.job.waves):
            groups = [group for group in self.groups if group.wave == wave]
            tasks = [task for group in groups for task in group.tasks]
            for task in tasks:
                self.announce(task, self.to_do(task))
            before = self._runs.summary.rows
            made = self._attempt(groups, tasks, rows, is_first=True)
            checked = [task for task in tasks if task.step.check]
            for _ in range(max((task.step.keys.attempts for task in checked), default=0)):
                if not any(made[task].any() for task in checked):
                    break
                self._selection.refresh(checked)
                for task in checked:  # an answer that fails its check is no answer yet
                    self._runs.summary.answered -= int((made[task] & self.to_do(task, False)).sum())
                made = self._attempt(groups, checked, rows, is_first=False)
            if self._runs.summary.rows != before:
                self._selection.refresh(tasks)

    def _attempt(
        self, groups: list[TaskGroup], tasks: list[Task], rows: Mask, is_first: bool
    ) -> dict[Task, Mask]:
        """Returns the entries that it gave to the model."""
        masks = {task: self.due(task, rows, Kind.FOR_THE_MODEL, is_first) for task in tasks}
        due = [g for g in groups if any(masks[task].any() for task in g.tasks if task in masks)]
        if due:
            self._check_models(due)
        if self.early:  # or no file would be finished before the end
            self._settle(tasks, rows, is_first)
        for group in due:
            table = self._selection.table
            own = {task: masks.get(task, np.zeros(table(task).size, bool)) for task in group.tasks}
            early = self.early if group is due[-1] and group.wave == self.groups[-1].wave else None
            pending = self.pending(own, by_unit=early is not None)
            assert pending
            is_proven = any((table(task).states == State.DONE).any() for task in group.tasks)
            watcher = _FinishedUnits(pending, self._selection, early) if early else None
            self._runs.answer(group, pending, is_proven, watcher)
        if not self.early:
            self._settle(tasks, rows, is_first)
        return masks

    def _check_models(self, due: list[TaskGroup]) -> None:
        """A model that cannot run should be found now, not after the one before it has run."""
        if self._has_checked_models:
            return
        self._has_checked_models = True
        to_come = [*due[1:], *(group for group in self.groups if group.wave > due[0].wave)]
        embedders = [group for group in self.groups if group.assignment.embeds]
        checked = [
            g for g in self.groups if g in to_come or (g in embedders and len(embedders) > 1)
        ]
        check_embedding_widths([(group, self._runs.plan(group, NO_SAMPLE)) for group in checked])

    def _settle(self, tasks: list[Task], rows: Mask, is_first: bool) -> None:
        for task in tasks:
            due = self.due(task, rows, Kind.SETTLED, is_first)
            is_new = self._selection.table(task).states == State.PENDING
            # Under --retry-failed, the others fail as before, which is only to be reported.
            for mask, are_new in ((due & is_new, True), (due & ~is_new, False)):
                if mask.any():
                    chosen = self._selection.choose(task, mask)
                    self._runs.settle(settled_answers(self._database, chosen), are_new)


class _FinishedUnits:
    """Sees when all requests of the first units have come back."""

    def __init__(self, pending: Pending, selection: Selection, early: EarlyPublication) -> None:
        self._pending, self._units, self._early = pending, selection.units, early
        self._first_missing, self._later = 0, set[int]()
        early.restart()

    def note(self, ticket: int) -> None:
        self._later.add(ticket)
        while self._first_missing in self._later:
            self._later.remove(self._first_missing)
            self._first_missing += 1

    def act(self, checkpoints: Checkpoints) -> None:
        if self._early.is_due(count := self._pending.units_before(self._first_missing)):
            checkpoints.write()
            self._early.publish(self._units[:count])
