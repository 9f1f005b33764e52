"""Hashes of how rows start. Those that start alike share a shard, and compute their prefix once."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from batchllm.job.tasks import Job
from batchllm.records import RowBatch

PREFIX_CHARACTERS = 256
_ALWAYS_TOGETHER = 16
_SPREAD_ABOVE_SHARE = 1 / 16
_FILE = "hashes"


def _hash(text: str) -> bytes:
    return hashlib.blake2s(text.encode(errors="replace"), digest_size=4).digest()


class PrefixHasher:
    def __init__(self, folder: Path, job: Job) -> None:
        self._path, first = folder / _FILE, job.steps[0]
        self._images, self._columns_in = first.image_columns, first.columns_in
        self._reads_whole_row = job.reads_whole_rows
        self._all_columns = list(dict.fromkeys(name for step in job.steps for name in step.columns))
        self._later_steps_read_more = len(self._all_columns) > len(first.columns)
        self._path.touch()

    def add(self, batch: RowBatch) -> None:
        hashes = bytearray()
        for row in batch.rows:
            columns = self._columns_in(row)
            text = "".join([str(row.get(name) or "") for name in columns])
            images = "".join([str(row.get(name)) for name in self._images])
            whole = text
            if self._reads_whole_row or self._later_steps_read_more:
                every = dict.fromkeys([*self._all_columns, *columns])
                names = row if self._reads_whole_row else every
                whole = "".join([str(row.get(name) or "") for name in names])
            hashes += _hash(images or (text or whole)[:PREFIX_CHARACTERS]) + _hash(images + whole)
        with self._path.open("ab") as file:
            file.write(hashes)


class Prefixes:
    def __init__(self, folders: list[Path]) -> None:
        pairs = [np.fromfile(folder / _FILE, "<u4").reshape(-1, 2) for folder in folders]
        self._ends = np.cumsum(list(map(len, pairs)))
        self._prefixes, self._wholes = np.concatenate(pairs).T

    def common(self) -> list[int]:
        """Those that would unbalance the shards, such as one document that every row asks about."""
        prefixes, counts = np.unique(self._prefixes, return_counts=True)
        too_many = max(_ALWAYS_TOGETHER, counts.sum() * _SPREAD_ABOVE_SHARE)
        return list(map(int, prefixes[counts > too_many]))

    def numbers(self, spread: list[int]) -> list[NDArray[np.uint32]]:
        """For each folder, a number a row."""
        numbers = self._prefixes.copy()
        for prefix in spread:
            # The first few stay where they were before their prefix became common.
            later = np.flatnonzero(self._prefixes == prefix)[_ALWAYS_TOGETHER:]
            numbers[later] = self._wholes[later]
        return np.split(numbers, self._ends[:-1])
