"""The fields of objects as columns of their own, such as `parsed.address.city`."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import pyarrow as pa


def with_field_columns(
    schema: pa.Schema, tables: Iterable[pa.Table], keep_objects: bool
) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """The fields stand in their object's place, or with `keep_objects`, after the last column."""
    taken = {name.lower() for name in schema.names}

    def columns_of(table: pa.Table) -> Iterator[tuple[str, Any, bool]]:
        """Each column's name and values, and whether it is new."""
        named = list(zip(table.column_names, table.columns, strict=True))
        if keep_objects:
            yield from ((name, column, False) for name, column in named)
        for name, column in named:
            if pa.types.is_struct(column.type):
                yield from ((path, values, True) for path, values in _fields(name, column))
            elif not keep_objects:
                yield name, column, False

    flat = pa.schema(
        (unused_name(name, taken) if is_new else name, column.type)
        for name, column, is_new in columns_of(schema.empty_table())
    )
    return flat, (pa.table([column for _, column, _ in columns_of(t)], schema=flat) for t in tables)


def unused_name(name: str, taken: set[str]) -> str:
    """Adds it to `taken`, which is in lower case, as some readers ignore case in column names."""
    unused, numbers = name, count(2)
    while unused.lower() in taken:
        unused = f"{name}_{next(numbers)}"
    taken.add(unused.lower())
    return unused


def _fields(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if not pa.types.is_struct(column.type):
        yield name, column
        return
    for field, values in zip(column.type, column.flatten(), strict=True):
        yield from _fields(f"{name}.{field.name}", values)
