"""The engine's step: take in requests, schedule a batch, compute it, read the outputs."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from batchllm.engine.crew import Crew
from batchllm.engine.intake import Intake
from batchllm.engine.llama.context import CacheFullError, Context, Floats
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
        self.context, self._intake, self._crew = context, intake, Crew(threads)
        self._tokenized: deque[Work] = deque()
        self._answers: list[tuple[int, Answer]] = []
        self._failed_alone: Sequence | None = None

    @property
    def queued(self) -> int:
        """The requests that the scheduler has not seen yet."""
        return len(self.requests) + len(self._tokenized)

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.scheduler.waiting or self.scheduler.running)

    def step(self) -> list[tuple[int, Answer]]:
        started = time.perf_counter()
        scheduler, counters = self.scheduler, self.counters
        free_slots = scheduler.limits.slots - len(scheduler.running)
        tokenized, taken = len(self._tokenized), 0
        while self.queued and len(scheduler.waiting) + len(self._answers) < free_slots:
            self._tokenize_up_to(1)
            self._collect(self._tokenized.popleft())
            taken += 1

        batch = scheduler.next_batch()
        busy_slots = len(scheduler.running)
        try:
            with self._in_llama():
                self.context.compute(batch)
        except CacheFullError:
            self._make_room()
            batch = []
        # A GPU is still computing, so this is the time for whatever needs no outputs.
        scheduler.advance(batch)
        for run in batch:
            if run.outputs:
                run.sequence.reader.prepare()
        # Replace the rows just taken and add a few: about what this batch's time can hide.
        slots = scheduler.limits.slots
        self._tokenize_up_to(min(slots, max(tokenized, taken) + slots // REFILL_SHARE + 1))
        with self._in_llama():
            outputs = self.context.outputs(batch)
        self._read([pair for pair in zip(batch, outputs, strict=True) if len(pair[1])])

        seconds = time.perf_counter() - started
        counters.seconds += seconds
        counters.slot_seconds += busy_slots * seconds
        tokens = sum(run.end - run.start for run in batch)
        counters.computed_tokens += tokens
        if tokens > len(batch):
            counters.feeding_seconds += seconds
            counters.fed_tokens += tokens
        answers, self._answers = self._answers, []
        return answers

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

    def _read(self, outputs: list[tuple[Run, Floats]]) -> None:
        self._crew.for_each(_scan, outputs)
        for run, rows in outputs:
            work = run.sequence.reader
            try:
                ended = work.done or work.read(run, rows)
            except RowError as error:
                work.fail(error.cause, str(error))
                ended = True
            if ended:
                self._end(run.sequence)

    def _end(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        sequence.reader.note_sharing(sequence)
        self._collect(sequence.reader)
        sequence.reader = None

    def _collect(self, work: Work) -> None:
        self.scheduler.waiting += work.unsubmitted
        work.unsubmitted.clear()
        if work.done and not work.reported:
            work.reported = True
            self._answers.append((work.ticket, work.answer))
            self.counters.output_tokens += work.answer.output_tokens
            if not work.answer.error:
                self.counters.prompt_tokens += work.answer.prompt_tokens
                self.counters.cached_tokens += work.answer.cached_tokens

    def _make_room(self) -> None:
        """The cache holds less than we counted on: redo the running rows, fewer at once."""
        self.scheduler.capacity = self.scheduler.cache.cells * 3 // 4
        interrupted = self.scheduler.restart()
        if len(interrupted) == 1 and self._failed_alone is interrupted[0]:
            work = self.scheduler.waiting.popleft().reader
            work.fail("out of memory", "llama.cpp has no room in its cache for this row")
            self.scheduler.capacity = self.scheduler.limits.cells
            self._collect(work)
        self._failed_alone = interrupted[0] if len(interrupted) == 1 else None


def _scan(output: tuple[Run, Floats]) -> None:
    run, rows = output
    work = run.sequence.reader
    try:
        if math.isnan(rows[-1, 0]):
            raise RowError("not a number", _NOT_A_NUMBER)
        if not work.done:
            work.scan(run, rows)
    except RowError as error:
        work.fail(error.cause, str(error))
