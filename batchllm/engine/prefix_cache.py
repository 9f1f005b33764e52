"""Which slot holds which tokens, and how many KV cells that takes. Integers only."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchllm.engine.sequence import Sequence


def common_length(first: bytes, second: bytes) -> int:
    """How many leading tokens two packed lists have in common."""
    length = min(len(first), len(second)) // 8
    differs = np.frombuffer(first, np.int64, length) != np.frombuffer(second, np.int64, length)
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False, slots=True)
class _Stretch:
    """Cells that one sequence computed. They stay in use as far as any slot still holds them."""

    start: int
    ends: dict[int, int]  # by slot

    def size(self) -> int:
        return max(self.ends.values(), default=self.start) - self.start


class PrefixCache:
    def __init__(self) -> None:
        self.cells = 0  # in use or reserved
        self._stretches: dict[int, list[_Stretch]] = {}
        self._prompts: dict[int, tuple[bytes, Sequence]] = {}
        self._sorted: list[tuple[bytes, int]] = []

    def closest(self, prompt: bytes) -> Iterator[tuple[Sequence, int]]:
        """The longest match for a prompt is one of its two neighbours in sorted order."""
        at = bisect_left(self._sorted, (prompt, -1))
        for other, slot in self._sorted[max(at - 1, 0) : at + 1]:
            yield self._prompts[slot][1], common_length(prompt, other)

    def add(self, sequence: Sequence, prompt: bytes, donor: Sequence | None) -> None:
        """Record a sequence with its reservation. It may take its donor's slot."""
        slot, shared = sequence.slot, sequence.shared
        inherited = [
            (stretch, min(stretch.ends[donor.slot], shared))
            for stretch in (self._stretches[donor.slot] if donor else [])
            if donor and stretch.start < shared
        ]
        self.remove(slot)
        held = [*inherited, (_Stretch(shared, {}), sequence.reserved)]
        for stretch, end in held:
            self._hold(stretch, slot, end)
        self._stretches[slot] = [stretch for stretch, _ in held]
        self._prompts[slot] = (prompt, sequence)
        insort(self._sorted, (prompt, slot))

    def cells_after(self, sequence: Sequence, length: int) -> int:
        """How many cells would come free if a slot kept only its first tokens."""
        freed = 0
        for stretch in reversed(self._stretches[sequence.slot]):
            if stretch.ends[sequence.slot] <= length:
                break
            others = (end for slot, end in stretch.ends.items() if slot != sequence.slot)
            freed += stretch.start + stretch.size() - max(length, stretch.start, *others)
        return freed

    def reserve(self, sequence: Sequence, length: int) -> None:
        sequence.reserved = length
        self._hold(self._stretches[sequence.slot][-1], sequence.slot, length)

    def remove(self, slot: int) -> None:
        if slot in self._prompts:
            prompt, _ = self._prompts.pop(slot)
            del self._sorted[bisect_left(self._sorted, (prompt, slot))]
            for stretch in self._stretches.pop(slot):
                self._hold(stretch, slot, None)

    def _hold(self, stretch: _Stretch, slot: int, end: int | None) -> None:
        before = stretch.size()
        if end is None:
            del stretch.ends[slot]
        else:
            stretch.ends[slot] = end
        self.cells += stretch.size() - before
