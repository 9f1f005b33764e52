"""A file's bytes as text, and the formats that are no more than that."""

import codecs
import io
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import webencodings

from batchllm.errors import InputError
from batchllm.inputs.files import InputFile
from batchllm.inputs.folders import COMPRESSION
from batchllm.inputs.remote import shown
from batchllm.records import Row

MAX_ROW_CHARACTERS = 16 << 20
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS >> 20} Mi characters"
_CHUNK = 1 << 18


class Malformed(NamedTuple):
    problem: str
    readable: Row = {}  # noqa: RUF012
    excerpt: str = ""  # of the line, which may hold columns that the job is not to keep
    cause: str = "malformed line"


class Unterminated(dict[str, Any]):
    """A row from a last line with no line end. It may be whole, or still being written."""


def row_of(values: Any, line: str) -> Row:
    return dict(values) if line.endswith("\n") else Unterminated(values)


# A row or what is wrong with it, after its line number and before its size in characters.
Record = tuple[int, Row | Malformed, int]


class EncodingError(InputError):
    """The bytes are not text in the encoding that the job names."""


class UnfinishedError(Exception):
    """The file ends inside a row, so it is probably still being written."""

    def __init__(self, line: int) -> None:
        self.line = line


def open_bytes(file: InputFile) -> Any:
    compression = COMPRESSION.get(file.path.suffix.lower())
    stream = file.open()
    return pa.CompressedInputStream(stream, compression) if compression else stream


def read_chunks(file: InputFile) -> Iterator[str]:
    """Decode by the byte order mark, else as `encoding`. Line ends all become \\n."""
    name = file.options.encoding
    decoder = webencodings.IncrementalDecoder(
        webencodings.Encoding(name, codecs.lookup(name)), errors="strict"
    )
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, left = file.first_line, sys.maxsize
    with open_bytes(file) as stream:
        if file.part:
            left = file.part.end - stream.seek(file.part.start)
        while True:
            data = stream.read(min(_CHUNK, left))
            left -= len(data)
            try:
                text = newlines.decode(decoder.decode(data, final=not data), final=not data)
            except UnicodeError as error:
                if not data:
                    raise UnfinishedError(line) from error
                line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
                raise _not_text(file, line, decoder.encoding.name) from error
            if text.count("\0", 0, 200) > len(text[:200]) // 4 and line == 1:
                raise _not_text(file, line, name)
            line += text.count("\n")
            yield text
            if not data:
                return


def _not_text(file: InputFile, line: int, encoding: str) -> EncodingError:
    return EncodingError(
        f"{file.name}:{line}: this is not {encoding.upper()} text. Save it as UTF-8, or name its "
        f"encoding, as in `inputs: {{path: '{shown(file.options.path)}', encoding: cp1252}}` "
        "(for Excel on Windows; utf-16-le is another common one)."
    )


def read_lines(file: InputFile) -> Iterator[str]:
    """Lines with their ends. Of one that is over the limit, only enough is kept to tell."""
    start = ""
    for chunk in read_chunks(file):
        lines = io.StringIO(chunk, newline="\n").readlines()
        unfinished = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        if lines:
            lines[0], start = start + lines[0], ""
            yield from lines
        if len(start) <= MAX_ROW_CHARACTERS:
            start += unfinished
    if start:
        yield start


def read_prompts(file: InputFile, wanted: list[str]) -> Iterator[Record]:
    for number, line in enumerate(read_lines(file), file.first_line):
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, Malformed(TOO_LARGE), 0
        elif not line.isspace():
            yield number, row_of({"prompt": line.removesuffix("\n")}, line), len(line)


def read_whole(file: InputFile) -> str:
    """Raises ValueError, with what is wrong with it."""
    text = ""
    try:
        for chunk in read_chunks(file):
            text += chunk
            if len(text) > MAX_ROW_CHARACTERS:
                raise ValueError(TOO_LARGE)
    except (EncodingError, UnfinishedError) as error:
        cause = error if isinstance(error, InputError) else _not_text(file, error.line, "UTF-8")
        raise ValueError(str(cause).removeprefix(file.name).partition(": ")[2]) from error
    return text
