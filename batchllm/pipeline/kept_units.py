"""The units of a job with `accumulate`: each file of kept rows, and then what is not kept."""

import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from batchllm.disk import fenced
from batchllm.inputs.headers import Spellings
from batchllm.layout import OutputLayout
from batchllm.pipeline.cache import Cache
from batchllm.pipeline.inbox_files import InboxFiles
from batchllm.pipeline.staging import Staging
from batchllm.pipeline.units import FileReader, Unit
from batchllm.records import Row, RowBatch
from batchllm.store.kept_files import kept_files
from batchllm.store.kept_rows import KeptFile, KeptRows, Rereading
from batchllm.store.manifest import FORMAT, Manifest


class Kept(Unit):
    def __init__(self, reader: FileReader, kept: KeptRows, file: KeptFile) -> None:
        self._reader, self._kept, self._file = reader, kept, file
        self.name = "-".join(file.path.name.partition(".")[0].split("-")[:2])  # without a version
        self.size, self.sources = file.size, file.sources

    def content(self) -> Any:
        if self._reader.images:
            return None
        return [self._file.path.name, self._file.rows, self._file.replaced]

    def batches(self) -> Iterator[RowBatch]:
        spellings = Spellings(self._reader.job.columns, self._reader.spellings)
        if (batch := self._kept.read(self._file)).rows:
            yield self._reader.with_images(spellings.apply(batch), are_kept=True)


class Inbox(Unit):
    """The rows of the inputs that are not kept. After a run, those are the malformed ones."""

    name, size, sources = "inbox", 0, None

    def __init__(
        self, reader: FileReader, kept: KeptRows, files: InboxFiles, spilled: list[Path] | None
    ) -> None:
        self._reader, self._kept, self._files, self._spilled = reader, kept, files, spilled

    def content(self) -> Any:
        files = self._reader.content(self._reader.snapshot.files)
        return files and [files, [file.path.name for file in self._kept.stored]]

    def batches(self) -> Iterator[RowBatch]:
        if self._spilled is not None:
            return (pickle.loads(path.read_bytes()) for path in self._spilled)
        return self._files.not_stored(self._kept)

    def has_changed(self) -> bool:
        snapshot = self._reader.snapshot
        return self._spilled is None and any(map(snapshot.has_changed, snapshot.files))


def kept_units(
    reader: FileReader,
    staging: Staging,
    cache: Cache,
    manifest: Manifest,
    stores: bool,
    retry_failed: bool,
) -> tuple[list[Unit], list[Path]]:
    """With the files that hold the kept rows. With `stores`, new rows are kept first."""
    layout = OutputLayout(reader.job.output)
    rereading = _rereading(reader, layout) if manifest.format < FORMAT else None
    open_kept = partial(KeptRows, layout, has_images=bool(reader.images))
    kept, files = open_kept(None, rereading), InboxFiles(reader, staging, cache)
    inbox = Inbox(reader, kept, files, None)
    if retry_failed:
        staging.forget(inbox)
    # Only a run adds an inbox to the cache, so one that is there has been stored.
    if stores and not staging.is_cached(inbox):
        spilled = []
        with fenced(layout.lock("rows")) as fence:
            for batch in files.not_stored(open_kept(fence, rereading)):
                spilled.append(staging.new_path())
                spilled[-1].write_bytes(pickle.dumps(batch))
            kept = open_kept(None, None)
        files.remember()
        inbox = Inbox(reader, kept, files, spilled)
        staging.facts(inbox)
    return [*(Kept(reader, kept, file) for file in kept.stored), inbox], kept.files.paths


def _rereading(reader: FileReader, layout: OutputLayout) -> Rereading | None:
    if not (stored := kept_files(layout)):
        return None
    files, stored_at = {f.name: f for f in reader.snapshot.files}, stored[-1].stat().st_mtime

    def rereading(name: str) -> tuple[bool, Row]:
        file = files[name]
        reads_otherwise = bool(file.new_readings) and file.changed_at() <= stored_at
        return reads_otherwise, file.partition

    return rereading
