"""Hands out requests in stretches that share prefixes, and finds a row that kills workers."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from batchllm.records import Request

_PARTS = 4


@dataclass
class Suspects:
    """Requests that a worker held when it died. They run again with no others beside them."""

    requests: list[Request]
    crashes: int = 0  # of exactly this group, on its own


class Dispatcher:
    def __init__(self, source: Iterable[tuple[Request, int]], count: int) -> None:
        self._source = iter(source)
        self._ahead: deque[Request] = deque()
        self._rows: dict[int, int] = {}  # by ticket: how many rows a request answers
        self.unsent = count
        self.suspects: deque[Suspects] = deque()

    def take(self, count: int) -> list[Request]:
        """About that many."""
        for request, rows in islice(self._source, max(0, count * 3 // 2 + 1 - len(self._ahead))):
            self._rows[request.ticket] = rows
            self._ahead.append(request)
        taken = [self._ahead.popleft() for _ in range(best_cut(list(self._ahead), count))]
        self.unsent -= len(taken)
        return taken

    def give_back(self, requests: list[Request]) -> None:
        self._ahead.extendleft(reversed(requests))
        self.unsent += len(requests)

    def answered(self, request: Request) -> int:
        return self._rows.pop(request.ticket)

    def crashed(self, requests: list[Request], group: Suspects | None) -> Request | None:
        """Narrow the suspects down. Returns a request once it has killed a worker twice, alone."""
        if not group:
            self.suspects.append(Suspects(requests))
        elif len(requests) > 1:
            size = -(-len(requests) // _PARTS)
            self.suspects += (
                Suspects(requests[n : n + size]) for n in range(0, len(requests), size)
            )
        elif len(group.requests) > 1 or not group.crashes:
            self.suspects.append(Suspects(requests, crashes=int(len(group.requests) == 1)))
        else:
            return requests[0]
        return None


def best_cut(requests: list[Request], count: int) -> int:
    """A place near `count` at which two neighbours have the least in common."""
    if len(requests) <= count:
        return len(requests)
    ends = range(max(1, count * 3 // 4), min(count * 3 // 2, len(requests) - 1) + 1)
    # Prompts that differ only in their last words may share a few by chance.
    return min(ends, key=lambda n: (_shared(requests[n - 1], requests[n]) // 64, abs(n - count)))


def _shared(first: Request, second: Request) -> int:
    if first.extras.images or second.extras.images:
        return 4096 * (first.extras.images == second.extras.images)
    low, high = 0, min(len(first.messages), len(second.messages))
    while low < high:
        middle = (low + high + 1) // 2
        if second.messages.startswith(first.messages[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
