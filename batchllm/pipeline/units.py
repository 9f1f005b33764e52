"""A job's inputs as units: stretches of rows that are staged, sharded and counted together.

A unit is a file, a part of a large one, or a few small ones.
"""

import hashlib
import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from batchllm.disk import digest_of
from batchllm.errors import InputChangedError
from batchllm.inputs import parts
from batchllm.inputs.documents.rows import Documents, has_a_stored_text
from batchllm.inputs.files import InputFile, Part
from batchllm.inputs.images import ImageFinder
from batchllm.inputs.reading import BATCH_ROWS, read_batches
from batchllm.job.tasks import Job
from batchllm.layout import OutputLayout
from batchllm.pipeline.cache import Cache
from batchllm.pipeline.snapshot import Snapshot
from batchllm.records import RowBatch

log = logging.getLogger("batchllm")
_GROUP_BYTES, _BYTES_OF_ANY_FILE = 1 << 20, 1 << 10
_BYTES_A_CHARACTER = 32  # of a document's text, roughly
# A new document has its whole group read again, and each group costs every run a little.
_GROUPS_OF_DOCUMENTS, _DOCUMENTS_ON_A_DISK = 1024, 16


class Unit(ABC):
    name: str  # it stays the same while the inputs grow
    size: int  # in bytes
    sources: list[str] | None  # its rows' `source_file`s; None if only reading them tells
    is_a_part = False
    files: Sequence[InputFile] = ()  # those that it reads whole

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

    def __init__(
        self, job: Job, snapshot: Snapshot, scratch: Path, documents: Documents, stores: bool
    ) -> None:
        """With `stores`, its rows are kept."""
        self.job, self.snapshot, self.documents = job, snapshot, documents
        self.images = list({column for step in job.steps for column in step.image_columns})
        lasting = OutputLayout(job.output).kept_images if stores else None
        self._finder = ImageFinder(snapshot.files, self.images, scratch, lasting)
        # Only such a template sees how the columns that the job does not name are spelled.
        self.spellings = job.first_columns if job.reads_whole_rows else []

    def batches(self, files: Sequence[InputFile]) -> Iterator[RowBatch]:
        size = max(1, BATCH_ROWS // max(task.samples for task in self.job.tasks))
        with self.documents.reading_ahead(files):
            for batch in read_batches(
                files,
                self.job.columns,
                log.warning,
                size=size,
                earlier=self.spellings,
                read_document=self.documents.read,
            ):
                yield self.with_images(batch)

    def with_images(self, batch: RowBatch, are_kept: bool = False) -> RowBatch:
        return self._finder.with_images(batch, are_kept) if self.images else batch

    def content(self, files: Sequence[InputFile]) -> Any:
        """Rows of data may name image files, which can change alone. A document is its own."""
        if self.images and any(file.format != "documents" for file in files):
            return None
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
        if self._reader.images:
            return None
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
    files, is_per_file = reader.snapshot.files, reader.job.spec.publish == "per_file"
    # A power of two, so that the groups change only when the corpus has doubled.
    documents_a_group = 1 << (len(files) // _GROUPS_OF_DOCUMENTS).bit_length()
    for file in files:
        size = reader.snapshot.size(file)
        if is_a_document := file.format == "documents" and has_a_stored_text(file):
            # A few remote ones stay apart, so that shards can share them out.
            count = max(documents_a_group, 1 if file.remote else _DOCUMENTS_ON_A_DISK)
            weight = size // _BYTES_A_CHARACTER + _GROUP_BYTES // count
        else:
            weight = size + _BYTES_OF_ANY_FILE
        # A group is read again when one of its files changes, and only texts are stored.
        would_be_fetched = file.remote and (not is_a_document or reader.images)
        is_large = size >= _GROUP_BYTES and not is_a_document
        if is_large or is_per_file or would_be_fetched:
            if group:
                yield Files(reader, group)
            group = []
            yield from _parts_of(file, size, reader, cache) or [Files(reader, [file])]
            continue
        group.append(file)
        # Names decide where a group ends, so that a new file changes no group but its own.
        if zlib.crc32(file.name.encode()) % _GROUP_BYTES < weight:
            yield Files(reader, group)
            group = []
    if group:
        yield Files(reader, group)


def _parts_of(file: InputFile, size: int, reader: FileReader, cache: Cache) -> list[Unit]:
    if size <= parts.PART_BYTES or file.remote:  # each shard would fetch it to find its parts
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
