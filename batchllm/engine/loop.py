"""The engine's step: take in requests, schedule a batch, compute it, read the outputs."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from batchllm.engine.intake import Intake, Refusal
from batchllm.engine.llama.context import CacheFullError, Context, Floats
from batchllm.engine.scan_threads import ScanThreads
from batchllm.engine.scheduler import REFILL_SHARE, Limits, Scheduler
from batchllm.engine.sequence import Run, Sequence
from batchllm.engine.work import Work
from batchllm.errors import RowError
from batchllm.records import Answer, Counters, Request

_NOT_A_NUMBER = "the model computed NaN; try another file of it, or `resources: {weights: file}`"


class Engine:
    def __init__(self, context: Context, intake: Intake, limits: Limits, threads: int) -> None:
        self.requests: deque[Request] = deque()
        self.counters = Counters()
        self.scheduler = Scheduler(limits, context)
        self.context, self._intake, self._scan_threads = context, intake, ScanThreads(threads)
        self._tokenized: deque[Work | Refusal] = deque()
        self._answers: list[tuple[int, Answer]] = []
        self._failed_alone: Sequence | None = None
        self._batch: list[Run] = []  # launched, and not yet collected
        self._launch_seconds = 0.0

    @property
    def queued(self) -> int:
        """The requests that the scheduler has not seen yet."""
        return len(self.requests) + len(self._tokenized)

    @property
    def unanswered(self) -> int:
        scheduler = self.scheduler
        return self.queued + len(scheduler.waiting) + len(scheduler.running) + len(self._answers)

    @property
    def busy(self) -> bool:
        return self.unanswered > 0

    def step(self) -> list[tuple[int, Answer]]:
        self.launch()
        return self.collect()

    def launch(self) -> None:
        """Schedule a batch and start it. A GPU is still computing when this returns."""
        started = time.perf_counter()
        scheduler, tokenized, taken = self.scheduler, len(self._tokenized), 0
        while self.queued and len(self._answers) < scheduler.wanted:
            self._tokenize_up_to(1)
            self._submit(self._tokenized.popleft())
            taken += 1
        self._batch = scheduler.next_batch()
        try:
            with self._in_llama():
                self.context.compute(self._batch)
        except CacheFullError:
            self._make_room()
            self._batch = []
        # This is the time for whatever needs no outputs.
        scheduler.advance(self._batch)
        for run in self._batch:
            if run.has_output:
                run.sequence.reader.prepare()
        # Replace the rows just taken and add a few: about what this batch's time can hide.
        slots = scheduler.limits.slots
        self._tokenize_up_to(min(slots, max(tokenized, taken) + slots // REFILL_SHARE + 1))
        self._launch_seconds = time.perf_counter() - started

    def collect(self) -> list[tuple[int, Answer]]:
        """Wait for the batch and read its outputs. Returns the answers that are complete."""
        started, busy_slots = time.perf_counter(), len(self.scheduler.running)
        batch, self._batch = self._batch, []
        ending = [run for run in batch if run.has_output]
        with self._in_llama():
            outputs = self.context.outputs(ending)
        self._read(list(zip(ending, outputs, strict=True)))
        self._count(batch, busy_slots, self._launch_seconds + time.perf_counter() - started)
        answers, self._answers = self._answers, []
        return answers

    def _count(self, batch: list[Run], busy_slots: int, seconds: float) -> None:
        counters, tokens = self.counters, sum(run.length for run in batch)
        counters.seconds += seconds
        counters.slot_seconds += busy_slots * seconds
        counters.computed_tokens += tokens
        if tokens > len(batch):
            counters.feeding_seconds += seconds
            counters.fed_tokens += tokens

    @contextmanager
    def _in_llama(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.counters.native_seconds += time.perf_counter() - started

    def _tokenize_up_to(self, count: int) -> None:
        while self.requests and len(self._tokenized) < count:
            self._tokenized.append(self._intake.accept(self.requests.popleft()))

    def _submit(self, work: Work | Refusal) -> None:
        if isinstance(work, Refusal) or work.done:
            self._report(work.ticket, work.answer)
        else:
            self.scheduler.add(work.sequence)

    def _read(self, outputs: list[tuple[Run, Floats]]) -> None:
        self._scan_threads.for_each(_scan, outputs)
        for (sequence, _, _), output in outputs:
            work = sequence.reader
            try:
                if not work.done:
                    work.read(output)
            except RowError as error:
                work.fail(error.cause, str(error))
            if work.done:
                self.scheduler.finish(sequence)
                work.answer.cached_tokens = min(work.answer.cached_tokens, sequence.cached)
                self._report(work.ticket, work.answer)
                sequence.reader = None

    def _report(self, ticket: int, answer: Answer) -> None:
        self._answers.append((ticket, answer))
        self.counters.output_tokens += answer.output_tokens
        if not answer.error:
            self.counters.prompt_tokens += answer.prompt_tokens
            self.counters.cached_tokens += answer.cached_tokens

    def _make_room(self) -> None:
        """The cache holds less than we counted on: redo the running rows, fewer at once."""
        self.scheduler.capacity = self.scheduler.cache.cells * 3 // 4
        interrupted = self.scheduler.restart()
        if len(interrupted) == 1 and self._failed_alone is interrupted[0]:
            work = self.scheduler.waiting.popleft().reader
            work.fail("out of memory", "llama.cpp has no room in its cache for this row")
            self.scheduler.capacity = self.scheduler.limits.cells
            self._report(work.ticket, work.answer)
        self._failed_alone = interrupted[0] if len(interrupted) == 1 else None


def _scan(pair: tuple[Run, Floats]) -> None:
    run, output = pair
    work = run.sequence.reader
    try:
        if math.isnan(output[0]):
            raise RowError("not a number", _NOT_A_NUMBER)
        work.scan(output)
    except RowError as error:
        work.fail(error.cause, str(error))
