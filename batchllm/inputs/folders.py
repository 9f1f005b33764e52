"""What a folder holds: documents, or the files of one data set."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote

from batchllm.errors import InputError
from batchllm.inputs.documents.formats import SUFFIXES
from batchllm.inputs.files import InputOptions
from batchllm.records import Row

COMPRESSION = {".gz": "gzip", ".zst": "zstd"}
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx"),
    ".json": "json",
    ".csv": "csv",
    ".txt": "text",
    **dict.fromkeys((*SUFFIXES, ".md", ".markdown"), "documents"),
}
# What Spark and its like leave beside the data, and Windows and Office beside documents.
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|.*\.crc|.*_\$folder\$|~\$.*"
    r"|Thumbs\.db|desktop\.ini"
)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|citation|dataset_infos?|state|metadata)(\.\w+)?", re.IGNORECASE
)


class Found(NamedTuple):
    """What an entry of `inputs` matches."""

    name: str
    paths: list[Path]
    is_a_folder: bool
    is_a_delta_table: bool


def suffix_of(path: Path) -> str:
    """That of the content, if the file is compressed."""
    stem, suffix = os.path.splitext(path.name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSION else suffix


def format_of(path: Path) -> str:
    return _FORMATS.get(suffix_of(path), "")


def is_a_marker(path: Path) -> bool:
    return (
        bool(_MARKER.fullmatch(path.name))
        or "/_temporary/" in str(path)
        or "/__MACOSX/" in str(path)
    )


def sort_out(
    found: Found, entry: InputOptions, is_json_lines: Callable[[Path], bool]
) -> dict[Path, str]:
    """The files that are to be read, with their formats. An unknown one is empty."""
    formats = {path: format_of(path) for path in found.paths}
    if entry.wants_text:
        formats = {path: "documents" if f == "text" else f for path, f in formats.items()}
    if not found.is_a_folder and (entry.format or "documents" not in formats.values()):
        return {path: entry.format or kind for path, kind in formats.items()}
    first_json = next((path for path, kind in formats.items() if kind == "json"), None)
    json_is_data = bool(first_json and is_json_lines(first_json))

    def holds_rows(path: Path) -> bool:
        """A JSON or text file is more often a document, unless Spark has named it."""
        kind = formats[path]
        if kind in ("json", "text"):
            return bool(re.match(r"part-\d", path.name)) or (kind == "json" and json_is_data)
        return kind not in ("", "documents")

    data = next(filter(holds_rows, formats), None)
    if entry.format == "documents" or not (entry.format or data):
        return dict.fromkeys(formats, "documents")
    if found.is_a_delta_table:
        raise InputError(
            f"{found.name} is a Delta table, whose files also hold deleted rows. "
            "Save it as Parquet."
        )
    content = [p for p in formats if holds_rows(p) or not _ABOUT_THE_DATA.fullmatch(p.name)]
    others = (path for path in content if not holds_rows(path))
    if data and not entry.format and (other := next(others, None)):
        raise InputError(
            f"{found.name} holds both data ({data.name}) and other files ({other.name}). Name the "
            f"data with a glob, such as **/*{data.suffix}, or set `format: documents` to make each "
            "file one row."
        )
    return {path: entry.format or formats[path] for path in content}


def has_json_lines(open_file: Callable[[], IO[bytes]]) -> bool:
    try:
        with open_file() as file:
            return bool(re.match(rb"(\xef\xbb\xbf)?\{.*\}\r?\n\{", file.read(1 << 20)))
    except OSError:  # its reader will say why
        return False


def partition_columns(path: Path, start: Path) -> Row:
    """Folders such as `lang=de` between where the job is and the file."""
    below = path.parent.relative_to(os.path.commonpath([start, path.parent]))
    pairs = (part.partition("=") for part in below.parts)
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        # A link may lead in a circle, or to a folder that holds this one.
        if real in seen or real in folder.resolve().parents:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if not n.startswith("."))
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if not is_a_marker(path))
