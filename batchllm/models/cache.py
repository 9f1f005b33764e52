"""The folder for converted models, and the content hashes that identify every model."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchllm.disk import lease, read_note, remove_unfinished, replacing, signature, write_note
from batchllm.errors import ModelError
from batchllm.layout import cache_folder

Note = Callable[[str], None]
_SLOW_TO_HASH = 2 << 30


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def content_digest(path: Path, note: Note) -> str:
    """A file's SHA-256. It is read only the first time, and after it was written to."""
    real = path.resolve()
    # The hub's cache and Ollama's store both name a file by this hash.
    named = re.fullmatch(r"(?:sha256-)?([0-9a-f]{64})", real.name)
    if named and real.parent.name == "blobs":
        return named[1]
    record, current = cache_folder() / "digests" / f"{short_hash(str(real))}.json", signature(real)
    if (known := read_note(record)) and known["signature"] == current:
        return str(known["digest"])
    if current[0] > _SLOW_TO_HASH:
        note(f"Reading {path.name} once to identify it.")
    with real.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # a read-only cache only costs time
        write_note(record, {"signature": current, "digest": digest})
    return digest


def made_once(path: Path, make: Callable[[Path], None]) -> Path:
    """However many processes ask at once, one makes the file and the others wait for it."""

    def write() -> None:
        remove_unfinished(path)
        with replacing(path) as temporary:
            make(temporary)

    return _once(path, path.with_suffix(".lock"), write)


def folder_made_once(path: Path, make: Callable[[Path], Path]) -> Path:
    """The same for a folder. `make` gets a scratch folder, and returns the finished one in it."""

    def write() -> None:
        with scratch_folder(Path(f"{path}.work")) as scratch:
            make(scratch).rename(path)

    return _once(path, Path(f"{path}.lock"), write)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Call it holding a lock for `parent`: it deletes what killed processes left there."""
    shutil.rmtree(parent, ignore_errors=True)
    parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch).absolute()
    finally:
        with suppress(OSError):
            parent.rmdir()


def _once(path: Path, lock: Path, write: Callable[[], None]) -> Path:
    try:
        if not path.exists():
            with lease(lock):
                if not path.exists():
                    write()
    except OSError as error:
        raise ModelError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Point BATCHLLM_CACHE to a writable folder with room."
        ) from error
    return path
