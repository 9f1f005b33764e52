"""The kinds of table that `apply` takes. Each gives its rows to the job, and takes answers back.

The rows themselves never make the round trip through Arrow, so they keep their types and index.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.errors import InputError, did_you_mean
from batchllm.inputs.frames import as_arrow_table
from batchllm.job.messages import CONVERSATIONS
from batchllm.pipeline.carried import typed


class Frame(ABC):
    def __init__(self, data: Any, names: Iterable[Any]) -> None:
        self._data, self._names = data, list(names)

    def as_table(self) -> pa.Table:
        try:
            return as_arrow_table(self._data)
        except ValueError as error:
            raise InputError(f"The data cannot be used: {error}.") from error

    def beside(self, rows: Any, answers: pa.Table, keep: list[str] | None) -> Any:
        """`rows` has the position of each answer's row. Names that are taken get `input_`."""
        for name in (name for name in keep or [] if name not in self._names):
            advice = did_you_mean(name, map(str, self._names))
            raise InputError(f"keep: '{name}' is not a column of the data.{advice}")
        taken, renamed = {*answers.column_names, *self._names}, {}
        for name in self._names if keep is None else keep:
            renamed[name] = name
            while name in answers.column_names and renamed[name] in taken:
                renamed[name] = f"input_{renamed[name]}"
        return self._beside(rows, renamed, answers)

    @abstractmethod
    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any: ...


class _Arrow(Frame):
    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any:
        table = pa.table(self._data)
        columns = [*(table[name].take(rows) for name in names), *answers.columns]
        fields = [table.field(old).with_name(new) for old, new in names.items()]
        schema = pa.schema([*fields, *answers.schema], table.schema.metadata)
        return pa.table(columns, schema=schema)


class _Pandas(Frame):
    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any:
        import pandas as pd

        frame = self._data[list(names)].take(rows).rename(columns=names)
        for name, column in zip(answers.column_names, answers.columns, strict=True):
            # Inside an object, `to_pandas` would make arrays of lists, and floats of integers.
            is_nested = column.type.num_fields and not _is_a_vector(column.type)
            values = (
                pd.Series(column.to_pylist(), dtype=object) if is_nested else column.to_pandas()
            )
            frame[name] = values.set_axis(frame.index)
        return frame


def _is_a_vector(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "value_type", None) == pa.float32())


class _Polars(Frame):
    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any:
        new = type(self._data)(answers)
        return self._data[rows].select(list(names)).rename(names).hstack(new) if names else new


class _Dicts(Frame):
    def as_table(self) -> pa.Table:
        columns = {str(name): typed([row.get(name) for row in self._data]) for name in self._names}
        return pa.table(columns or {"prompt": pa.nulls(len(self._data))})

    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any:
        return [
            {names[name]: value for name, value in self._data[at].items() if name in names} | answer
            for at, answer in zip(rows.tolist(), rows_of([answers]), strict=True)
        ]


def frame_of(data: Any, columns: list[str]) -> Frame:
    """Bare values go in the one column that the job names, if it names just one."""
    name, library = columns[0] if len(columns) == 1 else "prompt", type(data).__module__
    if hasattr(data, "to_frame") and not hasattr(data, "columns"):  # a series
        data = data.to_frame(name=data.name if data.name in [*columns, CONVERSATIONS] else name)
    if library.startswith("polars"):
        data = data.collect() if hasattr(data, "collect") else data
        return _Polars(data, data.columns)
    if hasattr(data, "iloc"):
        return _Pandas(data, data.columns)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({name: data})
    if hasattr(data, "__arrow_c_stream__"):
        table = pa.table(data)
        return _Arrow(table, table.column_names)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise InputError(
            "`apply` takes a pandas, polars or Arrow table, or a list of dicts or strings, not "
            f"a {type(data).__name__}. Put a single row in a list, and give files to `run`."
        )
    rows = [row if isinstance(row, Mapping) else {name: row} for row in data]
    return _Dicts(rows, dict.fromkeys(name for row in rows for name in row))
