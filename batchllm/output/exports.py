"""Results as a Parquet, JSON Lines or CSV file."""

import base64
import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, time
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.disk import is_a_url, replacing
from batchllm.errors import UnusableError
from batchllm.exported import Exported
from batchllm.layout import OutputLayout
from batchllm.records import Row
from batchllm.store.parquet import write_parquet
from batchllm.texts import as_text

FORMATS = ("parquet", "jsonl", "csv")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@contextmanager
def exporting(path: Path, layout: OutputLayout, force: bool) -> Iterator[Path]:
    """Yield a path to write. An existing file is replaced only if it is an untouched export."""
    if is_a_url(path):
        raise UnusableError(f"{path} is a URL. Name a local file.")
    real, exported = path.resolve(), Exported(layout)
    if OutputLayout(layout.output.resolve()).is_ours(real):
        raise UnusableError(f"{path} belongs to the job's output. Choose another name.")
    if real.exists() and not real.is_file():
        raise UnusableError(f"{path} is not a regular file. Choose another name.")
    is_ours = real.exists() and exported.was_written_to(real) and exported.is_unchanged(real)
    if real.exists() and not force and not is_ours:
        raise UnusableError(
            f"{path} exists, and is not an unchanged export of this job. "
            "Choose another name, or pass --force to replace it."
        )
    with replacing(real) as temporary:
        yield temporary
        with suppress(OSError):  # the output folder may be someone else's
            exported.add(temporary, real)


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


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = as_text(value, _scalar)
    # A spreadsheet would run it. After an apostrophe, it stays text.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
