"""Read one task's answers side by side with the input rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchllm.store.answer_log import SCHEMA
from batchllm.store.multiset import Seen, column_values
from batchllm.store.parquet import Cursor, read_parquet

# `reasoning_cut` is true or null, by `cause`. `item` comes from the request.
ANSWER_SCHEMA = pa.schema([*SCHEMA, ("reasoning_cut", pa.bool_()), ("item", pa.string())])


class Answers:
    def __init__(self, path: Path | None, columns: list[str]) -> None:
        self._path = path
        self._schema = pa.schema([ANSWER_SCHEMA.field(name) for name in columns])
        self._cursor = Cursor(read_parquet(path, 4096) if path else iter(()))
        self._position = 0
        self._seen = None
        if path and "cached_tokens" in columns:
            self._seen = Seen(column_values([path], "identity"))

    def scan(self, column: str) -> Iterator[pa.ChunkedArray]:
        """All of a column's values, apart from their positions."""
        for table in read_parquet(self._path, 4096, [column]) if self._path else ():
            yield table[column]

    def first(self, column: str) -> Any:
        """A column's first value that is not null."""
        for values in self.scan(column):
            if present := values.drop_null():
                return present[0].as_py()
        return None

    def take(self, count: int, start: int | None = None) -> pa.Table:
        """The next positions, or later ones. One with no answer is all nulls."""
        if start is None:
            start = self._position
        elif start > self._position:
            self._cursor.below(start)
        self._position = start + count
        table = self._cursor.below(self._position)
        if not table:
            return pa.table([pa.nulls(count, field.type) for field in self._schema], self._schema)
        positions, best = np.unique(table["position"].to_numpy(), return_index=True)
        table = table.take(best)
        if self._seen:
            # Nothing was computed for a row that repeats an earlier one.
            repeats = self._seen.before(table["identity"].to_numpy())
            cached = pc.if_else(repeats, table["prompt_tokens"], table["cached_tokens"])
            table = table.drop_columns("cached_tokens").append_column("cached_tokens", cached)
        rows = np.full(count, -1)
        rows[positions - start] = np.arange(len(table))
        return (
            table.select(self._schema.names).cast(self._schema).take(pa.array(rows, mask=rows < 0))
        )
