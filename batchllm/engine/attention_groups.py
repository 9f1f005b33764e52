"""Splits a batch's tokens into groups that attend to nearly the same cache cells."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Costs are in units of one token attending to one cell.
_FETCHING_A_CELL, _STARTING_A_GROUP = 7, 800


class Group(NamedTuple):
    tokens: slice
    cells: NDArray[np.intp]  # those that all of its tokens see come first
    bias: NDArray[np.float32]  # by token and each of the other cells: 0, or -inf to hide it

    @property
    def cost(self) -> int:
        return _cost(len(self.bias), len(self.cells))

    def singles(self) -> Iterator["Group"]:
        """Each token alone, with no cell that is hidden from it."""
        common = len(self.cells) - self.bias.shape[1]
        for token, row in enumerate(self.bias, self.tokens.start):
            cells = np.delete(self.cells, common + np.flatnonzero(row))
            yield Group(slice(token, token + 1), cells, np.zeros((1, 0), np.float32))


class _Stretch(NamedTuple):
    start: int
    end: int
    seen: int  # a bit for each cell

    @property
    def cost(self) -> int:
        return _cost(self.end - self.start, self.seen.bit_count())


def group_tokens(visible: NDArray[np.bool_], fits: Callable[[int, int], bool]) -> list[Group]:
    """`visible` is by token and cell. `fits` limits a group's numbers of tokens and cells."""

    def joined(
        stretches: Iterator[_Stretch], pays: Callable[[_Stretch, _Stretch, _Stretch], bool]
    ) -> Iterator[_Stretch]:
        last = next(stretches)
        for following in stretches:
            both = _Stretch(last.start, following.end, last.seen | following.seen)
            if pays(last, following, both) and fits(both.end - both.start, both.seen.bit_count()):
                last = both
            else:
                yield last
                last = following
        yield last

    bits = np.packbits(visible, axis=1)
    tokens = (_Stretch(n, n + 1, int.from_bytes(row.tobytes())) for n, row in enumerate(bits))
    # A sequence's first token alone would always look cheap enough to join the group before it.
    runs = joined(tokens, lambda _, following, both: both.seen == following.seen)
    stretches = joined(runs, lambda last, following, both: both.cost <= last.cost + following.cost)
    return [_group(visible, slice(start, end)) for start, end, _ in stretches]


def _cost(tokens: int, cells: int) -> int:
    return (tokens + _FETCHING_A_CELL) * cells + _STARTING_A_GROUP


def _group(visible: NDArray[np.bool_], tokens: slice) -> Group:
    rows = visible[tokens]
    by_all = rows.all(axis=0)
    by_some = np.flatnonzero(rows.any(axis=0) & ~by_all)
    bias = np.where(rows[:, by_some], np.float32(0), np.float32(-np.inf))
    return Group(tokens, np.concatenate([np.flatnonzero(by_all), by_some]), bias)
