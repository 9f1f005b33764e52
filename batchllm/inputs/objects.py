"""Rows that are Python objects. They bypass Arrow, where a value's type depends on its column."""

import datetime
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np

from batchllm.inputs.files import InputFile
from batchllm.inputs.json_rows import MAX_NESTING
from batchllm.inputs.text import Malformed, Record
from batchllm.texts import well_formed

_PLAIN = int | float | bytes | Decimal | datetime.date | datetime.time | datetime.timedelta | None
_MISSING_IN_PANDAS = ("NAType", "NaTType")


def read_objects(file: InputFile, wanted: list[str]) -> Iterator[Record]:
    for number, given in enumerate(file.options.table, 1):
        try:
            row = _plain(given, 0)
        except RecursionError:
            yield number, Malformed(f"the row is nested more than {MAX_NESTING} levels deep"), 0
        else:
            yield number, row, sum(len(v) for v in row.values() if isinstance(v, str | bytes))


def _plain(value: Any, depth: int) -> Any:
    """As a file would hold it. What no file can hold is its text."""
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.floating):
        return float(str(value))  # so that a float32 gains no digits
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value).__name__ in _MISSING_IN_PANDAS:
        return None
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {well_formed(str(name)): _plain(field, depth + 1) for name, field in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):  # whose order differs from process to process
        return [_plain(item, depth + 1) for item in sorted(value, key=str)]
    return well_formed(str(value))
