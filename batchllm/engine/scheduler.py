"""Decides which sequences run and what goes into each batch. It never touches the model."""

import sys
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from batchllm.engine.prefix_cache import PrefixCache, packed
from batchllm.engine.sequence import Run, Sequence

NO_WINDOW = sys.maxsize
# Slots are refilled in groups, as a batch with one short prompt wastes a pass over the weights.
REFILL_SHARE = 8
_FIRST_GUESS, _GROWTH = 128, 32  # tokens of an answer


class Memory(Protocol):
    """The model's KV cache."""

    def copy(self, donor: Sequence, slot: int, length: int) -> None: ...
    def keep(self, sequence: Sequence, length: int) -> None: ...


@dataclass(frozen=True)
class Limits:
    slots: int
    cells: int
    batch_tokens: int
    # Only a sequence shorter than this can go back to an earlier token: 0 for recurrent models.
    window: int = NO_WINDOW


class Scheduler:
    def __init__(self, limits: Limits, memory: Memory) -> None:
        self.limits = limits
        self.capacity = limits.cells
        self.cache = PrefixCache()
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self._finished: dict[int, Sequence] = {}  # still cached for their prefixes, oldest first
        self._empty = list(reversed(range(limits.slots)))
        self._snapshots = 0  # slots that running sequences hold beside their own
        self._memory = memory
        self._answer_lengths = deque([_FIRST_GUESS], maxlen=64)

    @property
    def free_slots(self) -> int:
        return self.limits.slots - len(self.running) - self._snapshots

    def next_batch(self) -> list[Run]:
        """Prompts and single tokens go in separate batches.

        llama.cpp attends to each sequence's own cells only if all runs are equally long.
        """
        for sequence in [s for s in self.running.values() if s.rewound_to]:
            self._rewind(sequence)
        for sequence in [s for s in self.running.values() if len(s.tokens) > s.reserved]:
            self._grow(sequence)
        if self.waiting and self.free_slots >= max(1, self.limits.slots // REFILL_SHARE):
            # Answers are mostly far shorter than `max_tokens`, so only their usual room is kept.
            room = sorted(self._answer_lengths)[len(self._answer_lengths) * 9 // 10]
            while self.waiting and self._admit(self.waiting[0], room):
                self.waiting.popleft()
        ready = [sequence for sequence in self.running.values() if sequence.donor is None]
        for sequence in ready if self._snapshots else ():
            self._take_snapshot_if_due(sequence)
        feeding = [s for s in ready if len(s.tokens) - s.computed > 1 or s.borrowers]
        if not feeding:
            return [Run(s, s.computed, s.computed + 1) for s in ready[: self.limits.batch_tokens]]
        batch: list[Run] = []
        tokens = self.limits.batch_tokens
        for sequence in feeding:
            run = self._next_run(sequence, tokens)
            if batch and run.end - run.start > tokens:
                continue
            batch.append(run)
            tokens -= run.end - run.start
            if tokens <= 0:
                break
        return batch

    def advance(self, batch: list[Run]) -> None:
        for sequence, _, end in batch:
            sequence.computed = end
            if sequence.borrowers:
                self._lend(sequence)

    def finish(self, sequence: Sequence) -> None:
        self._finished[sequence.slot] = self.running.pop(sequence.slot)
        self._drop_snapshot(sequence)
        self.cache.reserve(sequence, sequence.computed)
        self._answer_lengths.append(sequence.generated)

    def restart(self) -> list[Sequence]:
        """Empty the cache and send the running sequences back to the front of the queue."""
        interrupted = list(self.running.values())
        for sequence in reversed(interrupted):
            self._preempt(sequence)
        for slot in list(self._finished):
            self._evict(slot)
        return interrupted

    def _grow(self, sequence: Sequence) -> None:
        if self.running.get(sequence.slot) is not sequence:
            return  # it has just given way to an older one
        self.cache.reserve(sequence, min(sequence.max_length, len(sequence.tokens) + _GROWTH))
        while self.cache.cells > self.capacity and (self._finished or len(self.running) > 1):
            if self._finished:
                self._evict(next(iter(self._finished)))
            else:
                self._preempt(next(reversed(self.running.values())))
                self._answer_lengths.append(2 * sequence.generated)

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and its cells are computed again later. No one borrows from it."""
        self._finished[sequence.slot] = self.running.pop(sequence.slot)
        if sequence.donor:
            sequence.donor.borrowers.remove(sequence)
        self._drop_snapshot(sequence)
        self._evict(sequence.slot)
        sequence.computed, sequence.donor, sequence.rewound_to = 0, None, None
        self.waiting.appendleft(sequence)

    def _rewind(self, sequence: Sequence) -> None:
        length, snapshot = sequence.rewound_to or 0, sequence.snapshot
        sequence.rewound_to = None
        if sequence.computed < self.limits.window:
            self._memory.keep(sequence, length)
            sequence.computed = length
        elif snapshot and 0 < snapshot.computed <= length:
            self._memory.keep(sequence, 0)
            self._memory.copy(snapshot, sequence.slot, snapshot.computed)
            sequence.computed = snapshot.computed
        else:
            self._preempt(sequence)

    def _take_snapshot_if_due(self, sequence: Sequence) -> None:
        snapshot = sequence.snapshot
        if snapshot and not snapshot.computed and 0 < sequence.branch_point == sequence.computed:
            self._memory.copy(sequence, snapshot.slot, sequence.computed)
            snapshot.computed = sequence.computed

    def _drop_snapshot(self, sequence: Sequence) -> None:
        if snapshot := sequence.snapshot:
            self._memory.keep(snapshot, 0)
            self._empty.append(snapshot.slot)
            self._snapshots -= 1
            sequence.snapshot = None

    def _admit(self, sequence: Sequence, room: int) -> bool:
        cannot_rewind = sequence.max_length >= self.limits.window
        needs_snapshot = sequence.backtracks and cannot_rewind and self.limits.slots > 1
        if self.free_slots < 1 + needs_snapshot:
            return False
        sequence.reserved = min(sequence.max_length, len(sequence.tokens) + room)
        # Generated tokens may be taken back, so only the prompt's are shared.
        prompt = packed(sequence.tokens[: sequence.prompt_length])
        donor, shared = self._best_donor(sequence, prompt)
        # A finished donor hands over its slot, which keeps one more slot free.
        heir = donor is not None and donor.slot in self._finished
        spare = (slot for slot in list(self._finished) if donor is None or slot != donor.slot)
        tail = self.cache.cells_after(donor, shared) if donor and heir else 0
        while self.cache.cells - tail + sequence.reserved - shared > self.capacity or not (
            heir or self._empty
        ):
            if (victim := next(spare, None)) is None:
                if self.running:
                    return False
                break  # Alone it runs even beyond a lowered capacity, or it would wait for ever.
            self._evict(victim)
        sequence.shared = shared
        if donor and heir:
            sequence.slot, sequence.computed = donor.slot, shared
            del self._finished[donor.slot]
            self._memory.keep(donor, shared)
        else:
            sequence.slot = self._empty.pop()
        self.cache.add(sequence, prompt, donor)
        self.running[sequence.slot] = sequence
        if donor and not heir:
            sequence.donor = donor
            donor.borrowers.append(sequence)
            self._lend(donor)
        if needs_snapshot:
            if not self._empty:
                self._evict(next(iter(self._finished)))
            sequence.snapshot = Sequence([], 0, sequence.blocks, slot=self._empty.pop())
            self._snapshots += 1
        return True

    def _best_donor(self, sequence: Sequence, prompt: bytes) -> tuple[Sequence | None, int]:
        best: tuple[Sequence | None, int] = (None, 0)
        for donor, common in self.cache.closest(prompt):
            length = min(common, len(sequence.tokens) - 1)
            length = next((b.start for b in sequence.blocks if b.start < length < b.end), length)
            while donor.donor and length <= donor.shared:
                donor = donor.donor
            reachable = donor.computed <= length or donor.computed < self.limits.window
            if reachable and length > best[1]:
                best = (donor, length)
        return best

    def _lend(self, donor: Sequence) -> None:
        """Copy the donor's cells to each borrower whose prefix is now computed."""
        served = [other for other in donor.borrowers if other.shared <= donor.computed]
        donor.borrowers = [other for other in donor.borrowers if other.shared > donor.computed]
        for borrower in served:
            self._memory.copy(donor, borrower.slot, borrower.shared)
            borrower.computed, borrower.donor = borrower.shared, None

    def _next_run(self, sequence: Sequence, tokens: int) -> Run:
        start = sequence.computed
        end = min(len(sequence.tokens), start + tokens)
        if self.limits.window != NO_WINDOW:
            # Such a model cannot go back, so it must halt where a borrower branches off.
            end = min([end, *(borrower.shared for borrower in sequence.borrowers)])
            end = min(end, sequence.branch_point) if start < sequence.branch_point else end
        for block in sequence.blocks:
            if block.start == start:
                return Run(sequence, start, block.end)
            if start < block.start < end:
                end = block.start
        return Run(sequence, start, end)

    def _evict(self, slot: int) -> None:
        self._memory.keep(self._finished.pop(slot), 0)
        self.cache.remove(slot)
        self._empty.append(slot)
