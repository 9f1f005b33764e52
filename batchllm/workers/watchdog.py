"""Tells a hung worker from a slow one."""

import time
from contextlib import suppress

import psutil

IDLE_SECONDS = 30  # silent and using no CPU
BUSY_SECONDS = 900  # silent and computing, unless its steps are known to be that slow
_SLOWEST_STEP_FACTOR = 20


class Watchdog:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._checked = time.monotonic()
        self._silent = self._idle = self._slowest = self._cpu_seconds = 0.0

    def heard(self) -> None:
        self._slowest = max(self._slowest, self._silent)
        self._silent = self._idle = 0

    def is_hung(self, has_work: bool) -> bool:
        elapsed = time.monotonic() - self._checked
        if elapsed < 1:
            return False
        self._checked += elapsed
        # Time in which the whole job was suspended is not the worker's fault.
        elapsed = min(elapsed, 2) * has_work
        self._silent += elapsed
        self._idle += elapsed
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            used = sum(process.cpu_times()[:2])
            if used > self._cpu_seconds or process.status() == psutil.STATUS_DISK_SLEEP:
                self._idle = 0
            self._cpu_seconds = used
        patience = _SLOWEST_STEP_FACTOR * self._slowest
        return self._idle > max(IDLE_SECONDS, patience) or self._silent > max(
            BUSY_SECONDS, patience
        )
