"""What staging made of each unit, kept between runs in `_batchllm/staged/`.

It only saves time. A process works on copies of its own, so any file here may go at any moment.
"""

import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchllm.disk import read_note, replacing, write_note
from batchllm.layout import OutputLayout


class Cache:
    """An entry is a folder in a zip file, which has checksums. Its name is WHOSE.VERSION.WHAT."""

    def __init__(self, layout: OutputLayout, scratch: Path, may_write: bool) -> None:
        self._layout, self._may_write = layout, may_write
        # A run writes through its scratch folder, which is taken away if it loses its claim.
        self._scratch = scratch if scratch.is_relative_to(layout.state) else None
        self._used: set[str] = set()

    def _path(self, key: str, name: str) -> Path:
        self._used.add(key)
        return self._layout.staged / key / name

    def hold(self, key: str) -> None:
        """It is of use, even if this process does not read it."""
        self._used.add(key)

    def fetch(self, key: str, name: str, folder: Path) -> bool:
        # A damaged zip file raises errors of many kinds.
        with suppress(Exception), zipfile.ZipFile(self._path(key, f"{name}.zip")) as archive:
            # Not `extractall`, which would make a scratch folder again that was taken away.
            folder.mkdir()
            for member in archive.namelist():
                with (
                    archive.open(member) as source,
                    (folder / Path(member).name).open("wb") as copy,
                ):
                    shutil.copyfileobj(source, copy)
            if archive.comment == _listing(archive):
                return True
        shutil.rmtree(folder, ignore_errors=True)
        return False

    def put(self, key: str, name: str, folder: Path) -> None:
        """It replaces the entry's other versions."""
        if not self._may_write:
            return
        whose, _, what = name.split(".")
        self.drop(key, f"{whose}.*.{what}")
        path = self._path(key, f"{name}.zip")
        with (
            suppress(OSError),
            replacing(path, self._scratch, like=self._layout.results) as temporary,
            zipfile.ZipFile(temporary, "w") as archive,
        ):
            for file in sorted(folder.iterdir()):
                archive.write(file, file.name)
            archive.comment = _listing(archive)

    def drop(self, key: str, pattern: str) -> None:
        for path in (self._layout.staged / key).glob(f"{pattern}.zip") if self._may_write else ():
            with suppress(OSError):
                path.unlink()

    def read_note(self, key: str, name: str) -> Any:
        return read_note(self._path(key, f"{name}.json"))

    def write_note(self, key: str, name: str, note: dict[str, Any]) -> None:
        if self._may_write:
            with suppress(OSError):
                write_note(
                    self._path(key, f"{name}.json"), note, self._scratch, self._layout.results
                )

    def drop_unused(self) -> None:
        """Call it once the notes of all the job's units have been read."""
        for folder in self._layout.staged.glob("*"):
            if folder.name not in self._used:
                shutil.rmtree(folder, ignore_errors=True)


def _listing(archive: zipfile.ZipFile) -> bytes:
    """A checksum of the names, as zip has none for its directory."""
    return f"{zlib.crc32(' '.join(archive.namelist()).encode()):08x}".encode()
