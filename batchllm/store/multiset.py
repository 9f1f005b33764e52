"""Count millions of 64-bit hashes in a few bytes each."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchllm.store.parquet import read_parquet

Hashes = NDArray[np.uint64]


class Multiset:
    def __init__(self, hashes: Hashes) -> None:
        """Takes over `hashes`."""
        hashes.sort()
        self._hashes = hashes
        self._taken = np.zeros(len(hashes) + 1, np.uint32)

    def surplus(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Take one copy out for each hash, in order, and mark those for which none is left."""
        order = hashes.argsort(kind="stable")
        ordered = hashes[order]
        first = self._hashes.searchsorted(ordered)
        copies = self._hashes.searchsorted(ordered, "right") - first
        rank = np.arange(len(ordered)) - ordered.searchsorted(ordered) + self._taken[first]
        found = rank < copies
        np.add.at(self._taken, first[found], np.uint32(1))
        surplus = np.empty(len(hashes), bool)
        surplus[order] = ~found
        return surplus


class Seen:
    """Marks the hashes that have come before, in a stream whose hashes are all known."""

    def __init__(self, hashes: Hashes) -> None:
        """Takes over `hashes`. Most come only once, and need no count."""
        hashes.sort()
        self._repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
        self._first_times = Multiset(self._repeated)

    def before(self, hashes: Hashes) -> NDArray[np.bool_]:
        found = self._repeated.searchsorted(hashes, "right") > self._repeated.searchsorted(hashes)
        found[found] = self._first_times.surplus(hashes[found])
        return np.asarray(found)


def column_values(paths: list[Path], column: str) -> Hashes:
    values = np.empty(sum(pq.read_metadata(path).num_rows for path in paths), np.uint64)
    at = 0
    for path in paths:
        for table in read_parquet(path, 1 << 18, [column]):
            values[at : at + len(table)] = table[column].to_numpy()
            at += len(table)
    return values
