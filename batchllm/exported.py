"""The files that `export` and `report` wrote, known by content, so that none becomes an input.

An object behind a URL is known by its version, as its content would take a download.
"""

import hashlib
import os
from functools import cached_property
from pathlib import Path

from batchllm.disk import read_note, signature, write_note
from batchllm.layout import OutputLayout


class Exported:
    def __init__(self, layout: OutputLayout) -> None:
        self._layout = layout
        self._notes = sorted(layout.exports.glob("*.json"))
        # A note's name is enough to know its file again, wherever that has moved.
        self._contents = {tuple(note.stem.split("-")[:2]) for note in self._notes}
        self._sizes = {size for size, _ in self._contents}
        self._signatures = dict(read_note(layout.exports_of_format_1) or {})
        self.is_any = bool(self._notes or self._signatures)
        self._paths: set[str] | None = None

    def is_unchanged(self, real: Path) -> bool:
        size, modified = signature(real)[:2]
        if self._signatures.get(str(real), [])[:2] == [size, modified]:
            return True
        return str(size) in self._sizes and (str(size), _digest(real)) in self._contents

    def was_written_to(self, real: Path) -> bool:
        if self._paths is None:
            self._paths = {note.get("path") for note in map(read_note, self._notes) if note}
        return self._relative(real) in self._paths or str(real) in self._signatures

    def add(self, content: Path, real: Path) -> None:
        """Call it before the file takes its name, lest a kill leave it unknown."""
        place = self._relative(real)
        if not (note := self._note_for(content, place)).exists():
            write_note(note, {"path": place})

    def is_object(self, url: str, version: str) -> bool:
        """Whether this is an export, unchanged since its upload."""
        return bool(version) and version in self._versions.get(_hashed(url), ())

    def was_uploaded_to(self, url: str) -> bool:
        return _hashed(url) in self._versions

    def add_object(self, content: Path, url: str, version: str | None) -> None:
        """Call it before the upload with no version, lest a kill leave it unknown, and after."""
        note = self._note_for(content, url)
        if version or not note.exists():
            write_note(note, {"url": _hashed(url), "version": version})

    @cached_property
    def _versions(self) -> dict[str, set[str | None]]:
        """By the URL's hash, as a URL may hold a secret."""
        versions: dict[str, set[str | None]] = {}
        for note in map(read_note, self._notes):
            if note and "url" in note:
                versions.setdefault(note["url"], set()).add(note["version"])
        return versions

    def _note_for(self, content: Path, place: str) -> Path:
        name = f"{content.stat().st_size}-{_digest(content)}-{_hashed(place)[:8]}.json"
        return self._layout.exports / name

    def migrate(self) -> None:
        for path in map(Path, self._signatures):
            if path.is_file() and self.is_unchanged(path):
                self.add(path, path)
        self._layout.exports_of_format_1.unlink(missing_ok=True)

    def _relative(self, real: Path) -> str:
        return os.path.relpath(real, self._layout.output.resolve())


def _hashed(place: str) -> str:
    return hashlib.sha256(os.fsencode(place)).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
