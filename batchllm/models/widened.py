"""Copies of quantized models in a wider, faster number format, in a cache with a size cap."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchllm.errors import ResourceError
from batchllm.layout import cache_folder
from batchllm.models.cache import made_once
from batchllm.sizing import GIB

DEFAULT_CAP_GIB = 50
_LEFT_FREE = 2 * GIB


def _folder() -> Path:
    return cache_folder() / "widened"


def _cap() -> int:
    text = os.environ.get("BATCHLLM_WIDENED_GIB") or str(DEFAULT_CAP_GIB)
    try:
        return int(float(text) * GIB)
    except ValueError:
        raise ResourceError(f"BATCHLLM_WIDENED_GIB must be a number, not '{text}'.") from None


def _copies() -> list[tuple[float, int, Path]]:
    """Last use, size and path; the least recently used first."""
    copies = []
    for path in _folder().glob("*.gguf"):
        with suppress(FileNotFoundError):
            copies.append((path.stat().st_mtime, path.stat().st_size, path))
    return sorted(copies)


def formats_at_hand(digest: str) -> frozenset[str]:
    return frozenset(path.stem.rpartition("-")[2] for path in _folder().glob(f"{digest}-*.gguf"))


def room() -> int:
    """The size of the largest copy that may be made, if older ones give way."""
    existing = next(folder for folder in (_folder(), *_folder().parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        return 0
    used = sum(size for _, size, _ in _copies())
    return max(0, min(_cap(), shutil.disk_usage(existing).free + used - _LEFT_FREE))


def widened_copy(digest: str, kind: str, size: int, write: Callable[[Path], None]) -> Path:
    def make(target: Path) -> None:
        copies, limit = _copies(), room()
        while copies and size + sum(size for _, size, _ in copies) > limit:
            copies.pop(0)[2].unlink(missing_ok=True)
        write(target)

    path = made_once(_folder() / f"{digest}-{kind}.gguf", make)
    with suppress(OSError):
        path.touch()
    return path
