"""An output folder's published results, read without its job."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.errors import InputError
from batchllm.layout import OutputLayout
from batchllm.pipeline.carried import common_type, converted


def read_results(output: Path) -> pa.Table:
    layout = OutputLayout(output)
    paths = sorted(filter(layout.is_ours, layout.results_by_file.glob("*.parquet")))
    paths = [layout.results] if layout.results.exists() else paths
    if not paths:
        raise InputError(
            f"{output} has no results yet. For those of a run that has not ended, pass its job."
        )
    return _stacked(list(map(_read, paths)))


def _read(path: Path) -> pa.Table:
    try:
        return pq.ParquetFile(path, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}. Run its job to write it anew.") from error


def _stacked(tables: list[pa.Table]) -> pa.Table:
    """The files' columns differ as their inputs' do."""
    kinds: dict[str, set[pa.DataType]] = {}
    for field in (field for table in tables for field in table.schema):
        kinds.setdefault(field.name, set()).add(field.type)
    schema = pa.schema({name: common_type(*own) for name, own in kinds.items()})

    def fitted(table: pa.Table) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        found = (columns.get(name, pa.nulls(len(table))) for name in schema.names)
        return pa.table(list(map(converted, found, schema.types)), schema=schema)

    return pa.concat_tables(map(fitted, tables))
