"""Parquet files as Arrow tables of a modest size, and those as Python rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchllm.records import Row

_STREAMING = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
_CELL_BYTES = 8  # also an empty one's
_FIRST_ROWS = 16
_ROWS_BYTES = 8 << 20


def rows_of(tables: Iterable[pa.Table]) -> Iterator[Row]:
    for table in tables:
        for index, field in enumerate(table.schema):
            if "[ns" in str(field.type):  # at any depth
                table = table.set_column(index, field.name, _without_nanoseconds(table[index]))
        # A dictionary's long text is spelled out in each of its rows.
        longest = sum(max(map(longest_entries, c.chunks), default=0) for c in table.columns)
        for batch in table.to_batches(max(1, _ROWS_BYTES // longest) if longest else None):
            yield from batch.to_pylist()


def parquet_tables(
    source: Any, rows: int, size: int, columns: list[str] | None = None, groups: range | None = None
) -> Iterator[pa.Table]:
    """A Parquet file in tables of at most that many rows, and of about that many bytes."""
    with pq.ParquetFile(source, **_STREAMING) as file:
        gathered: list[pa.RecordBatch] = []
        count = weight = 0
        has_dictionaries = any("dictionary" in str(kind) for kind in file.schema_arrow.types)
        for group in groups or range(file.num_row_groups):
            safe = max(
                1, min(rows, size // _widest_row(source, file, group, columns, size // rows))
            )
            for batch in file.iter_batches(safe, [group], columns, use_threads=False):
                # A column may come as a dictionary, and its reader will spell that out.
                per_row = sum(map(longest_entries, batch.columns)) if has_dictionaries else 0
                own = batch.nbytes + (per_row + _CELL_BYTES * batch.num_columns) * len(batch)
                if gathered and (count + len(batch) > rows or weight + own > size):
                    yield _joined(gathered)
                    gathered, count, weight = [], 0, 0
                gathered.append(batch)
                count, weight = count + len(batch), weight + own
        if gathered:
            yield _joined(gathered)


def _joined(batches: list[pa.RecordBatch]) -> pa.Table:
    return pa.Table.from_batches(batches).combine_chunks()


def _widest_row(
    source: Any, file: pq.ParquetFile, group: int, columns: list[str] | None, harmless: int
) -> int:
    """In bytes once decoded. A dictionary stores a long text once, however many rows have it."""
    metadata = file.metadata.row_group(group)
    rows = max(1, metadata.num_rows)
    chunks = [metadata.column(index) for index in range(metadata.num_columns)]
    chunks = [c for c in chunks if columns is None or c.path_in_schema.startswith(tuple(columns))]
    width = sum(c.total_uncompressed_size + _CELL_BYTES * c.num_values for c in chunks) // rows
    repeated = [
        chunk
        for chunk in chunks
        if chunk.has_dictionary_page
        and chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size > harmless
    ]
    if not repeated or not metadata.num_rows:
        return max(1, width)
    paths = [chunk.path_in_schema for chunk in repeated]
    encoded = pq.ParquetFile(source, metadata=file.metadata, read_dictionary=paths, **_STREAMING)
    # The first batch brings each whole dictionary.
    first = next(encoded.iter_batches(_FIRST_ROWS, [group], paths, use_threads=False))
    values_a_row = max(1, *(chunk.num_values // rows for chunk in repeated))
    return max(1, width + values_a_row * sum(map(longest_entries, first.columns)))


def longest_entries(array: pa.Array) -> int:
    """The bytes that a value can take beyond what its dictionaries' indices do."""
    if pa.types.is_dictionary(array.type):
        is_text = any(word in str(array.type.value_type) for word in ("string", "binary"))
        return int(pc.max(pc.binary_length(array.dictionary)).as_py() or 0) if is_text else 0
    if pa.types.is_struct(array.type):
        return sum(map(longest_entries, array.flatten()))
    return longest_entries(array.values) if hasattr(array, "values") else 0


def _without_nanoseconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Python's times end at microseconds, so finer ones become text."""
    try:
        return column.cast(_coarser(column.type, as_text=False))
    except pa.ArrowInvalid:
        return column.cast(_coarser(column.type, as_text=True))


def _coarser(kind: pa.DataType, as_text: bool) -> pa.DataType:
    inner = [kind.field(index) for index in range(kind.num_fields)]
    inner = [field.with_type(_coarser(field.type, as_text)) for field in inner]
    if pa.types.is_struct(kind):
        return pa.struct(inner)
    if pa.types.is_map(kind):
        return pa.map_(*inner[0].type)
    if inner:
        return pa.large_list(inner[0])
    if getattr(kind, "unit", None) != "ns":
        return kind
    if as_text:
        return pa.string()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
