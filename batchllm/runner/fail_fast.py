"""Stops a job that can answer no row, and no other.

Requests run sorted, so the first ones may all be about one bad document. If those fail, a sample
from all over the job decides.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from batchllm.errors import RunError
from batchllm.records import Answer, Request

_ENOUGH = 200
Requests = Iterable[tuple[Request, int]]


class FailFast:
    def __init__(self, is_proven: bool, requests: int) -> None:
        self._is_proven, self._stride = (
            is_proven or requests <= _ENOUGH,
            max(1, requests // _ENOUGH),
        )
        self._tried: set[int] = set()  # tickets, as long as a further pass may need them
        self._first_failures = 0
        self._is_sampling = False
        self._last_error: str | None = None

    @property
    def wants_a_sample(self) -> bool:
        return self._first_failures == _ENOUGH and not self._is_proven and not self._is_sampling

    def passes(self, requests: Requests, logs: Path) -> Iterator[Requests]:
        """All the requests in one pass, unless that is broken off for a sample."""
        yield requests
        if not self.wants_a_sample:
            return
        self._is_sampling = True
        untried = (pair for pair in requests if pair[0].ticket not in self._tried)
        yield (pair for pair in untried if pair[0].ticket % self._stride == 0)
        if not self._is_proven:
            raise RunError(
                f"The first {_ENOUGH} rows all failed, and so did a sample of the others, so the "
                f"run stops. The last one: {self._last_error}. Logs: {logs}"
            )
        self._is_sampling = False
        yield (pair for pair in requests if pair[0].ticket not in self._tried)

    def note(self, request: Request, answer: Answer) -> None:
        self.set_aside(request)
        self._is_proven |= not answer.error
        # By their order, because a failure comes back sooner than an answer.
        self._first_failures += request.ticket < _ENOUGH
        self._last_error = answer.error

    def set_aside(self, request: Request) -> None:
        if self._is_sampling or not self._is_proven:
            self._tried.add(request.ticket)
