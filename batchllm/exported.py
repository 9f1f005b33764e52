"""The files that `export` and `report` wrote, known by content, so that none becomes an input."""

import hashlib
import os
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
        name = f"{content.stat().st_size}-{_digest(content)}"
        note = (
            self._layout.exports
            / f"{name}-{hashlib.sha256(os.fsencode(place)).hexdigest()[:8]}.json"
        )
        if not note.exists():
            write_note(note, {"path": place})

    def migrate(self) -> None:
        for path in map(Path, self._signatures):
            if path.is_file() and self.is_unchanged(path):
                self.add(path, path)
        self._layout.exports_of_format_1.unlink(missing_ok=True)

    def _relative(self, real: Path) -> str:
        return os.path.relpath(real, self._layout.output.resolve())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
