"""Answer one group's pending requests: plan, run the workers, and plan again if that fails."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import islice
from typing import Protocol

from batchllm.errors import ModelError, ResourceError, RunError
from batchllm.pipeline.pending import SAMPLE_WIDTH, Pending
from batchllm.pipeline.workspace import Workspace
from batchllm.planning.plan import Plan
from batchllm.records import Answer, Doubt, Key, Request
from batchllm.runner import task_groups
from batchllm.runner.checkpoints import Checkpoints
from batchllm.runner.fail_fast import FailFast
from batchllm.runner.stopping import Stopper
from batchllm.runner.task_groups import LogPath, TaskGroup
from batchllm.sizing import Sample
from batchllm.workers.child import ChildDiedError
from batchllm.workers.dispatch import Dispatcher
from batchllm.workers.pool import Answered, FailedTrialError, OutOfMemoryError, Pool
from batchllm.workers.progress import Observer, Progress, RunSummary
from batchllm.workers.spare_child import SpareChild

log = logging.getLogger("batchllm")


class Watcher(Protocol):
    """Is told of each request that comes back, and gets a turn after each batch of them."""

    def note(self, ticket: int) -> None: ...
    def act(self, checkpoints: Checkpoints) -> None: ...


@dataclass
class ModelRuns:
    workspace: Workspace
    summary: RunSummary
    stopper: Stopper
    observer: Observer
    log_path: LogPath
    spare: SpareChild
    plans: dict[str, Plan] = field(default_factory=dict)  # by group; else each is made when due
    doubts: dict[Key, Doubt] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._resources = self.workspace.job.spec.resources
        self._cautious = False
        self._watcher: Watcher | None = None

    def plan(self, group: TaskGroup, sample: Sample, slot_cap: int | None = None) -> Plan:
        problem = (group, sample, self._resources, self.spare, self.log_path("probe"))
        try:
            return task_groups.plan_group(*problem, slot_cap, self._cautious)
        except ChildDiedError:  # once may be a kill from outside
            return task_groups.plan_group(*problem, slot_cap, self._cautious)

    def settle(self, answers: Iterable[tuple[Key, Answer, int]], are_new: bool) -> None:
        """Count answers that need no model, and log them if they are new."""
        checkpoints = self._checkpoints()
        for key, answer, rows in answers:
            self.summary.count(answer, rows)
            if are_new:
                checkpoints.add(key, answer)
                checkpoints.write_if_due()
        checkpoints.write()

    def answer(
        self, group: TaskGroup, pending: Pending, is_proven: bool, watcher: Watcher | None = None
    ) -> None:
        """`is_proven` says that the group has answered a row before."""
        sample, self._watcher = pending.sample(), watcher
        plan = self.plans.get(group.label) or self.plan(group, sample)
        progress = Progress(group.label, pending.rows, plan)
        too_long: dict[int, Answer] = {}  # for this plan's cache, by ticket
        fail_fast = FailFast(is_proven or self.workspace.job.spec.max_failed == 1, sample.requests)
        self.summary.models.append(progress)
        for requests in fail_fast.passes(pending, self.log_path("0").parent):
            self._pass(group, requests, sample, progress, too_long, fail_fast)
        if not too_long:
            return

        def outliers() -> Iterator[tuple[Request, int]]:
            return (pair for pair in pending if pair[0].ticket in too_long)

        some = [request for request, _ in islice(outliers(), SAMPLE_WIDTH)]
        longest = nlargest(2, (request for request, _ in outliers()), lambda r: len(r.messages))
        sample = Sample(len(too_long), [some], longest, sample.has_images)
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
            self._pass(group, outliers(), sample, progress, None, FailFast(True, sample.requests))

    def _pass(
        self,
        group: TaskGroup,
        requests: Iterable[tuple[Request, int]],
        sample: Sample,
        progress: Progress,
        too_long: dict[int, Answer] | None,
        fail_fast: FailFast,
    ) -> None:
        dispatcher, slot_cap = Dispatcher(requests, sample.requests), None
        while True:
            try:
                assignment = task_groups.as_planned(group, progress.plan, self.log_path)
            except ModelError as error:
                log.warning(f"{error} Going on with the weights as they are, in llama.cpp alone.")
                plain = {"weights": "file", "kernels": "ggml"}
                self._resources = self._resources.model_copy(update=plain)
                progress.plan = self.plan(group, sample, slot_cap)
                continue
            self.observer.started(progress)
            for warning in progress.plan.warnings:
                log.warning(warning)
            pool = Pool(assignment, dispatcher, progress, self.log_path, self.spare)
            try:
                with self.stopper.deferred(), closing(pool.run(progress.plan.workers)) as answers:
                    return self._collect(group, answers, progress, too_long, fail_fast)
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
        group: TaskGroup,
        batches: Iterator[list[Answered]],
        progress: Progress,
        too_long: dict[int, Answer] | None,
        fail_fast: FailFast,
    ) -> None:
        checkpoints = self._checkpoints(group.watch.check)
        try:
            for batch in batches:
                for request, answer, rows in batch:
                    if self._watcher:
                        self._watcher.note(request.ticket)
                    if too_long is not None and answer.cause == "out of memory":
                        too_long[request.ticket] = answer
                        progress.total -= rows
                        fail_fast.set_aside(request)
                        continue
                    self._record(checkpoints, request.key, answer, rows)
                    progress.done += rows
                    fail_fast.note(request, answer)
                checkpoints.write_if_due()
                if self._watcher:
                    self._watcher.act(checkpoints)
                progress.tick()
                self.observer.advanced(progress)
                self.stopper.check()
                if fail_fast.wants_a_sample:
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
