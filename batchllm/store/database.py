"""DuckDB, for the joins and sorts that may be larger than memory."""

import glob
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from batchllm.errors import ResourceError
from batchllm.store.parquet import read_parquet

MAX_MEMORY = 300 << 20
MIN_MEMORY = 128 << 20
MAX_THREADS = 2  # each takes memory of its own


class Database:
    def __init__(
        self, scratch: Path, threads: int = MAX_THREADS, free_memory: int = 2 * MAX_MEMORY
    ) -> None:
        self._scratch, self._free_memory = scratch, free_memory
        self._numbers = itertools.count()
        self._config: dict[str, Any] = {
            "threads": min(threads, MAX_THREADS),
            "temp_directory": str(scratch / "spill"),
            "autoinstall_known_extensions": False,
        }

    def new_file(self, suffix: str = ".parquet") -> Path:
        return self._scratch / f"{next(self._numbers)}{suffix}"

    def save(self, query: str) -> Path:
        """Run a query into a scratch file. No connection stays open to hold on to memory."""
        path = self.new_file()
        options = "FORMAT parquet, COMPRESSION lz4, ROW_GROUP_SIZE 4096"
        # Very wide answers, such as long lists of log probabilities, can need more than the cap.
        for limit in (min(self._free_memory // 2, MAX_MEMORY), self._free_memory):
            config = {**self._config, "memory_limit": f"{max(MIN_MEMORY, limit)}B"}
            try:
                with duckdb.connect(config=config) as connection:
                    # A notebook without ipywidgets has no bar, and refuses even to switch it off.
                    with suppress(duckdb.InvalidInputException):
                        connection.execute("SET enable_progress_bar = false")
                    connection.execute(f"COPY ({query}) TO {literal(str(path))} ({options})")
            except duckdb.IOException as error:
                raise OSError(str(error)) from error
            except duckdb.OutOfMemoryException:
                continue
            return path
        raise ResourceError(
            "There is too little memory, or space in the scratch folder, to sort this job's rows. "
            "Give it more, and run it again."
        )

    def stream(self, query: str, rows: int = 65_536) -> Iterator[pa.Table]:
        return consume(self.save(query), rows)


def consume(path: Path, rows: int) -> Iterator[pa.Table]:
    yield from read_parquet(path, rows)
    path.unlink()


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def by_file(values: Iterable[int | None]) -> str:
    """SQL that gives each row of a scan the value for its file."""
    listed = ", ".join("NULL" if value is None else str(value) for value in values)
    return f"([{listed}]::BIGINT[])[file_index::BIGINT + 1]"


def scan(*paths: Path) -> str:
    """DuckDB reads a path as a glob, and a folder called a=b as a column."""
    escaped = (literal(glob.escape(str(path))) for path in paths)
    return f"read_parquet([{', '.join(escaped)}], hive_partitioning = false)"
