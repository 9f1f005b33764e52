"""Runs a plan's workers: keeps them fed, takes their answers, and replaces those that die."""

import logging
import math
import signal
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from batchllm.errors import RunError
from batchllm.planning.lending import with_lent_cores
from batchllm.records import Answer, Request
from batchllm.sizing import WorkerPlan
from batchllm.workers.child import Child, brief_spin, describe_exit, huge_pages
from batchllm.workers.dispatch import Dispatcher, Suspects
from batchllm.workers.progress import Progress
from batchllm.workers.protocol import Assignment, Call, Exited, Loading, Raised, Report
from batchllm.workers.spare_child import SpareChild
from batchllm.workers.watchdog import Watchdog

log = logging.getLogger("batchllm")

_FEW_THREADS = 4
_MAX_FAILED_LOADS = 3
_MAX_CRASHES_WITHOUT_ANSWER = 12
_MAX_UNEXPLAINED_CRASHES = 5
_ANSWERS_THAT_FORGIVE_A_CRASH = 200
_SIGKILL = getattr(signal, "SIGKILL", 9)

Answered = tuple[Request, Answer, int]  # and how many rows have that request


class OutOfMemoryError(Exception):
    """The plan took more memory than there is now."""


class FailedTrialError(Exception):
    """No worker came as far as an answer, under a plan that has a plainer one to give way to."""


@dataclass(eq=False)
class _Worker:
    number: int
    plan: WorkerPlan
    child: Child
    failed_loads: int
    held: dict[int, Request] = field(default_factory=dict)
    isolating: Suspects | None = None
    lent: WorkerPlan | None = None  # its plan with the cores of idle workers
    loaded: float = 0
    busy_slots: int = 0
    watchdog: Watchdog | None = None  # none while it loads, which may take many minutes
    hung: bool = False


class Pool:
    def __init__(
        self,
        assignment: Assignment,
        dispatcher: Dispatcher,
        progress: Progress,
        log_path: Callable[[str], Path],
        spare: SpareChild,
    ) -> None:
        self._assignment, self._dispatcher = assignment, dispatcher
        self._progress, self._log_path, self._spare = progress, log_path, spare
        self._events: SimpleQueue[tuple[Child, Any]] = SimpleQueue()
        self._workers: dict[Child, _Worker] = {}
        self._crashes_without_answer = self._kills = 0
        self._unexplained_crashes = 0.0
        self._is_on_trial = assignment.is_on_trial  # until its first answer

    def run(self, plans: tuple[WorkerPlan, ...]) -> Generator[list[Answered], None, None]:
        """Yields several times a second, with or without answers. Close it to end the workers."""
        try:
            for number, plan in enumerate(plans):
                self._start(number, plan, 0)
            while self._feed():
                self._lend_cores()
                answers = self._receive()
                self._watch()
                yield answers
        finally:
            for child in self._workers:
                child.process.kill()
            for worker in self._workers.values():
                worker.child.close()
                self._dispatcher.give_back(list(worker.held.values()))
            self._workers.clear()

    def _start(self, number: int, plan: WorkerPlan, failed_loads: int) -> None:
        log_file, narrow = self._log_path(str(number)), plan.threads <= _FEW_THREADS
        if not narrow or bool(plan.gpus) != self._spare.holds_the_gpu:
            self._spare.dismiss()  # it has a narrow worker's environment, and sees every card
        cards = ",".join(gpu.uuid for gpu in plan.gpus if gpu.uuid)
        env = {"CUDA_VISIBLE_DEVICES": cards} if cards or not plan.gpus else {}
        env |= brief_spin() if narrow else {}
        env |= {} if plan.gpus else huge_pages()
        child = self._spare.take(log_file, self._events) or Child(log_file, self._events, env)
        self._workers[child] = _Worker(number, plan, child, failed_loads)
        child.send(Call("serve", (self._assignment, plan)))

    def _feed(self) -> bool:
        """Top up each worker that runs low. Returns whether any work is left."""
        dispatcher, workers = self._dispatcher, self._workers.values()
        all_slots = sum(worker.plan.all_slots for worker in workers)
        for worker in sorted(workers, key=lambda worker: len(worker.held) / worker.plan.all_slots):
            slots, held = worker.plan.all_slots, len(worker.held)
            if not held:
                worker.isolating = dispatcher.suspects.popleft() if dispatcher.suspects else None
            if worker.isolating:
                requests = [] if held else worker.isolating.requests
            elif held <= (slots * 3 // 2 if worker.watchdog else 0):
                # Towards the end each takes only its share, so that all finish together.
                left = max(1, dispatcher.unsent) + sum(len(other.held) for other in workers)
                share = math.ceil(left * slots / all_slots) - held
                count = min(2 * slots - held, share)
                requests = dispatcher.take(count) if count >= max(1, min(held, slots) // 4) else []
            else:
                continue
            if requests:
                worker.held |= {request.ticket: request for request in requests}
                worker.child.send(requests)
        return any(worker.held for worker in workers)

    def _lend_cores(self) -> None:
        busy = [worker for worker in self._workers.values() if worker.held]
        idle = [worker.plan for worker in self._workers.values() if not worker.held]
        for worker, plan in zip(busy, with_lent_cores([w.plan for w in busy], idle), strict=True):
            if plan.cpus != (worker.lent or worker.plan).cpus:
                worker.lent = plan
                worker.child.send(plan)

    def _receive(self) -> list[Answered]:
        try:
            child, event = self._events.get(timeout=0.2)
        except Empty:
            return []
        if not (worker := self._workers.get(child)):
            return []
        if isinstance(event, Loading):
            worker.loaded = event.share
        elif isinstance(event, Report):
            return self._take_report(worker, event)
        elif isinstance(event, Exited):
            return self._replace(worker, event.code)
        elif isinstance(event, Raised):
            if isinstance(event.error, MemoryError):
                raise OutOfMemoryError(str(event.error))
            raise FailedTrialError(str(event.error)) if self._is_on_trial else event.error
        return []

    def _take_report(self, worker: _Worker, report: Report) -> list[Answered]:
        worker.watchdog = worker.watchdog or Watchdog(worker.child.process.pid)
        worker.watchdog.heard()
        worker.busy_slots = report.busy_slots
        self._progress.counters.add(report.counters)
        if report.answers:
            self._crashes_without_answer, self._is_on_trial = 0, False
            forgiven = len(report.answers) / _ANSWERS_THAT_FORGIVE_A_CRASH
            self._unexplained_crashes = max(0, self._unexplained_crashes - forgiven)
        requests = ((worker.held.pop(ticket), answer) for ticket, answer in report.answers)
        return [(r, answer, self._dispatcher.answered(r)) for r, answer in requests]

    def _watch(self) -> None:
        workers = self._workers.values()
        for worker in workers:
            if worker.watchdog and worker.watchdog.is_hung(bool(worker.held)):
                worker.hung = True
                worker.child.process.kill()
        loading = [worker.loaded for worker in workers if not worker.watchdog]
        self._progress.loading = max(loading) if len(loading) == len(workers) else None
        self._progress.busy_slots = sum(worker.busy_slots for worker in workers)

    def _replace(self, worker: _Worker, code: int) -> list[Answered]:
        child, dispatcher = worker.child, self._dispatcher
        if fatal := child.fatal(code):
            raise fatal
        how = "hung" if worker.hung else describe_exit(code)
        self._kills += code == -_SIGKILL and not worker.hung
        if "out of memory" in child.log_text() or (self._kills >= 3 and worker.plan.slots > 1):
            self._kills = 0
            raise OutOfMemoryError(f"a worker {how}")
        may_be_from_outside = code == -_SIGKILL and not worker.hung and self._kills == 1
        if self._is_on_trial and not may_be_from_outside:
            raise FailedTrialError(f"A worker {how} before its first answer; see {child.log}.")

        held, culprit = list(worker.held.values()), None
        if not worker.watchdog and worker.isolating:
            dispatcher.suspects.appendleft(worker.isolating)
        elif not worker.watchdog:
            dispatcher.give_back(held)
        elif held:
            culprit = dispatcher.crashed(held, worker.isolating)
        worker.held.clear()
        failed_loads = 0 if worker.watchdog else worker.failed_loads + 1
        if culprit:
            self._crashes_without_answer = 0
            self._unexplained_crashes = max(0, self._unexplained_crashes - 1)
        elif worker.watchdog:
            self._crashes_without_answer += 1
            self._unexplained_crashes += not worker.isolating
        others = len(self._workers) - 1
        if (
            failed_loads >= _MAX_FAILED_LOADS
            or self._crashes_without_answer >= _MAX_CRASHES_WITHOUT_ANSWER + others
            or self._unexplained_crashes > _MAX_UNEXPLAINED_CRASHES + others
        ):
            raise RunError(
                f"Workers keep crashing, and no row explains it; the last one {how}. "
                f"{child.last_lines()}"
            )

        log.info(f"Worker {worker.number} {how}. Replacing it; see {child.log}.")
        child.close()
        del self._workers[child]
        self._start(worker.number, worker.plan, failed_loads)
        if not culprit:
            return []
        settings = culprit.extras.settings or self._assignment.steps[culprit.step]
        answer = Answer("error", max_tokens=settings.max_tokens)
        answer.fail("crash", f"the worker {how} on this row, twice and with no other beside it")
        return [(culprit, answer, dispatcher.answered(culprit))]
