"""Stored Parquet files carry their checksum in their names, and are never changed or replaced."""

import re
import secrets
from collections.abc import Iterable
from pathlib import Path

import duckdb
import pyarrow as pa

from batchllm.disk import checksum, create_like, move_into_place, signature
from batchllm.layout import OutputLayout
from batchllm.store.database import scan
from batchllm.store.parquet import read_parquet, write_parquet

_CHECKSUM = re.compile(r"\.crc-([0-9a-f]{8})\.parquet$")


def write_with_checksum(
    stem: Path, schema: pa.Schema, tables: Iterable[pa.Table], scratch: Path, like: Path
) -> Path:
    """It gets the permissions of `like`, if that exists."""
    temporary = scratch / f"{stem.name}-{secrets.token_hex(4)}.unfinished"
    try:
        create_like(temporary, like)
        write_parquet(temporary, schema, tables)
        path = stem.with_name(f"{stem.name}.crc-{checksum(temporary)}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        move_into_place(temporary, path, like)
    finally:
        temporary.unlink(missing_ok=True)
    return path


def has_checksum(path: Path) -> bool:
    return bool(_CHECKSUM.search(path.name))


def add_checksum(path: Path) -> None:
    """To a file of format 1, which has none."""
    path.rename(path.with_name(f"{path.stem}.crc-{checksum(path)}.parquet"))


def can_be_read(path: Path) -> bool:
    """All that can be told of a file with no checksum. DuckDB is stricter about the footer."""
    try:
        for table in read_parquet(path, 1 << 16):
            table.validate(full=True)
        with duckdb.connect() as connection:
            connection.execute(f"SELECT * FROM {scan(path)} LIMIT 1")
    except FileNotFoundError:
        raise
    except (pa.ArrowException, duckdb.Error, OSError, ValueError) as error:
        if isinstance(error, PermissionError):
            raise
        return False
    return True


class Verifier:
    """Reads a file again only if it was written to since."""

    def __init__(self) -> None:
        self._verdicts: dict[Path, tuple[list[int], bool]] = {}

    def is_sound(self, path: Path) -> bool:
        current = signature(path)
        if path not in self._verdicts or self._verdicts[path][0] != current:
            named = _CHECKSUM.search(path.name)
            self._verdicts[path] = (
                current,
                checksum(path) == named[1] if named else can_be_read(path),
            )
        return self._verdicts[path][1]


def set_aside(path: Path, layout: OutputLayout, name: str) -> Path:
    layout.damaged.mkdir(exist_ok=True)
    return path.rename(layout.damaged / f"{name}.{secrets.token_hex(4)}.damaged")
