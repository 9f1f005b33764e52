"""Answer a workspace's pending requests: wave by wave, and one model after another."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import islice

import numpy as np

from batchllm.errors import ModelError, ResourceError, RunError
from batchllm.job.tasks import Task
from batchllm.planning.plan import Plan
from batchllm.records import Answer, Doubt, Key, Request
from batchllm.runner import groups
from batchllm.runner.checkpoints import Checkpoints
from batchllm.runner.child import ChildDiedError
from batchllm.runner.dispatch import Dispatcher
from batchllm.runner.groups import Group, LogPath
from batchllm.runner.pool import Answered, FailedTrialError, OutOfMemoryError, Pool
from batchllm.runner.progress import Observer, Progress, RunSummary
from batchllm.runner.proof import Proof
from batchllm.runner.standby import Standby
from batchllm.runner.stopping import Stopper
from batchllm.runner.workspace import Workspace
from batchllm.sizing import Sample
from batchllm.store.ledger import Kind, Mask, State
from batchllm.store.pending import Pending, settled_answers

log = logging.getLogger("batchllm")
_SAMPLE_WINDOWS, _SAMPLE_WIDTH = 8, 16


@dataclass
class Answering:
    workspace: Workspace
    summary: RunSummary
    stopper: Stopper
    observer: Observer
    log_path: LogPath
    standby: Standby
    retry_failed: bool = False
    plans: dict[str, Plan] = field(default_factory=dict)  # by group; else each is made when due
    doubts: dict[Key, Doubt] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._resources = self.workspace.job.spec.resources
        self._cautious = False
        self._states = {task: ledger.states() for task, ledger in self.workspace.ledgers.items()}

    def to_do(self, task: Task) -> Mask:
        """By row and sample."""
        below = State.DONE if self.retry_failed else State.FAILED
        return (self._states[task] < below).reshape(-1, task.samples)

    def unfinished_rows(self) -> Mask:
        return np.asarray(np.any([self.to_do(task).any(axis=1) for task in self._states], axis=0))

    def count_earlier(self, rows: Mask, since: float) -> None:
        """Add what stopped runs have answered since then to the summary, if any of it failed."""
        failed = {
            task: (states == State.FAILED) & np.repeat(rows, task.samples)
            for task, states in self._states.items()
        }
        self.summary.earlier_rows = self.summary.earlier_failed = 0
        if self.retry_failed or not any(mask.any() for mask in failed.values()):
            return
        for task, ledger in self.workspace.ledgers.items():
            recent = ledger.answered_since(since) & np.repeat(rows, task.samples)
            self.summary.earlier_rows += int(recent.sum())
            self.summary.earlier_failed += int((recent & failed[task]).sum())

    def run(self, rows: Mask) -> None:
        workspace = self.workspace
        all_groups = groups.groups_of(workspace)
        self._check_models(all_groups, rows)
        for wave in range(workspace.waves):
            tasks = [task for task in workspace.job.tasks if task.step.wave == wave]
            if wave and self.summary.rows:
                workspace.render_again(wave)
                self._states |= {task: workspace.ledgers[task].states() for task in tasks}
            for group in (group for group in all_groups if group.wave == wave):
                if pending := self.pending(group, rows):
                    self._answer(group, pending)
            for task in tasks:
                self._settle(task, rows)

    def _mask(self, task: Task, rows: Mask, kind: Kind) -> Mask:
        return (self.to_do(task) & rows[:, None]).ravel() & self.workspace.ledgers[task].of_kind(
            kind
        )

    def pending(self, group: Group, rows: Mask) -> Pending | None:
        ledgers = self.workspace.ledgers
        tasks = [
            (ledgers[task], self._mask(task, rows, Kind.FOR_THE_MODEL)) for task in group.tasks
        ]
        return Pending(self.workspace.database, tasks) if any(m.any() for _, m in tasks) else None

    def plan(self, group: Group, sample: Sample, slot_cap: int | None = None) -> Plan:
        problem = (group, sample, self._resources, self.standby, self.log_path("probe"))
        try:
            return groups.plan_group(*problem, slot_cap, self._cautious)
        except ChildDiedError:  # once may be a kill from outside
            return groups.plan_group(*problem, slot_cap, self._cautious)

    def _check_models(self, all_groups: list[Group], rows: Mask) -> None:
        """A model that cannot run should be found now, not after the one before it has run."""
        due = [g for g in all_groups if any(self.to_do(task)[rows].any() for task in g.tasks)]
        embedders = [group for group in all_groups if group.assignment.embeds]
        checked = [g for g in all_groups if g in due[1:] or (g in embedders and len(embedders) > 1)]
        if due:
            groups.check_embedding_widths([(g, self.plan(g, groups.NO_SAMPLE)) for g in checked])

    def _settle(self, task: Task, rows: Mask) -> None:
        mask = self._mask(task, rows, Kind.SETTLED)
        if not mask.any():
            return
        checkpoints = self._checkpoints()
        for key, answer, count in settled_answers(
            self.workspace.database, self.workspace.ledgers[task], mask
        ):
            self._record(checkpoints, key, answer, count)
            checkpoints.write_if_due()
        checkpoints.write()

    def _answer(self, group: Group, pending: Pending) -> None:
        sample = pending.sample(_SAMPLE_WINDOWS, _SAMPLE_WIDTH)
        plan = self.plans.get(group.label) or self.plan(group, sample)
        progress = Progress(group.label, pending.rows, plan)
        too_long: dict[int, Answer] = {}  # for this plan's cache, by ticket
        is_proven = any((self._states[task] == State.DONE).any() for task in group.tasks)
        proof = Proof(is_proven or self.workspace.job.spec.max_failed == 1, sample.requests)
        self.summary.models.append(progress)
        for requests in proof.passes(pending, self.log_path("0").parent):
            self._pass(group, requests, sample, progress, too_long, proof)
        if not too_long:
            return

        def outliers() -> Iterator[tuple[Request, int]]:
            return (pair for pair in pending if pair[0].ticket in too_long)

        some = [request for request, _ in islice(outliers(), _SAMPLE_WIDTH)]
        longest = nlargest(2, (request for request, _ in outliers()), lambda r: len(r.messages))
        sample = Sample(len(too_long), [some], longest)
        try:
            plan = self.plan(group, sample)
        except ResourceError:
            checkpoints = self._checkpoints()
            for request, rows in outliers():
                self._record(checkpoints, request.key, too_long[request.ticket], rows)
            checkpoints.write()
        else:
            progress = Progress(group.label, sum(rows for _, rows in outliers()), plan)
            self.summary.models.append(progress)
            self._pass(group, outliers(), sample, progress, None, Proof(True, sample.requests))

    def _pass(
        self,
        group: Group,
        requests: Iterable[tuple[Request, int]],
        sample: Sample,
        progress: Progress,
        too_long: dict[int, Answer] | None,
        proof: Proof,
    ) -> None:
        dispatcher, slot_cap = Dispatcher(requests, sample.requests), None
        while True:
            try:
                assignment = groups.as_planned(group, progress.plan, self.log_path)
            except ModelError as error:
                log.warning(f"{error} Going on with the weights as they are, in llama.cpp alone.")
                plain = {"weights": "file", "kernels": "ggml"}
                self._resources = self._resources.model_copy(update=plain)
                progress.plan = self.plan(group, sample, slot_cap)
                continue
            self.observer.started(progress)
            for warning in progress.plan.warnings:
                log.warning(warning)
            pool = Pool(assignment, dispatcher, progress, self.log_path, self.standby)
            try:
                with self.stopper.deferred(), closing(pool.run(progress.plan.workers)) as answers:
                    return self._collect(group, answers, progress, too_long, proof)
            except FailedTrialError as error:
                self.stopper.check()
                self._cautious = True
                log.warning(f"{error} Planning again, with the plainest use of the GPU.")
            except OutOfMemoryError as error:
                self.stopper.check()
                self._cautious |= bool(slot_cap) and progress.plan.is_on_trial  # the second time
                slot_cap = max(worker.all_slots for worker in progress.plan.workers) // 2
                if not slot_cap:
                    raise RunError(
                        f"Out of memory even with one slot ({error}). Free some memory, or use a "
                        "smaller model, and run the job again."
                    ) from error
                log.warning(f"Out of memory ({error}). Planning again with fewer slots.")
            finally:
                self.observer.ended(progress)
            progress.plan = self.plan(group, sample, slot_cap)

    def _collect(
        self,
        group: Group,
        batches: Iterator[list[Answered]],
        progress: Progress,
        too_long: dict[int, Answer] | None,
        proof: Proof,
    ) -> None:
        checkpoints = self._checkpoints(group.watch.check)
        try:
            for batch in batches:
                for request, answer, rows in batch:
                    if too_long is not None and answer.cause == "out of memory":
                        too_long[request.ticket] = answer
                        progress.total -= rows
                        proof.set_aside(request)
                        continue
                    self._record(checkpoints, request.key, answer, rows)
                    progress.done += rows
                    proof.note(request, answer)
                checkpoints.write_if_due()
                progress.tick()
                self.observer.advanced(progress)
                self.stopper.check()
                if proof.wants_a_sample:
                    return
        finally:
            checkpoints.write()

    def _checkpoints(self, check: Callable[[], None] = lambda: None) -> Checkpoints:
        return Checkpoints(self.workspace.log, self.workspace.job.spec.checkpoint_seconds, check)

    def _record(self, checkpoints: Checkpoints, key: Key, answer: Answer, rows: int) -> None:
        checkpoints.add(key, answer)
        self.summary.count(answer, rows)
        if answer.doubt:
            self.doubts[key] = answer.doubt
