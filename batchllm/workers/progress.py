"""How far one model's part of a run has come, and what a whole run did."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from batchllm.planning.plan import Plan
from batchllm.records import CUT_OFF, THOUGHTS_CUT, Answer, Counters

_TIMELINE_POINTS = 100


@dataclass
class Progress:
    label: str
    total: int
    plan: Plan
    done: int = 0  # failed ones included
    busy_slots: int = 0
    loading: float | None = 0  # the share loaded, until a worker is ready
    counters: Counters = field(default_factory=Counters)
    seconds: float = 0  # since the first worker was ready
    # Seconds, rows done, tokens computed and busy slots, thinned out as the run gets longer.
    timeline: list[tuple[float, int, int, int]] = field(default_factory=list)
    _ready_at: float | None = None
    _spacing: float = 0.5

    @property
    def slots(self) -> int:
        return sum(worker.all_slots for worker in self.plan.workers)

    @property
    def tokens(self) -> int:
        return self.counters.computed_tokens

    @property
    def mean_concurrency(self) -> float:
        return self.counters.slot_seconds / max(self.seconds, 1e-9)

    def per_second(self, count: int) -> float:
        return count / self.seconds if self.seconds else 0.0

    def tick(self) -> None:
        if self._ready_at is None:
            if self.loading is not None:
                return
            self._ready_at = time.monotonic()
        self.seconds = time.monotonic() - self._ready_at
        if not self.timeline or self.seconds - self.timeline[-1][0] >= self._spacing:
            self.timeline.append((round(self.seconds, 2), self.done, self.tokens, self.busy_slots))
            if len(self.timeline) > _TIMELINE_POINTS:
                self.timeline, self._spacing = self.timeline[::2], self._spacing * 2


class Observer:
    """Told about a run as it goes. This one shows nothing."""

    def started(self, progress: Progress) -> None:
        pass

    def advanced(self, progress: Progress) -> None:
        pass

    def ended(self, progress: Progress) -> None:
        pass


@dataclass
class RunSummary:
    """What one run did. A row counts once for each model, sample and step."""

    results: Path = field(default_factory=Path)
    answered: int = 0
    failed: int = 0
    cut_off: int = 0  # by `max_tokens`
    truncated: int = 0
    reasoning_cut: int = 0
    # The rows of runs that were stopped before they could weigh their failures.
    earlier_rows: int = 0
    earlier_failed: int = 0
    pending: int = 0  # left for a later run or another shard
    displaced: int = 0  # moved to previous/
    published: bool = False
    exit_code: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by cause
    examples: dict[str, str] = field(default_factory=dict)  # a message for each cause
    models: list[Progress] = field(default_factory=list, repr=False)

    @property
    def rows(self) -> int:
        return self.answered + self.failed

    def failed_over(self, share: float) -> bool:
        return self.failed + self.earlier_failed > share * (self.rows + self.earlier_rows)

    def count(self, answer: Answer, rows: int) -> None:
        if answer.cause and answer.error:
            self.failed += rows
            self.failures[answer.cause] += rows
            self.examples.setdefault(answer.cause, answer.error)
        else:
            self.answered += rows
        self.cut_off += rows * (answer.finish_reason == "length" or answer.cause == CUT_OFF)
        self.truncated += rows * (answer.truncated and not answer.error)
        self.reasoning_cut += rows * (answer.cause in THOUGHTS_CUT)
