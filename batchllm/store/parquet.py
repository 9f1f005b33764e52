"""Parquet files as streams of tables, in flat memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.arrow_rows import parquet_tables

_GROUP_BYTES = 16 << 20


def write_parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Small tables are gathered into row groups of a useful size."""
    options: dict[str, Any] = {"compression": "zstd", "write_page_checksum": True}
    if any(map(pa.types.is_dictionary, schema.types)):  # or long texts are written for each row
        options["dictionary_pagesize_limit"] = 1 << 30
    with pq.ParquetWriter(path, schema, **options) as writer:
        gathered, size = [], 0
        for table in tables:
            gathered.append(table)
            size += table.nbytes
            if size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(gathered).unify_dictionaries())
                gathered, size = [], 0
        if gathered:
            writer.write_table(pa.concat_tables(gathered).unify_dictionaries())


def read_parquet(path: Path, rows: int, columns: list[str] | None = None) -> Iterator[pa.Table]:
    return parquet_tables(path, rows, 2 * _GROUP_BYTES, columns)


class Cursor:
    """Hands out a stream's rows in the amounts that its reader wants."""

    def __init__(self, tables: Iterator[pa.Table]) -> None:
        self._tables = tables
        self._rest: pa.Table | None = None

    def below(self, position: int) -> pa.Table | None:
        """The next rows, as far as their ascending `position` column is below this."""
        taken = []
        for table in chain([self._rest] if self._rest else [], self._tables):
            count = int(table["position"].to_numpy().searchsorted(position))
            taken.append(table[:count])
            self._rest = table[count:]
            if self._rest:
                break
        return pa.concat_tables(taken) if taken else None
