"""The requests still to run, sorted on disk so that those with a shared prefix meet."""

import heapq
import pickle
from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchllm.pipeline.request_files import RequestFile
from batchllm.pipeline.request_table import Mask, RequestTable
from batchllm.records import Answer, Extras, Key, Request
from batchllm.sizing import Sample
from batchllm.store.database import Database, scan
from batchllm.store.parquet import read_parquet, write_parquet

_NO_EXTRAS = Extras()
_SAMPLE_WINDOWS, _LONGEST = 16, 4
SAMPLE_WIDTH = 20
_IDENTITY = ("setup", "request", "repeat", "sample", "max_tokens")


class Chosen(NamedTuple):
    """Some of a task's entries."""

    table: RequestTable
    mask: Mask
    files: dict[int, RequestFile]  # with their prompts, for each unit that has one of them
    head: str  # what each request's messages start with

    def sql(self, database: Database) -> str:
        keyed = self.table.keyed(self.files)
        if self.mask.sum() == sum(file.size for file in self.files.values()):
            return keyed
        path, positions = database.new_file(), pa.table({"position": np.flatnonzero(self.mask)})
        write_parquet(path, positions.schema, [positions])
        return f"(SELECT * FROM {keyed} SEMI JOIN {scan(path)} USING (position))"


def settled_answers(database: Database, chosen: Chosen) -> Iterator[tuple[Key, Answer, int]]:
    """Logging these too lets a later run know that their failure was already reported."""
    query = f"""SELECT request, arg_min(extras, position) AS answer, count(*) AS rows
                FROM {chosen.sql(database)} GROUP BY request"""
    for table in database.stream(query):
        for row in table.to_pylist():
            key = Key(chosen.table.setup, row["request"], 0, 0)
            yield key, pickle.loads(row["answer"]), row["rows"]


class Pending:
    """The requests of the tasks that run together. A request's `step` is its task's index."""

    def __init__(self, database: Database, tasks: list[Chosen], by_unit: bool = False) -> None:
        """With `by_unit`, the units take turns, so that the first is soon finished."""
        self._tasks = tasks
        self._first_tickets: dict[int, int] = {}  # of each unit's turn, as far as they were read
        self.rows = sum(int(chosen.mask.sum()) for chosen in tasks)
        heads = sorted({chosen.head for chosen in tasks})
        setups = [chosen.table.setup for chosen in tasks]
        parts = [
            f"""SELECT {heads.index(chosen.head)} AS head, images, tail,
                       {setups.index(chosen.table.setup)} AS setup, request, repeat, sample,
                       max_tokens, {step} AS step, extras, position, unit, long_at, long_size
                FROM {chosen.sql(database)}"""
            for step, chosen in enumerate(tasks)
            if chosen.files
        ]
        turn = f"min(unit) OVER (PARTITION BY {', '.join(_IDENTITY)})" if by_unit else "0"
        # Requests with equal keys end up next to each other.
        self._path = database.save(
            f"""SELECT *, {turn} AS turn FROM ({" UNION ALL ".join(parts)})
                ORDER BY turn, head, images, tail, setup, request, repeat, sample, max_tokens"""
        )

    def __iter__(self) -> Iterator[tuple[Request, int]]:
        """Each distinct request, and how many rows it answers."""
        rows = (row for table in read_parquet(self._path, 512) for row in table.to_pylist())
        same = itemgetter(*_IDENTITY)
        for ticket, (_, equal) in enumerate(groupby(rows, same)):
            first = next(equal)
            self._first_tickets.setdefault(first["turn"], ticket)
            yield self._request(ticket, first), 1 + sum(1 for _ in equal)

    def units_before(self, ticket: int) -> int:
        """How many of the first units have no request with this ticket or a later one."""
        turns = bisect_right(list(self._first_tickets.values()), ticket)
        return list(self._first_tickets)[turns - 1] if turns else 0

    def by_position(self) -> Iterator[tuple[int, Request]]:
        for table in read_parquet(self._path, 512):
            yield from ((row["position"], self._request(0, row)) for row in table.to_pylist())

    def sample(self) -> Sample:
        """Stretches of neighbours from all over the order, and the longest requests."""
        windows, width = _SAMPLE_WINDOWS, SAMPLE_WIDTH
        if self.rows <= windows * width:
            requests = [request for request, _ in self]
            has_images = any(request.extras.images for request in requests)
            return Sample(len(requests), [requests], [], has_images)
        starts = [self.rows * window // windows for window in range(windows)]
        picked: list[list[Request]] = [[] for _ in starts]
        longest: list[tuple[int, int, Request]] = []
        offset = distinct = 0
        has_images = False
        for table in read_parquet(self._path, 4096):
            for window, start in zip(picked, starts, strict=True):
                part = table[max(0, start - offset) : max(0, start + width - offset)]
                window += (self._request(0, row) for row in part.to_pylist())
            # An image counts as a thousand tokens, and a token as four bytes.
            sizes = (
                pc.coalesce(table["long_size"], pc.binary_length(table["tail"])).to_numpy()
                + 64 * pc.binary_length(table["images"]).fill_null(0).to_numpy()
                + 4 * table["max_tokens"].to_numpy()
            )
            for at in sizes.argsort()[-_LONGEST:]:
                if len(longest) < _LONGEST or sizes[at] > longest[-1][0]:
                    found = (
                        sizes[at],
                        offset + at,
                        self._request(0, table[at:][:1].to_pylist()[0]),
                    )
                    longest = heapq.nlargest(_LONGEST, [*longest, found])
            repeats = [pc.equal(table[name][1:], table[name][:-1]).to_numpy() for name in _IDENTITY]
            distinct += len(table) - int(np.all(repeats, axis=0).sum())
            offset += len(table)
            has_images |= table["images"].null_count < len(table)
        return Sample(distinct, picked, [request for _, _, request in longest], has_images)

    def _request(self, ticket: int, row: dict[str, Any]) -> Request:
        chosen = self._tasks[row["step"]]
        key = Key(chosen.table.setup, row["request"], row["repeat"], row["sample"])
        extras = pickle.loads(row["extras"]) if row["extras"] else _NO_EXTRAS
        tail, file = row["tail"], chosen.files[row["unit"]]
        if row["long_size"]:
            tail = file.long_texts.read(row["long_at"], row["long_size"])
        if extras.images:  # each run has the prompts in another folder
            path = str(file.long_texts.path)
            found = (image._replace(path=path) if image.place else image for image in extras.images)
            extras = extras._replace(images=tuple(found))
        return Request(ticket, key, row["step"], chosen.head + tail, extras)
