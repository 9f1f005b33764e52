"""What a folder holds: documents, or the files of one data set."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from batchllm.errors import InputError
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
}
# What Spark and its like leave beside the data, and Office beside each open file.
_MARKER = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|.*\.crc|~\$.*")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|citation|dataset_infos?|state|metadata)(\.\w+)?", re.IGNORECASE
)


def format_of(path: Path) -> str:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSION else path
    return _FORMATS.get(plain.suffix.lower(), "")


def is_a_marker(path: Path) -> bool:
    return bool(_MARKER.fullmatch(path.name)) or "_temporary" in path.parts


def sort_out(folder: Path, paths: list[Path], named_format: str | None) -> tuple[list[Path], bool]:
    """Those of a folder's files that are to be read, and whether they are documents."""
    first_json = next((path for path in paths if format_of(path) == "json"), None)
    json_is_data = bool(first_json and has_json_lines(first_json))

    def holds_rows(path: Path) -> bool:
        """A JSON or text file is more often a document, unless Spark has named it."""
        kind = format_of(path)
        if kind in ("json", "text"):
            return bool(re.match(r"part-\d", path.name)) or (kind == "json" and json_is_data)
        return bool(kind)

    content = [p for p in paths if holds_rows(p) or not _ABOUT_THE_DATA.fullmatch(p.name)]
    data = next(filter(holds_rows, content), None)
    if named_format == "documents" or not (named_format or data):
        return paths, True
    if (folder / "_delta_log").is_dir():
        raise InputError(
            f"{folder} is a Delta table, whose files also hold deleted rows. Save it as Parquet."
        )
    others = (path for path in content if not holds_rows(path))
    if data and not named_format and (other := next(others, None)):
        raise InputError(
            f"{folder} holds both data ({data.name}) and other files ({other.name}). Name the "
            f"data with a glob, such as **/*{data.suffix}, or set `format: documents` to make each "
            "file one row."
        )
    return content, False


def has_json_lines(path: Path) -> bool:
    try:
        with path.open("rb") as file:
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
