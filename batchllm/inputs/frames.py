"""A table given through the Python API."""

import json
from typing import Any

import pyarrow as pa


def as_arrow_table(value: Any) -> pa.Table:
    if hasattr(value, "iloc"):
        value = value.rename(columns=str)  # or Arrow warns
    index: Any = getattr(value, "index", None)
    if hasattr(index, "step") and (index.start, index.step) != (0, 1):
        value = value.set_axis(index.to_numpy())  # Arrow makes no column of a range
    try:
        return pa.table(value)
    except (pa.ArrowException, TypeError) as error:
        if not hasattr(value, "notna"):
            raise ValueError(f"cannot read this as a table: {error}") from error
    # A pandas column whose type varies becomes text.
    frame = value.copy()
    for name, column in value.items():
        try:
            pa.array(column)
        except (pa.ArrowException, TypeError):
            frame[name] = column.map(str, na_action="ignore")
    return pa.table(frame)


def with_index_of(rows: pa.Table, results: pa.Table) -> pa.Table:
    """So that `to_pandas` gives the results the index that the rows had."""
    described = rows.schema.pandas_metadata or {}
    index = described.get("index_columns")
    if not index or not all(isinstance(name, str) for name in index):
        return results
    for name in (name for name in index if name not in results.column_names):  # by `keep`
        results = results.append_column(name, rows[name].take(results["source_row"].to_numpy() - 1))
    columns = [column for column in described["columns"] if column["field_name"] in index]
    own = json.dumps(described | {"columns": columns, "column_indexes": []})
    return results.replace_schema_metadata({**results.schema.metadata, b"pandas": own})
