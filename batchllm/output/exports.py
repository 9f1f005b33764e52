"""Results as a Parquet, JSON Lines or CSV file."""

import base64
import csv
import json
import re
from collections.abc import Iterable
from datetime import date, time
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.records import Row
from batchllm.store.parquet import write_parquet
from batchllm.texts import as_text

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_export(path: Path, kind: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    if kind == "parquet":
        return write_parquet(path, schema, tables)
    if kind == "jsonl":
        return write_json_lines(path, rows_of(tables))
    # Excel needs the byte order mark to see that this is UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, schema.names))
        return writer.writerows(map(_cell, row.values()) for row in rows_of(tables))


def write_json_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(_json(row) + "\n" for row in rows)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_scalar)
    except ValueError:  # JSON has no NaN or infinity
        return _json(json.loads(json.dumps(value, default=_scalar), parse_constant=lambda _: None))


def _scalar(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def cell_text(value: Any) -> str:
    return as_text(value, _scalar)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = cell_text(value)
    # A spreadsheet would run it. After an apostrophe, it stays text.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
