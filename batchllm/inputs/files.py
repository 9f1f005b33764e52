"""Which files a job's `inputs` stand for."""

import glob
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from batchllm.errors import InputError, did_you_mean
from batchllm.exported import Exported
from batchllm.inputs import folders
from batchllm.layout import OutputLayout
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

    @property
    def format(self) -> str | None: ...


class Inputs(Protocol):
    """A job's spec, as far as it says what to read."""

    output: str | None
    accumulate: bool

    @property
    def inputs(self) -> Sequence[InputOptions]: ...


class Part(NamedTuple):
    """A stretch of a file: in bytes, or in Parquet's row groups."""

    start: int
    end: int
    first_line: int


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str  # for `source_file`: relative if the spec's path is
    format: str
    options: InputOptions
    folder: Path  # where the paths in its rows start
    partition: Row = field(default_factory=dict)  # the columns that its path gives
    is_in_an_inbox: bool = False
    # How its reading differs from that of format 1, in words. Readers add to it.
    new_readings: set[str] = field(default_factory=set)
    part: Part | None = None  # or else all of it

    @property
    def first_line(self) -> int:
        return self.part.first_line if self.part else 1


def pattern_of(entry: InputOptions) -> Path:
    return Path(os.path.normpath(Path(entry.folder, os.path.expanduser(entry.path))))


def find_files(spec: Inputs) -> list[InputFile]:
    """Each file once, by name within each entry of `inputs`."""
    layout = OutputLayout(Path(spec.output).resolve()) if spec.output else None
    exported = Exported(layout) if layout else None
    files: dict[object, InputFile] = {}
    real_path = cache(Path.resolve)
    for entry in spec.inputs:
        if entry.table is not None:
            files[id(entry)] = InputFile(Path(), entry.path, "table", entry, Path(entry.folder))
            continue
        pattern = pattern_of(entry)

        def is_an_input(path: Path, pattern: Path = pattern, entry: InputOptions = entry) -> bool:
            if not path.exists() and (entry.files is not None or path.is_symlink()):
                raise InputError(f"{path} is gone, or is a broken link. Restore it, or remove it.")
            if not layout or not exported or not path.is_file():
                return path.is_file()
            if layout.hides(real_path(path), pattern):
                return False
            return not (exported.is_any and _is_an_export(path, exported))

        paths, are_documents = _matches(entry, pattern, is_an_input)
        for path in paths:
            file = _described(path, entry, pattern, are_documents, spec.accumulate)
            files.setdefault((real_path(path), entry.sheet), file)
        if not paths and not spec.accumulate:
            raise InputError(f"No input file matches {pattern}.{_similar(pattern)}")
    return list(files.values())


def refuse_missing_inboxes(spec: Inputs) -> None:
    """An empty inbox is no error, but one that is not there is a typo or a disk not mounted."""
    for entry in spec.inputs:
        if entry.table is not None or entry.files is not None or pattern_of(entry).exists():
            continue
        parts = Path(os.path.expanduser(entry.path)).parts
        fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
        folder = Path(os.path.normpath(Path(entry.folder, *fixed)))
        is_a_file = folders.format_of(folder) or (entry.format and folder.suffix)
        folder = folder.parent if len(fixed) == len(parts) and is_a_file else folder
        if not folder.is_dir():
            raise InputError(
                f"There is no folder {folder}.{_similar(folder)} Create it, or mend `inputs`."
            )


def _similar(path: Path) -> str:
    return did_you_mean(
        path.name, os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []
    )


def _is_an_export(path: Path, exported: Exported) -> bool:
    with suppress(FileNotFoundError):  # its reader will notice
        if exported.is_unchanged(path.resolve()):
            return True
    if exported.was_written_to(path.resolve()):
        raise InputError(
            f"{path} is among the inputs, but it is an export of this job that has changed since. "
            "Move it away, or rename it if it is meant as an input."
        )
    return False


def _matches(
    entry: InputOptions, pattern: Path, is_an_input: Callable[[Path], bool]
) -> tuple[list[Path], bool]:
    """The files, and whether they are a folder's documents."""
    if pattern.is_dir():
        found = folders.walk(pattern) if entry.files is None else map(Path, entry.files)
        return folders.sort_out(pattern, sorted(filter(is_an_input, found)), entry.format)
    if entry.files is not None:
        paths = list(map(Path, entry.files))
    elif pattern.is_file():
        paths = [pattern]
    elif os.path.lexists(pattern):
        raise InputError(f"{pattern} is a pipe or a broken link. Inputs must be regular files.")
    else:
        names = glob.glob(os.path.expanduser(entry.path), root_dir=entry.folder, recursive=True)
        paths = [Path(os.path.normpath(Path(entry.folder, name))) for name in sorted(names)]
    return [path for path in paths if not folders.is_a_marker(path) and is_an_input(path)], False


def _described(
    path: Path, entry: InputOptions, pattern: Path, is_a_document: bool, is_in_an_inbox: bool
) -> InputFile:
    is_relative = not os.path.isabs(os.path.expanduser(entry.path))
    name = os.path.relpath(path, entry.folder) if is_relative else str(path)
    name = os.fsencode(name).decode(errors="backslashreplace")
    kind = entry.format or ("documents" if is_a_document else folders.format_of(path))
    if not kind:
        raise InputError(
            f"{name}: cannot tell the format from the extension. Name it, as in "
            f"`inputs: {{path: '{entry.path}', format: csv}}`; `format: documents` makes "
            "each file one row."
        )
    is_in_a_folder = pattern in path.parents
    if kind == "documents":
        return InputFile(path, name, kind, entry, pattern if is_in_a_folder else Path(entry.folder))
    partition = folders.partition_columns(path, Path(entry.folder))
    file = InputFile(path, name, kind, entry, path.parent, partition, is_in_an_inbox)
    if is_in_a_folder and not entry.format:
        file.new_readings.add(
            "a folder of data files gives their rows, and not a row for each file"
        )
    if partition:
        file.new_readings.add("folders such as lang=de give a column")
    return file
