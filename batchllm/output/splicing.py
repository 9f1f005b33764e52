"""A large results file from the last one's rows, and from a join of only the units that changed."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchllm.store.parquet import read_parquet


class Stretch(NamedTuple):
    """One unit's result rows."""

    digest: str | None  # differs whenever they do
    rows: int


def old_starts(old: list[Stretch], new: list[Stretch]) -> list[int | None]:
    """For each new stretch, its first row in the old file, which is read only forwards."""
    starts, at = {}, 0
    for stretch in old:
        starts[stretch] = at
        at += stretch.rows
    found, at = list[int | None](), 0
    for stretch in new:
        if stretch.digest and starts.get(stretch, -1) >= at:
            found.append(starts[stretch])
            at = starts[stretch] + stretch.rows
        else:
            found.append(None)
    return found


class _Rows:
    def __init__(self, tables: Iterator[pa.Table]) -> None:
        self._tables, self._rest, self.at = tables, None, 0

    def take(self, count: int) -> Iterator[pa.Table]:
        """Fewer if the tables end."""
        end = self.at + count
        while self.at < end and (table := self._rest or next(self._tables, None)) is not None:
            taken, self._rest = table[: end - self.at], table[end - self.at :]
            self.at += len(taken)
            yield taken


def spliced(
    old_file: Path,
    joined: Iterator[pa.Table],
    stretches: list[Stretch],
    starts: list[int | None],
    schema: pa.Schema,
) -> Iterator[pa.Table]:
    """`joined` are the rows of the stretches that have no start."""
    old, new = _Rows(read_parquet(old_file, 1 << 16)), _Rows(joined)
    for stretch, start in zip(stretches, starts, strict=True):
        if start is None:
            yield from new.take(stretch.rows)
            continue
        for _ in old.take(start - old.at):
            pass
        yield from (table.cast(schema) for table in old.take(stretch.rows))
