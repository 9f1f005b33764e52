"""Decides which sequences run, in which slots, and what they share. It never touches the model."""

import sys
from collections import deque
from dataclasses import dataclass
from itertools import chain, islice
from typing import Protocol

from batchllm.engine import batching
from batchllm.engine.branch_points import worth_a_snapshot
from batchllm.engine.prefix_cache import PrefixCache, common_length
from batchllm.engine.sequence import Run, Sequence

NO_WINDOW = sys.maxsize
# Slots are refilled in groups, as a batch with one short prompt wastes a pass over the weights.
REFILL_SHARE = 8
_FIRST_GUESS, _GROWTH = 128, 32  # tokens of an answer
_LOOKAHEAD = 32  # prompts
_WORTH_A_HALT = 3  # shared tokens; a recurrent donor needs one more pass to halt there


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
    max_shared: int | None = None  # tokens that two sequences may have in the same cells


class Scheduler:
    def __init__(self, limits: Limits, memory: Memory) -> None:
        self.limits = limits
        self.capacity = limits.cells
        self.cache = PrefixCache()
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self._finished: dict[int, Sequence] = {}  # still cached for their prefixes, oldest first
        self._empty = list(reversed(range(limits.slots)))
        # A snapshot is a sequence that never runs. It stands in for going back to its length.
        self._prefixes: dict[int, Sequence] = {}  # for the prompts to come, by length
        self._snapshots = 0  # those, and the ones that running sequences keep for themselves
        self._last_prompt = b""
        self._memory = memory
        self._answer_lengths = deque([_FIRST_GUESS], maxlen=64)

    @property
    def free_slots(self) -> int:
        return self.limits.slots - len(self.running) - self._snapshots

    @property
    def wanted(self) -> int:
        """How many more sequences it would admit, or look at for their branch points."""
        lookahead = 0 if self.limits.window == NO_WINDOW else min(_LOOKAHEAD, self.limits.slots)
        return self.free_slots + lookahead - len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        if self.limits.window != NO_WINDOW:
            prompt = sequence.packed_prompt()
            common, self._last_prompt = common_length(self._last_prompt, prompt), prompt
            sequence.common = self._shareable(sequence, common)
        self.waiting.append(sequence)

    def next_batch(self) -> list[Run]:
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
        return batching.next_batch(ready, self.limits.batch_tokens, self.limits.window)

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
        self._drop_prefixes(list(self._prefixes))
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
        if self.cache.cells > self.capacity:
            self._drop_prefixes(list(self._prefixes))

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and its cells are computed again later."""
        self._drop_prefixes([n for n, prefix in self._prefixes.items() if prefix.donor is sequence])
        del self.running[sequence.slot]
        if sequence.donor:
            sequence.donor.borrowers.remove(sequence)
        self._drop_snapshot(sequence)
        self._release(sequence)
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
            self._release(snapshot)
            self._snapshots -= 1
            sequence.snapshot = None

    def _admit(self, sequence: Sequence, room: int) -> bool:
        cannot_rewind = sequence.max_length >= self.limits.window
        needs_snapshot = sequence.backtracks and cannot_rewind and self.limits.slots > 1
        # Generated tokens may be taken back, so only the prompt's are shared.
        prompt = sequence.packed_prompt()
        self._drop_prefixes([n for n, p in self._prefixes.items() if not _leads_to(p, sequence)])
        donor, shared = self._best_donor(sequence, prompt)
        points = self._branch_points(sequence, shared) if cannot_rewind else list(self._prefixes)
        # The prefixes that it no longer needs give up their slots only once it has its own.
        slots = 1 + needs_snapshot + max(0, len(points) - len(self._prefixes))
        sequence.reserved = min(sequence.max_length, len(sequence.tokens) + room)
        if self.free_slots < slots or not self._evict_for(sequence, donor, shared):
            if self.running:
                return False
            if self._prefixes:
                self._drop_prefixes([max(self._prefixes)])
                return self._admit(sequence, room)
            # Alone it runs even beyond a lowered capacity, or it would wait for ever.
            points = points[: self.free_slots - 1 - needs_snapshot]
            self._evict_for(sequence, donor, shared)

        sequence.shared, sequence.cached = shared, min(sequence.cached, shared)
        if donor and donor.slot in self._finished:  # taking over its slot keeps one more free
            sequence.slot, sequence.computed = donor.slot, shared
            del self._finished[donor.slot]
            self._memory.keep(donor, shared)
            self.cache.add(sequence, prompt, donor)
        else:
            self._place(sequence, prompt, donor)
        self.running[sequence.slot] = sequence
        self._drop_prefixes([length for length in self._prefixes if length not in points])
        for length in points:
            self._keep_prefix(sequence, length)
        if needs_snapshot:
            sequence.snapshot = Sequence([], 0, sequence.blocks, slot=self._take_slot())
            self._snapshots += 1
        return True

    def _evict_for(self, sequence: Sequence, donor: Sequence | None, shared: int) -> bool:
        """Drop finished sequences until its cells fit. Returns whether they do."""
        needed = sequence.reserved - shared
        if donor and donor.slot in self._finished:
            needed -= self.cache.cells_after(donor, shared)
        for slot, finished in list(self._finished.items()):
            if self.cache.cells + needed <= self.capacity:
                break
            if finished is not donor:
                self._evict(slot)
        return self.cache.cells + needed <= self.capacity

    def _take_slot(self) -> int:
        if not self._empty:
            self._evict(next(iter(self._finished)))
        return self._empty.pop()

    def _place(self, sequence: Sequence, prompt: bytes, donor: Sequence | None) -> None:
        """Give it a slot of its own, which gets the donor's cells once those are computed."""
        sequence.slot = self._take_slot()
        self.cache.add(sequence, prompt, donor)
        if donor:
            sequence.donor = donor
            donor.borrowers.append(sequence)
            self._lend(donor)

    def _branch_points(self, sequence: Sequence, shared: int) -> list[int]:
        def is_possible(length: int) -> bool:
            is_still_ahead = shared <= length == self._shareable(sequence, length)
            return length in self._prefixes or (is_still_ahead and length <= sequence.prompt_length)

        ahead = [other.common for other in islice(self.waiting, 1, 1 + self.limits.slots)]
        earlier = {sequence.common, *self._prefixes}
        return worth_a_snapshot(ahead, earlier, is_possible, self.limits.slots)

    def _keep_prefix(self, sequence: Sequence, length: int) -> None:
        if length not in self._prefixes:
            tokens = sequence.tokens[:length]
            prefix = Sequence(tokens, length, sequence.blocks, reserved=length, shared=length)
            self._place(prefix, prefix.packed_prompt(), _computer_of(sequence, length))
            self._prefixes[length] = prefix
            self._snapshots += 1

    def _drop_prefixes(self, lengths: list[int]) -> None:
        for prefix in map(self._prefixes.pop, lengths):
            if prefix.donor:
                prefix.donor.borrowers.remove(prefix)
            self._release(prefix)
            self._snapshots -= 1

    def _shareable(self, sequence: Sequence, length: int) -> int:
        """It must compute its last token for the output, and an image in one piece."""
        length = min(length, len(sequence.tokens) - 1, self.limits.max_shared or length)
        return next((b.start for b in sequence.blocks if b.start < length < b.end), length)

    def _best_donor(self, sequence: Sequence, prompt: bytes) -> tuple[Sequence | None, int]:
        best: tuple[Sequence | None, int] = (None, 0)
        prefixes = ((prefix, length) for length, prefix in self._prefixes.items())
        for holder, common in chain(self.cache.closest(prompt), prefixes):
            length = self._shareable(sequence, common)
            donor = _computer_of(holder, length)
            if self.limits.window == 0 and donor.computed < length < donor.shared + _WORTH_A_HALT:
                donor, length = _computer_of(donor, donor.shared), donor.shared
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

    def _evict(self, slot: int) -> None:
        self._release(self._finished.pop(slot))

    def _release(self, sequence: Sequence) -> None:
        self._memory.keep(sequence, 0)
        self.cache.remove(sequence.slot)
        self._empty.append(sequence.slot)


def _computer_of(sequence: Sequence, length: int) -> Sequence:
    """The sequence that has these first tokens, or will compute them."""
    while sequence.donor and length <= sequence.shared:
        sequence = sequence.donor
    return sequence


def _leads_to(prefix: Sequence, sequence: Sequence) -> bool:
    length = len(prefix.tokens)
    return length < sequence.prompt_length and prefix.tokens == sequence.tokens[:length]
