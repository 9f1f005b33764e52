"""A job's inputs as units: stretches of rows that are staged, sharded and counted together.

A unit is a file, a part of a large one, or a few small ones.
"""

import hashlib
import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from batchllm.disk import digest_of
from batchllm.errors import InputChangedError
from batchllm.inputs import parts
from batchllm.inputs.files import InputFile, Part
from batchllm.inputs.images import ImageFinder
from batchllm.inputs.reading import BATCH_ROWS, read_batches
from batchllm.job.tasks import Job
from batchllm.pipeline.cache import Cache
from batchllm.pipeline.snapshot import Snapshot
from batchllm.records import RowBatch

log = logging.getLogger("batchllm")
_GROUP_BYTES, _BYTES_OF_ANY_FILE = 1 << 20, 1 << 10


class Unit(ABC):
    name: str  # it stays the same while the inputs grow
    size: int  # in bytes
    sources: list[str] | None  # its rows' `source_file`s; None if only reading them tells
    is_a_part = False

    @abstractmethod
    def content(self) -> Any:
        """JSON that differs whenever its rows do, or None if that cannot be told."""

    @abstractmethod
    def batches(self) -> Iterator[RowBatch]: ...

    def has_changed(self) -> bool:
        """Since the inputs were listed."""
        return False


class FileReader:
    """Reads files as one job needs their rows."""

    def __init__(self, job: Job, snapshot: Snapshot, scratch: Path) -> None:
        self.job, self.snapshot = job, snapshot
        self._images = list({column for step in job.steps for column in step.keys.images})
        self._finder = ImageFinder(snapshot.files, self._images, scratch)
        # Only such a template sees how the columns that the job does not name are spelled.
        self.spellings = job.first_columns if job.reads_whole_rows else []

    def batches(self, files: list[InputFile]) -> Iterator[RowBatch]:
        size = max(1, BATCH_ROWS // max(task.samples for task in self.job.tasks))
        read = read_batches(files, self.job.columns, log.warning, size=size, earlier=self.spellings)
        return map(self.with_images, read)

    def with_images(self, batch: RowBatch) -> RowBatch:
        return self._finder.with_images(batch) if self._images else batch

    def content(self, files: list[InputFile]) -> Any:
        signatures = list(map(self.snapshot.reliable_signature, files))
        return [list(map(_described, files)), signatures] if all(signatures) else None


def _described(file: InputFile) -> list[Any]:
    options = [file.options.encoding, file.options.delimiter, file.options.sheet]
    return [file.name, str(file.folder), file.format, file.partition, file.part, *options]


class Files(Unit):
    """Whole files, or some of a Parquet file's row groups."""

    def __init__(self, reader: FileReader, files: list[InputFile], size: int | None = None) -> None:
        self._reader, self.files, part = reader, files, files[0].part
        self.name = _name(files[0], part.start if part else 0)
        self.size = sum(map(reader.snapshot.size, files)) if size is None else size
        self.sources, self.is_a_part = [file.name for file in files], part is not None

    def content(self) -> Any:
        return self._reader.content(self.files)

    def batches(self) -> Iterator[RowBatch]:
        return self._reader.batches(self.files)

    def has_changed(self) -> bool:
        return any(map(self._reader.snapshot.has_changed, self.files))


def _name(file: InputFile, number: int) -> str:
    return f"{file.name}|{file.options.sheet or ''}|{number}"


class _LineIndex:
    """Where a large file's parts are. Finding that takes one quick pass over its bytes."""

    def __init__(self, snapshot: Snapshot, cache: Cache, file: InputFile) -> None:
        self._snapshot, self._cache, self.file = snapshot, cache, file

    @cached_property
    def parts(self) -> list[tuple[Part, str]]:
        signature = self._snapshot.reliable_signature(self.file)
        key = digest_of(signature, parts.PART_BYTES)
        if signature and (note := self._cache.read_note(key, "parts")):
            return [(Part(*part), digest) for part, digest in note["parts"]]
        try:
            found = list(parts.line_parts(self.file.path, self._snapshot.size(self.file)))
        except FileNotFoundError as error:
            raise InputChangedError(
                f"{self.file.name} was removed meanwhile. Try again."
            ) from error
        if signature:
            self._cache.write_note(key, "parts", {"parts": found})
        return found


class Lines(Unit):
    """A part of a large file. It is known by its bytes, so it outlasts appends to the file."""

    is_a_part = True

    def __init__(self, reader: FileReader, index: _LineIndex, number: int, size: int) -> None:
        self._reader, self._index, self._number = reader, index, number
        self.name, self.size, self.sources = _name(index.file, number), size, [index.file.name]

    def content(self) -> Any:
        part, digest = self._index.parts[self._number]
        return [_described(replace(self._index.file, part=part)), digest]

    def batches(self) -> Iterator[RowBatch]:
        part, _ = self._index.parts[self._number]
        return self._reader.batches([replace(self._index.file, part=part)])

    def has_changed(self) -> bool:
        if not self._reader.snapshot.has_changed(self._index.file):
            return False
        part, digest = self._index.parts[self._number]
        with suppress(FileNotFoundError), self._index.file.path.open("rb") as file:
            file.seek(part.start)
            return hashlib.sha256(file.read(part.end - part.start)).hexdigest() != digest
        return True


def file_units(reader: FileReader, cache: Cache) -> Iterator[Unit]:
    group: list[InputFile] = []
    for file in reader.snapshot.files:
        size = reader.snapshot.size(file)
        if size >= _GROUP_BYTES or reader.job.spec.publish == "per_file":
            if group:
                yield Files(reader, group)
            group = []
            yield from _parts_of(file, size, reader, cache) or [Files(reader, [file])]
            continue
        group.append(file)
        # Names decide where a group ends, so that a new file changes no group but its own.
        if zlib.crc32(file.name.encode()) % _GROUP_BYTES < size + _BYTES_OF_ANY_FILE:
            yield Files(reader, group)
            group = []
    if group:
        yield Files(reader, group)


def _parts_of(file: InputFile, size: int, reader: FileReader, cache: Cache) -> list[Unit]:
    if size <= parts.PART_BYTES:
        return []
    if file.format == "parquet":
        found = parts.row_group_parts(file.path)
        return [Files(reader, [replace(file, part=part)], size) for part, size in found]
    with suppress(OSError):  # its reader will say why
        if parts.can_be_cut_at_lines(file):
            index = _LineIndex(reader.snapshot, cache, file)
            starts = enumerate(range(0, size, parts.PART_BYTES))
            return [Lines(reader, index, n, min(parts.PART_BYTES, size - at)) for n, at in starts]
    return []
