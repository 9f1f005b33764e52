"""The kinds of table that `apply` takes. Each gives its rows to the job, and takes answers back.

The rows themselves never make the round trip through Arrow, so they keep their types and index.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.errors import InputError, did_you_mean
from batchllm.inputs.headers import folded
from batchllm.job.messages import CONVERSATIONS


class Frame(ABC):
    def __init__(self, data: Any, names: Iterable[Any]) -> None:
        self._data, self._names = data, list(names)
        for name in (name for name, count in Counter(self._names).items() if count > 1):
            raise InputError(f"The data has two columns called {name!r}. Rename one.")

    def __len__(self) -> int:
        return len(self._data)

    def for_the_job(self, columns: list[str] | None) -> Any:
        """Only these columns, unless one is missing: its message lists those that there are."""
        wanted = set(map(folded, columns or []))
        names = [name for name in self._names if folded(str(name)) in wanted]
        return self._rows(names if names and len(names) >= len(wanted) else self._names)

    @abstractmethod
    def _rows(self, names: list[Any]) -> Any:
        """An Arrow table, or a list of dicts."""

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
    def _rows(self, names: list[Any]) -> Any:
        return self._data.select(names)

    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any:
        table = self._data
        columns = [*(_taken(table[name], rows) for name in names), *answers.columns]
        fields = [table.field(old).with_name(new) for old, new in names.items()]
        schema = pa.schema([*fields, *answers.schema], table.schema.metadata)
        return pa.table(columns, schema=schema)


def _taken(column: pa.ChunkedArray, rows: Any) -> pa.ChunkedArray:
    """In slices, as `take` lacks some types."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else []
    chunks = [chunk for run in runs for chunk in column[run[0] : run[-1] + 1].chunks]
    return pa.chunked_array(chunks, column.type).combine_chunks()


class _Pandas(Frame):
    def _rows(self, names: list[Any]) -> Any:
        index = self._data.index
        levels = [name for name in index.names if name is not None and name not in self._names]
        columns = [index.get_level_values(name) for name in levels]
        columns += (self._data[name] for name in names)
        # `tolist` is the quick way, but would give a float32 more digits.
        columns = [own.array if own.dtype.kind == "f" else own.tolist() for own in columns]
        rows = zip(*columns, strict=True) if columns else [()] * len(self)
        return [dict(zip([*levels, *names], row, strict=True)) for row in rows]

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
    def _rows(self, names: list[Any]) -> Any:
        return self._data.select(names).to_dicts()

    def _beside(self, rows: Any, names: dict[Any, Any], answers: pa.Table) -> Any:
        new = type(self._data)(answers)
        return self._data[rows].select(list(names)).rename(names).hstack(new) if names else new


class _Dicts(Frame):
    def _rows(self, names: list[Any]) -> Any:
        return self._data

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
