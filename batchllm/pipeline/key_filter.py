"""Tells which parts of a large log can hold answers to a few requests, from their keys alone."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchllm.pipeline.request_files import RequestFile, request_bytes

SMALL_PART_BYTES = 1 << 20
_MANY_REQUESTS = 2_000_000  # with more, most parts matter
_BUCKETS = 1 << 24


def _short_hashes(path: Path) -> NDArray[np.uint64]:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        column = file.read(["request"], use_threads=False)["request"]
    return np.frombuffer(request_bytes(column), np.uint64)[::2]


class KeyFilter:
    def __init__(self, files: list[RequestFile]) -> None:
        self._files = [file for file in files if file.size]
        self._is_worth_it = 0 < sum(file.size for file in files) <= _MANY_REQUESTS
        self._verdicts: dict[Path, bool] = {}

    @cached_property
    def _wanted(self) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
        hashes = np.sort(np.concatenate([_short_hashes(file.path) for file in self._files]))
        buckets = np.zeros(_BUCKETS, bool)  # much quicker to look in than the sorted hashes
        buckets[hashes % _BUCKETS] = True
        return hashes, buckets

    def is_relevant(self, part: Path) -> bool:
        if part not in self._verdicts:
            self._verdicts[part] = not self._is_worth_it or self._may_hold_one(part)
        return self._verdicts[part]

    def _may_hold_one(self, part: Path) -> bool:
        with suppress(OSError, pa.ArrowException, KeyError, ValueError):  # the log will look at it
            if part.stat().st_size >= SMALL_PART_BYTES:
                (wanted, buckets), hashes = self._wanted, _short_hashes(part)
                hashes = hashes[buckets[(hashes & (_BUCKETS - 1)).view(np.int64)]]
                return bool((wanted[wanted.searchsorted(hashes) % len(wanted)] == hashes).any())
        return True
