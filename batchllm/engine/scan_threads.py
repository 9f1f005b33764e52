"""Spreads a batch's scans of the vocabulary over a worker's threads.

NumPy and llama.cpp's samplers let go of the interpreter's lock while they scan.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from batchllm.sizing import SCAN_THREADS

_MIN_SHARE = 8  # fewer scans take less time than waking a thread
_Item = TypeVar("_Item")


class ScanThreads:
    def __init__(self, threads: int) -> None:
        self._threads = min(threads, SCAN_THREADS)
        self._helpers = ThreadPoolExecutor(max(1, self._threads - 1))

    def for_each(self, function: Callable[[_Item], None], items: Sequence[_Item]) -> None:
        remaining = iter(items)  # shared, as one mask can cost as much as many plain scans

        def work() -> None:
            for item in remaining:
                function(item)

        helpers = min(self._threads, len(items) // _MIN_SHARE) - 1
        started = [self._helpers.submit(work) for _ in range(helpers)]
        work()
        for helper in started:
            helper.result()
