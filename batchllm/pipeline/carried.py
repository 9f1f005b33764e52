"""The input columns that go into the results. Where a column's type varies, it becomes text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchllm.errors import InputError
from batchllm.inputs.headers import Spellings
from batchllm.records import RowBatch
from batchllm.texts import as_text, is_missing

MAX_COLUMNS = 16_384
_MAX_FIELDS = 256  # an object with more is a dictionary, not a record
_FAILURES = (pa.ArrowException, OverflowError, TypeError)


def write_carried(batch: RowBatch, keep: list[str] | None, folder: Path, first_row: int) -> None:
    def is_wanted(name: str) -> bool:
        return keep is None or name in keep

    if batch.table is not None:
        names = list(filter(is_wanted, batch.table.column_names))
        columns = {name: _plain(batch.table[name]) for name in names}
    else:
        seen: dict[str, Any] = {}
        for row in batch.rows:
            seen.update(row)
        names = list(filter(is_wanted, seen))
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{batch.sources[0]} has over {MAX_COLUMNS:,} columns. List the ones that the "
                "results need under `keep`."
            )
        columns = {name: typed([row.get(name) for row in batch.rows]) for name in names}
    origins = [pa.array(batch.sources, pa.string()), pa.array(batch.lines, pa.int64())]
    table = pa.table([*origins, *columns.values()], ["", "", *columns])
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(
        str(folder / f"{first_row:012}.arrow"), table.schema, options=options
    ) as file:
        file.write_table(table)


class CarriedColumns:
    def __init__(self, folders: list[Path], keep: list[str] | None, named: list[str]) -> None:
        """`named` are the columns that the job names. The others are spelled as they come first."""
        self._keep, spellings = keep, Spellings(named)
        self._batches: list[tuple[Path, pa.Schema]] = []
        stored = schema = None
        for path in (path for folder in folders for path in sorted(folder.iterdir())):
            with pa.OSFile(str(path)) as file:
                own = pa.ipc.open_file(file).schema
            if own != stored:  # a wide one is large
                stored, names = own, spellings.spelled(own.names[2:])
                schema = pa.schema(zip(names, own.types[2:], strict=True))
            self._batches.append((path, schema))

    def schema(self) -> pa.Schema:
        types: dict[str, list[pa.DataType]] = {name: [] for name in self._keep or []}
        for _, schema in self._batches:
            for field in schema:
                if field.type not in types.setdefault(field.name, []):
                    types[field.name].append(field.type)
        return pa.schema({name: self._common_type(name, found) for name, found in types.items()})

    def _common_type(self, name: str, types: list[pa.DataType]) -> pa.DataType:
        types = [kind for kind in types if kind != pa.null()] or [pa.string()]
        try:
            common = common_type(*types)
            for path, schema in self._batches if len(types) > 1 else ():
                if name in schema.names and schema.field(name).type != common:
                    _load(path)[1][schema.get_field_index(name)].cast(
                        common
                    )  # fails if a value would change
        except _FAILURES:
            return pa.string()
        return common if fits_parquet(common) else pa.string()

    def tables(self, schema: pa.Schema) -> Iterator[tuple[list[Any], list[Any]]]:
        """For each batch, its source_file and source_row, and its columns."""
        for path, own in self._batches:
            origins, table = _load(path)
            absent = pa.nulls(len(origins[0]))
            columns = dict(zip(own.names, table.columns, strict=True))
            found = (columns.get(name, absent) for name in schema.names)
            yield origins, list(map(converted, found, schema.types))


def common_type(*kinds: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema({"value": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _FAILURES:
        return pa.string()


def _load(path: Path) -> tuple[list[Any], pa.Table]:
    with pa.OSFile(str(path)) as file:
        table = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    return table.columns[:2], table.select(range(2, table.num_columns))


def _plain(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column.cast(pa.string()) if pa.types.is_string_view(column.type) else column


def typed(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {str}:
        return pa.array(values, pa.string())
    if len(kinds) <= 1 or kinds == {int, float}:
        try:
            if _fields(kind := pa.infer_type(values)) <= _MAX_FIELDS:
                array = pa.array(values)
                # Inside a list or object, Arrow turns a boolean among floats into a float.
                at_risk = kind.num_fields and "double" in str(kind)
                if not at_risk or _booleans(values) == _booleans(array.to_pylist()):
                    return array
        except _FAILURES:
            pass
    return _texts(values)


def _booleans(values: list[Any]) -> int:
    text = json.dumps(values)
    return text.count("true") + text.count("false")


def _texts(values: list[Any]) -> pa.Array:
    def scalar(value: Any) -> str:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

    return pa.array((None if is_missing(v) else as_text(v, scalar) for v in values), pa.string())


def converted(column: Any, kind: pa.DataType) -> Any:
    try:
        return column.cast(kind)
    except pa.ArrowException:
        return _texts(column.to_pylist())


def _fields(kind: pa.DataType) -> int:
    return 1 + sum(_fields(kind.field(index).type) for index in range(kind.num_fields))


def fits_parquet(kind: pa.DataType) -> bool:
    children = [kind.field(index).type for index in range(kind.num_fields)]
    return all(map(fits_parquet, children)) and bool(children or not pa.types.is_struct(kind))
