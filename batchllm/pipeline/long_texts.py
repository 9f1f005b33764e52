"""Long prompts and their images wait in a file, as DuckDB holds thousands of rows at a time."""

import shutil
import zlib
from pathlib import Path

MAX_INLINE_CHARACTERS = 8192


def sort_key(text: str) -> str:
    """The start of a text, then checksums of its later stretches: what starts alike sorts close."""
    key, start = [text[:MAX_INLINE_CHARACTERS]], MAX_INLINE_CHARACTERS
    while start < len(text):
        end = start + max(256, start // 64)
        key.append(f"{zlib.crc32(text[start:end].encode()) & 0xFFFF:04x}")
        start = end
    return "".join(key)


class LongTexts:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, text: str) -> tuple[int, int]:
        """Returns the offset and size to read it back with."""
        return self.add_bytes(text.encode())

    def add_bytes(self, data: bytes) -> tuple[int, int]:
        with self.path.open("ab") as file:
            return file.tell(), file.write(data)

    def copy_from(self, other: "LongTexts") -> None:
        if other.path.exists():
            shutil.copyfile(other.path, self.path)

    def read(self, offset: int, size: int) -> str:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size).decode()
