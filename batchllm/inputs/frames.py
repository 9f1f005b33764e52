"""A table given through the Python API."""

from typing import Any

import pyarrow as pa


def as_arrow_table(value: Any) -> pa.Table:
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
