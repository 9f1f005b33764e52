"""An object behind a URL as a seekable stream, fetched in blocks as it is read."""

import io
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import unquote

from batchllm.disk import digest_of, read_note, write_note
from batchllm.errors import InputChangedError, InputError
from batchllm.inputs import remote
from batchllm.layout import cache_folder

BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class RemoteObject:
    url: str = field(repr=False)  # it may hold credentials
    size: int | None
    version: str  # empty if its server does not tell
    changed_at: int  # in nanoseconds. With no version, when it was listed
    media_type: str = ""  # as a web server gives it

    @classmethod
    def described(cls, url: str, details: dict[str, Any]) -> Self:
        version, changed = remote.version_in(details), details.get("LastModified")
        with suppress(KeyError, ValueError):
            changed = details.get("mtime") or parsedate_to_datetime(details["Last-Modified"])
        seconds = changed.timestamp() if isinstance(changed, datetime) else 0
        changed_at = int(seconds * 1e9) if version else time.time_ns()
        return cls(url, details["size"], version, changed_at, details.get("mimetype", ""))

    @classmethod
    def at(cls, url: str) -> Self:
        return cls.described(url, remote.details_of(url))

    @property
    def name(self) -> str:
        """For `source_file` and messages."""
        shown = remote.shown(self.url)
        return unquote(shown) if remote.is_http(shown) else shown

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Stream(self))

    def remembered(self, question: object, answer: Callable[[], Any]) -> Any:
        """A small fact about its content, so that a later run need not fetch it for that."""
        path = cache_folder() / "remote" / f"{digest_of(self.url, self.version, question)}.json"
        if not (self.version and (note := read_note(path))):
            note = {"answer": answer()}
            with suppress(OSError):  # a read-only cache only costs time
                if self.version:
                    write_note(path, note)
        return note["answer"]


class _Stream(io.RawIOBase):
    def __init__(self, source: RemoteObject) -> None:
        self._source, self._at = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = self._size() if whence == io.SEEK_END else self._at if whence else 0
        self._at = max(0, start + offset)
        return self._at

    def _size(self) -> int:
        size = self._source.size
        return _whole(self._source).seek(0, io.SEEK_END) if size is None else size

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size():
            return 0
        number, start = divmod(self._at, BLOCK_BYTES)
        data = memoryview(_block(self._source, number))[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


# Readers look at a file's start before they read it, and Parquet's columns are read side by side.
@lru_cache(maxsize=8)
def _block(source: RemoteObject, number: int) -> bytes:
    start = number * BLOCK_BYTES
    if source.size is None:
        return _from_the_whole(source, start)
    end = min(start + BLOCK_BYTES, source.size)
    try:
        data = _range(source.url, start, end) or _from_the_whole(source, start)
    except InputError:
        _refuse_if_changed(source)  # which is then the cause
        raise
    _refuse_if_changed(source)
    if len(data) != end - start:
        raise InputError(f"{source.name}: its server sent only a part. Try again later.")
    return data


def _refuse_if_changed(source: RemoteObject) -> None:
    with suppress(remote.NotThereError):
        now = RemoteObject.at(source.url)
        if (now.size, now.version) == (source.size, source.version):
            return
    raise InputChangedError(f"{source.name} was changed or removed meanwhile. Try again.")


def _from_the_whole(source: RemoteObject, start: int) -> bytes:
    (whole := _whole(source)).seek(start)
    return whole.read(BLOCK_BYTES)


def _range(url: str, start: int, end: int) -> bytes | None:
    """None if the server sends only whole files."""

    def fetch(store: Any) -> bytes | None:
        if not remote.is_http(url):
            return bytes(store.cat_file(url, start=start, end=end))
        with store.open(url, size=end, cache_type="none") as file, suppress(ValueError):
            file.seek(start)
            return bytes(file.read(end - start))
        return None

    return remote.call(url, "read", fetch)


@lru_cache(maxsize=2)
def _whole(source: RemoteObject) -> IO[bytes]:
    with tempfile.TemporaryDirectory(prefix="batchllm-") as folder:
        path = Path(folder, "object")
        # A server may call a .gz file's packing its own, and its reader unpacks it anyway.
        options = {"auto_decompress": not source.name.lower().endswith(".gz")}
        remote.call(source.url, "read", lambda store: store.get_file(source.url, path, **options))
        return path.open("rb")  # it outlasts its name
