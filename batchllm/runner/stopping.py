"""Signals and --max-time. Everything on disk is atomic, so most work can simply be abandoned."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from batchllm.errors import BatchllmError, StoppedError

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
]
_CAN_ALARM = hasattr(signal, "setitimer")
TIME_LIMIT = "--max-time"


class Interrupt(BaseException):
    """Not an Exception, so that no library on the stack takes it for an error of its own."""


class Stopper:
    def __init__(self, max_seconds: float | None = None, owns_process: bool = False) -> None:
        self.owns_process = owns_process
        self.reason: str | None = None
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self._deferring = self._had_ctrl_c = self._thrown = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            alarm = [signal.SIGALRM] if _CAN_ALARM and self._deadline else []
            for number in [*_SIGNALS, *alarm]:
                # Under nohup, a hang-up is to be ignored.
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._handle)
            self._set_alarm()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self._deferring, self._deadline = True, None
        self._set_alarm()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if error and (stopped := self.as_stop(error)) is not error:
            raise stopped from None

    def as_stop(self, error: BaseException) -> BaseException:
        """Native code may turn an Interrupt into an error of its own."""
        if not self.reason or (isinstance(error, BatchllmError) and not self._thrown):
            return error
        return StoppedError(
            f"Stopped by {self.reason}. What was finished is kept; run it again to go on."
        )

    def check(self) -> None:
        if not self.reason and self._deadline and time.monotonic() >= self._deadline:
            self.reason = TIME_LIMIT
        if self.reason:
            self._thrown = True
            raise Interrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """While answers are in memory, a signal only takes effect at the next `check`."""
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def allow(self, seconds: float) -> None:
        """Go on for a moment after the time limit."""
        self.reason, self._deadline = None, time.monotonic() + seconds
        self._set_alarm()

    def _set_alarm(self) -> None:
        if _CAN_ALARM and signal.SIGALRM in self._previous:
            left = max(1e-3, self._deadline - time.monotonic()) if self._deadline else 0
            signal.setitimer(signal.ITIMER_REAL, left)

    def _handle(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self._had_ctrl_c:
            if self.owns_process:
                os._exit(StoppedError.exit_code)
            raise Interrupt
        self._had_ctrl_c |= number == signal.SIGINT
        first = not self.reason
        self.reason = (
            signal.Signals(number).name if number in _SIGNALS else self.reason or TIME_LIMIT
        )
        if first and not self._deferring:
            self.check()
