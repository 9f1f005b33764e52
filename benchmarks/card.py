"""An NVIDIA card, seen from outside the program that runs on it."""

import ctypes
import os
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pynvml

SAMPLE_SECONDS = 0.05


@dataclass
class Trace:
    peak_bytes: int = 0  # above what was in use at the start
    load: list[tuple[float, int]] = field(default_factory=list)  # seconds, and percent busy

    def busy_share(self, seconds: float) -> float:
        """Over the last `seconds` of the card's work, which leaves out loading and publishing."""
        end = max((at for at, percent in self.load if percent), default=0)
        percents = [percent for at, percent in self.load if end - seconds <= at <= end]
        return statistics.fmean(percents or [0]) / 100


class Card:
    def __init__(self, index: int) -> None:
        pynvml.nvmlInit()
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def __str__(self) -> str:
        name, driver = pynvml.nvmlDeviceGetName(self._handle), pynvml.nvmlSystemGetDriverVersion()
        return f"{name}, {self._memory().total >> 20:,} MiB, driver {driver}"

    def _memory(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle)

    def hide_the_others(self) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = pynvml.nvmlDeviceGetUUID(self._handle)

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        trace, done = Trace(), threading.Event()
        started, used_before = time.monotonic(), self._memory().used

        def sample() -> None:
            while not done.wait(SAMPLE_SECONDS):
                trace.peak_bytes = max(trace.peak_bytes, self._memory().used - used_before)
                percent = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
                trace.load.append((round(time.monotonic() - started, 2), percent))

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield trace
        finally:
            done.set()
            sampler.join()

    @contextmanager
    def leaving_free(self, free_bytes: int) -> Iterator[None]:
        """Hold the rest of its memory, as another user would. The other cards must be hidden."""
        driver = ctypes.CDLL("libcuda.so.1")

        def call(function: str, *arguments) -> None:
            if code := getattr(driver, function)(*arguments):
                raise RuntimeError(f"{function} failed with CUDA error {code}")

        context, address = ctypes.c_void_p(), ctypes.c_uint64()
        call("cuInit", 0)
        call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
        try:
            surplus = self._memory().free - free_bytes
            if surplus > 0:
                call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(surplus))
            yield
        finally:
            call("cuCtxDestroy_v2", context)  # which frees the memory too
