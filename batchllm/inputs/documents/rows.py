"""A row for each document. Its text is extracted once, on all cores, ahead of its turn."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from batchllm.inputs.documents.formats import SUFFIXES
from batchllm.inputs.documents.limits import Limits
from batchllm.inputs.documents.pool import Pool
from batchllm.inputs.documents.secrets import content_hasher, version_secret
from batchllm.inputs.documents.texts import Texts
from batchllm.inputs.files import InputFile
from batchllm.inputs.folders import COMPRESSION, suffix_of
from batchllm.inputs.text import Malformed, Record, read_whole
from batchllm.records import Row
from batchllm.texts import path_as_text

Entry = dict[str, Any]  # `text` and `pages`, or a `problem`
LIMITS = Limits()
_NOT_READ = {".doc", ".odt", ".rtf", ".ppt", ".odp", ".epub", ".pages", ".key", ".xlsx"}
_NOT_READ |= {".msg", ".mbox", ".mht", ".mhtml"}
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".tif", ".tiff", ".bmp")
_SCANNED = "scanned PDF", "the PDF has no text. `images: pages` shows a scan to a vision model"
_EMPTY = "empty document", "the file is empty, or has no text"


def _columns(file: InputFile) -> list[str]:
    return ["path", "text", *["pages"] * (suffix_of(file.path) == ".pdf")]


def read_columns(file: InputFile, wanted: list[str]) -> Iterator[Record]:
    """For those who ask only which columns there are. It does not open the file."""
    yield 1, dict.fromkeys(_columns(file), ""), 0


class Needs(NamedTuple):
    """What a job asks of its documents."""

    text: bool  # a folder of images has none, and needs none
    images_of_pages: bool
    another_try: bool  # for those whose failure is stored


class Documents:
    def __init__(self, texts: Texts, scratch: Path, cores: int, needs: Needs) -> None:
        self._texts, self._scratch, self._cores, self._needs = texts, scratch, cores, needs
        self._started: dict[int, Future[str | Entry]] = {}  # by the file's id
        self._running: tuple[ThreadPoolExecutor, Pool] | None = None

    @contextmanager
    def reading_ahead(self, files: Iterable[InputFile]) -> Iterator[None]:
        """No process outlasts the block, so the model gets their memory."""
        if is_outermost := not self._running:
            self._running = ThreadPoolExecutor(self._cores), Pool(LIMITS)
        (threads, pool), started = self._running, self._started
        try:
            for file in files:
                if (
                    file.format == "documents"
                    and has_a_stored_text(file)
                    and id(file) not in started
                ):
                    started[id(file)] = threads.submit(self._stored, file, pool)
            yield
        finally:
            if is_outermost:
                threads.shutdown(wait=False, cancel_futures=True)
                pool.close()
                threads.shutdown()
                self._running, self._started = None, {}

    def read(self, file: InputFile, wanted: list[str]) -> Iterator[Record]:
        entry = self._entry(file) if has_a_stored_text(file) else _plain(file)
        row: Row = {"path": path_as_text(os.path.relpath(file.path, file.folder))}
        row |= {name: entry.get(name) for name in _columns(file)[1:]}
        cause, problem = "unreadable document", entry.get("problem")
        is_shown = row.get("pages") and self._needs.images_of_pages
        if not problem and not row["text"].strip() and not is_shown:
            cause, problem = _SCANNED if row.get("pages") else _EMPTY
        if problem and self._needs.text:
            yield 1, Malformed(problem, row, cause=cause), 0
        else:
            yield 1, row, len(row["text"] or "") * (len(row) - 1)

    def _entry(self, file: InputFile) -> Entry:
        with self.reading_ahead([file]):
            found = self._started.pop(id(file)).result()
        if isinstance(found, str):
            return self._texts.get(found) or self._entry(file)  # it was deleted just now
        return found

    def _stored(self, file: InputFile, pool: Pool) -> str | Entry:
        """The secret of its stored entry, as all the texts would not fit in memory."""
        size = file.remote.size if file.remote else file.path.stat().st_size
        if size and size > LIMITS.file_bytes:
            return {"problem": LIMITS.too_large}
        if not (found := file.remote):
            return self._extracted(file, file.path, pool)
        secret = version_secret(
            found.url, found.version or str(found.changed_at), file.options.encoding
        )
        if self._has(secret):
            return secret
        if suffix_of(file.path) in SUFFIXES:
            with tempfile.NamedTemporaryFile(dir=self._scratch) as copy, file.open() as stream:
                shutil.copyfileobj(stream, copy)
                copy.flush()
                entry = self._texts.get(self._extracted(file, Path(copy.name), pool))
        else:
            entry = _plain(file)
        if entry and found.version:
            self._texts.put(secret, entry)
            return secret
        return entry or self._stored(file, pool)

    def _extracted(self, file: InputFile, path: Path, pool: Pool) -> str:
        suffix, encoding = suffix_of(file.path), file.options.encoding
        with path.open("rb") as stream:
            hasher = hashlib.file_digest(stream, lambda: content_hasher(suffix, encoding))
        secret: str = hasher.hexdigest()
        if self._has(secret):
            return secret
        compression = COMPRESSION.get(file.path.suffix.lower())
        entry = pool.extract(
            path=str(path), suffix=suffix, encoding=encoding, compression=compression
        )
        if "errno" in entry:
            raise OSError(entry["errno"], os.strerror(entry["errno"]))
        secret = str(entry.pop("secret", secret))
        self._texts.put(secret, entry)
        return secret

    def _has(self, secret: str) -> bool:
        entry = self._texts.get(secret)
        return entry is not None and not (self._needs.another_try and "problem" in entry)


def has_a_stored_text(file: InputFile) -> bool:
    """Plain text on a disk is read faster than its entry would be."""
    suffix = suffix_of(file.path)
    return suffix in SUFFIXES or (bool(file.remote) and suffix not in (*_NOT_READ, *_PICTURES))


def _plain(file: InputFile) -> Entry:
    suffix = suffix_of(file.path)
    if suffix in _PICTURES:
        return {"problem": "a picture has no text. `images: path` shows it to a vision model"}
    if suffix in _NOT_READ:
        return {"problem": f"{suffix} files are not read as documents. Save it as PDF, DOCX or EML"}
    try:
        return {"text": read_whole(file)}
    except ValueError as error:
        return {"problem": str(error)}
