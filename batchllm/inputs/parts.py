"""Large files in parts that can be read alone: lines of JSON or text, and Parquet's row groups.

A CSV file has no parts, as a line end may be inside a cell.
"""

import codecs
import hashlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.inputs.files import InputFile, Part
from batchllm.inputs.folders import COMPRESSION, has_json_lines

PART_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20


def can_be_cut_at_lines(file: InputFile) -> bool:
    if file.path.suffix.lower() in COMPRESSION or file.options.encoding != "utf-8":
        return False
    if file.format != "text":
        return file.format in ("jsonl", "json") and has_json_lines(file.open)
    with file.path.open("rb") as stream:
        return stream.read(2) not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def line_parts(path: Path, size: int) -> Iterator[tuple[Part, str]]:
    """One for each PART_BYTES of the first `size` bytes, with a hash of its content.

    Appending to the file leaves all but the last as they are. Some may be empty.
    """
    at, line, is_between_lines = 0, 1, True
    with path.open("rb") as stream:
        for before in range(0, size, PART_BYTES):
            start, first_line, digest = at, line, hashlib.sha256()
            while at < size and (at < before + PART_BYTES or not is_between_lines):
                block = stream.read(min(_BLOCK_BYTES, PART_BYTES // 4))
                if not (block := (block + stream.readline(_BLOCK_BYTES))[: size - at]):
                    break  # it has shrunk
                digest.update(block)
                at, is_between_lines = at + len(block), block.endswith(b"\n")
                line += block.count(b"\n")
                if b"\r" in block:
                    line += block.count(b"\r") - block.count(b"\r\n")
            yield Part(start, at, first_line), digest.hexdigest()


def row_group_parts(path: Path) -> list[tuple[Part, int]]:
    """Each with its size in bytes. Empty if the file cannot be read; its reader will say why."""
    try:
        metadata = pq.read_metadata(path)
    except (OSError, pa.ArrowException):
        return []
    parts, start, first_row, rows, size = [], 0, 1, 0, 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        rows += group.num_rows
        size += sum(group.column(n).total_compressed_size for n in range(group.num_columns))
        if size >= PART_BYTES or number == metadata.num_row_groups - 1:
            parts.append((Part(start, number + 1, first_row), size))
            start, first_row, size = number + 1, rows + 1, 0
    return parts
