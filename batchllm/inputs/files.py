"""An input file, on a disk or behind a URL."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from batchllm.inputs.remote_objects import RemoteObject
from batchllm.records import Row


class InputOptions(Protocol):
    """An entry of a job's `inputs`."""

    path: str
    folder: str
    encoding: str
    delimiter: str | None
    sheet: str | None
    files: list[str] | None
    table: Any
    wants_text: bool

    @property
    def url(self) -> str | None: ...

    @property
    def format(self) -> str | None: ...


class Part(NamedTuple):
    """A stretch of a file: in bytes, or in Parquet's row groups."""

    start: int
    end: int
    first_line: int


@dataclass(frozen=True)
class InputFile:
    path: Path  # of a remote object, only its names mean anything
    name: str  # for `source_file`: relative if the spec's path is
    format: str
    options: InputOptions
    folder: Path  # where the paths in its rows start
    partition: Row = field(default_factory=dict)  # the columns that its path gives
    is_in_an_inbox: bool = False
    # How its reading differs from that of format 1, in words. Readers add to it.
    new_readings: set[str] = field(default_factory=set)
    part: Part | None = None  # or else all of it
    remote: RemoteObject | None = None

    def open(self) -> IO[bytes]:
        return self.remote.open() if self.remote else self.path.open("rb")

    def changed_at(self) -> float:
        return self.remote.changed_at / 1e9 if self.remote else self.path.stat().st_mtime

    @property
    def first_line(self) -> int:
        return self.part.first_line if self.part else 1
