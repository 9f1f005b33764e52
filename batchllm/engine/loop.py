"""The engine's step: take in requests, schedule a batch, compute it, read the outputs."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from batchllm.engine.crew import Crew
from batchllm.engine.intake import Intake, Refusal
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
        self._tokenized: deque[Work | Refusal] = deque()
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
        tokenized, taken = len(self._tokenized), 0
        while self.queued and len(scheduler.waiting) + len(self._answers) < scheduler.free_slots:
            self._tokenize_up_to(1)
            self._submit(self._tokenized.popleft())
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
        ending = [run for run in batch if run.has_output]
        for run in ending:
            run.sequence.reader.prepare()
        # Replace the rows just taken and add a few: about what this batch's time can hide.
        slots = scheduler.limits.slots
        self._tokenize_up_to(min(slots, max(tokenized, taken) + slots // REFILL_SHARE + 1))
        with self._in_llama():
            outputs = self.context.outputs(ending)
        self._read(list(zip(ending, outputs, strict=True)))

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

    def _submit(self, work: Work | Refusal) -> None:
        if isinstance(work, Refusal) or work.done:
            self._report(work.ticket, work.answer)
        else:
            self.scheduler.waiting.append(work.sequence)

    def _read(self, outputs: list[tuple[Run, Floats]]) -> None:
        self._crew.for_each(_scan, outputs)
        for (sequence, _, _), output in outputs:
            work = sequence.reader
            try:
                if not work.done:
                    work.read(output)
            except RowError as error:
                work.fail(error.cause, str(error))
            if work.done:
                self.scheduler.finish(sequence)
                work.answer.cached_tokens = min(work.answer.cached_tokens, sequence.shared)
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
