"""Writing and locking that hold up under kills, suspensions and on shared file systems."""

import glob
import hashlib
import json
import logging
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import SoftFileLease

from batchllm.errors import BusyError

log = logging.getLogger("batchllm")
LEASE_SECONDS = 30
_UNFINISHED = ".batchllm-tmp"


@contextmanager
def replacing(path: Path, scratch: Path | None = None, like: Path | None = None) -> Iterator[Path]:
    """Yield a path to write. It takes the final name, fsynced, only if the block succeeds.

    From the start, it has the permissions of the file that it replaces, or those of `like`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (scratch or path.parent) / f".{path.name}.{secrets.token_hex(4)}{_UNFINISHED}"
    try:
        create_like(temporary, like or path)
        yield temporary
        move_into_place(temporary, path, like)
    finally:
        temporary.unlink(missing_ok=True)


def create_like(path: Path, other: Path) -> None:
    """An empty file that nobody can read who cannot read the other, if that exists."""
    if other.exists():
        path.touch(0o600)


def move_into_place(finished: Path, path: Path, like: Path | None = None) -> None:
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    _copy_permissions(like or path, finished)
    finished.replace(path)
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _copy_permissions(source: Path, target: Path) -> None:
    """The mode, the group and access lists, as far as the file system has them."""
    with suppress(OSError, AttributeError):
        os.chown(target, -1, source.stat().st_gid)
    with suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target)


def remove_unfinished(path: Path) -> None:
    """Delete what killed writers of `path` left behind. Call it holding that path's lock."""
    for leftover in path.parent.glob(f".{path.name}.*{_UNFINISHED}"):
        leftover.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            value = zlib.crc32(data, value)
    return f"{value:08x}"


def digest_of(*values: Any) -> str:
    """Of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def sealed(value: dict[str, Any]) -> dict[str, Any]:
    """With a checksum, as a flipped bit often leaves JSON valid."""
    return {**value, "checksum": f"{zlib.crc32(json.dumps(value).encode()):08x}"}


def unsealed(text: bytes) -> Any:
    """Raises ValueError if the JSON is damaged. Format 1 wrote no checksums."""
    value = json.loads(text)
    stored = value.pop("checksum", None) if isinstance(value, dict) else None
    if stored is not None and stored != sealed(value)["checksum"]:
        raise ValueError("its checksum is wrong")
    return value


def write_json(
    path: Path, value: Any, scratch: Path | None = None, like: Path | None = None
) -> None:
    with replacing(path, scratch, like) as temporary:
        temporary.write_text(json.dumps(value, indent=1), encoding="utf-8")


def write_note(
    path: Path, value: dict[str, Any], scratch: Path | None = None, like: Path | None = None
) -> None:
    write_json(path, sealed(value), scratch, like)


def read_note(path: Path, kind: type = dict) -> Any:
    """Read a JSON file that only saves time or informs, so that a missing one is no error."""
    try:
        with suppress(ValueError):
            if isinstance(note := unsealed(path.read_bytes()), kind):
                return note
    except OSError:
        return None
    log.info(f"{path} is damaged, and is ignored.")
    return None


def signature(path: Path) -> list[int]:
    """Differs whenever the file was written, also if its date was set back afterwards."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def lease(path: Path) -> SoftFileLease:
    """A lock that needs no flock, which Lustre and NFS may lack or apply to one node only."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 6)


@contextmanager
def fenced(lock: Path) -> Iterator[Path]:
    """Hold a lease, and yield a folder through which to write what it guards.

    A holder that is suspended for too long cannot know that it has lost its lease. So each holder
    takes the others' folders away before it reads anything, and their renames then fail.
    """
    with lease(lock):
        folder = lock.with_suffix(f".{secrets.token_hex(4)}.writing")
        folder.mkdir()
        try:
            for other in lock.parent.glob(f"{glob.escape(lock.stem)}.*.writing"):
                if other != folder:
                    take_away(other)
            with giving_way(folder):
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def take_away(folder: Path) -> None:
    """In one step, so that its owner cannot slip another file through."""
    with suppress(FileNotFoundError):
        gone = folder.rename(folder.with_stem(f"{folder.stem}-{secrets.token_hex(2)}"))
        shutil.rmtree(gone, ignore_errors=True)


@contextmanager
def giving_way(folder: Path) -> Iterator[None]:
    """Whatever fails after another run has taken this folder away, that is the cause."""
    try:
        yield
    except Exception as error:
        if folder.exists():
            raise
        raise BusyError(
            f"This run was suspended for over {LEASE_SECONDS} seconds, and another has taken over. "
            "Nothing is lost; run it again to go on."
        ) from error
