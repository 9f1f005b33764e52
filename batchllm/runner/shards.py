"""Which shard a row belongs to. Every process works it out alike, so none has to coordinate."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from batchllm.job.tasks import Job
from batchllm.records import RowBatch

PREFIX_CHARACTERS = 256
_ALWAYS_TOGETHER = 16
_SPREAD_ABOVE_SHARE = 1 / 16


def _hash(text: str) -> bytes:
    return hashlib.blake2s(text.encode(errors="replace"), digest_size=4).digest()


class RowHashes:
    """Rows that start alike stay together, so that their prefix is computed once."""

    def __init__(self, job: Job) -> None:
        first = job.steps[0]
        self._images = first.keys.images
        self._columns = first.columns
        templates = [part for step in job.steps for part in (step.system, step.prompt) if part]
        self._reads_whole_row = any(template.reads_whole_row for template in templates)
        self._all_columns = list(dict.fromkeys(name for step in job.steps for name in step.columns))
        self._prefixes, self._wholes = bytearray(), bytearray()

    def add(self, batch: RowBatch) -> None:
        for row in batch.rows:
            text = "".join([str(row.get(name) or "") for name in self._columns])
            images = "".join([str(row.get(name)) for name in self._images])
            whole = text
            if self._reads_whole_row or len(self._all_columns) > len(self._columns):
                names = row if self._reads_whole_row else self._all_columns
                whole = "".join([str(row.get(name) or "") for name in names])
            self._prefixes += _hash(images or (text or whole)[:PREFIX_CHARACTERS])
            self._wholes += _hash(images + whole)

    def common_prefixes(self) -> list[int]:
        """Those that would unbalance the shards, such as one document that every row asks about."""
        prefixes, counts = np.unique(np.frombuffer(self._prefixes, "<u4"), return_counts=True)
        too_many = max(_ALWAYS_TOGETHER, counts.sum() * _SPREAD_ABOVE_SHARE)
        return list(map(int, prefixes[counts > too_many]))

    def shards(self, count: int, spread: list[int]) -> NDArray[np.uint32]:
        prefixes = np.frombuffer(self._prefixes, "<u4")
        numbers = prefixes.copy()
        for prefix in spread:
            # The first few stay where they were before their prefix became common.
            later = np.flatnonzero(prefixes == prefix)[_ALWAYS_TOGETHER:]
            numbers[later] = np.frombuffer(self._wholes, "<u4")[later]
        numbers %= np.uint32(count)
        return numbers
