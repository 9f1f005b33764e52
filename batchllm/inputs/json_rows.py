"""JSON Lines, and JSON arrays of objects, both streamed."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from batchllm.errors import InputError
from batchllm.inputs.files import InputFile
from batchllm.inputs.text import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Malformed,
    Record,
    UnfinishedError,
    read_chunks,
    read_lines,
)
from batchllm.records import Row

MAX_NESTING = 30
_TOO_DEEP = Malformed(f"the row is nested more than {MAX_NESTING} levels deep")
# Not orjson, which turns long integers into floats and refuses the NaN that pandas writes.
_parse = json.JSONDecoder(strict=False).raw_decode
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json(file: InputFile, wanted: list[str]) -> Iterator[Record]:
    """Go by the content: people save each of the two formats under the other's extension."""
    if file.part:  # only files of lines have parts
        return _lines(file)
    with closing(read_chunks(file)) as chunks:  # type: ignore[type-var]
        start = next((chunk.lstrip() for chunk in chunks if chunk.strip()), "")
    several_arrays = re.match(r"\[.*\]\s*\n\s*[\[{]", start)
    spans_lines = re.match(r"\{\s*\n", start) or (start.startswith("[") and not several_arrays)
    spans_lines = spans_lines or (file.format == "json" and not start.startswith(("{", "[")))
    return _values(file) if spans_lines else _lines(file)


def _lines(file: InputFile) -> Iterator[Record]:
    for number, line in enumerate(read_lines(file), file.first_line):
        # Files joined with cat have their byte order marks in the middle.
        text = line.strip().lstrip("\ufeff")
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, Malformed(TOO_LARGE), 0
        elif text:
            try:
                value, end = _parse(text)
                if end < len(text) and text[end:].strip() != ",":
                    raise json.JSONDecodeError("Extra data", text, end)
                yield number, _row(value, text), end
            except RecursionError:
                yield number, _TOO_DEEP, 0
            except ValueError as error:
                if not line.endswith("\n"):
                    raise UnfinishedError(number) from error
                reason = str(error).replace("line 1 ", "").partition(" (char")[0]
                yield number, Malformed(f"not valid JSON ({reason})", excerpt=text[:120]), 0


def _values(file: InputFile) -> Iterator[Record]:
    chunks = read_chunks(file)
    text, at, line = "", 0, 1
    in_array = False

    def read_on() -> bool:
        """Doubles what is at hand, so that a long value is parsed only a few times."""
        nonlocal text, at
        text, at = text[at:], 0
        before = len(text)
        for chunk in chunks:
            text += chunk
            if len(text) > 2 * before:
                break
        return len(text) > before

    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(text):
            if not read_on():
                if in_array:
                    raise _cut_short(file, line)
                return
        elif text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
        else:
            try:
                value, end = _parse(text, at)
            except RecursionError:
                raise InputError(f"{file.name}:{line}: {_TOO_DEEP.problem}.") from None
            except ValueError as error:
                position = getattr(error, "pos", at)
                at_the_end = "Unterminated" in str(error) or len(text) - position < 10
                if not at_the_end or len(text) - at > MAX_ROW_CHARACTERS:
                    line += text.count("\n", at, position)
                    cause = TOO_LARGE if at_the_end else getattr(error, "msg", error)
                    raise InputError(f"{file.name}:{line}: not valid JSON: {cause}.") from error
                if not read_on():
                    raise _cut_short(file, line) if in_array else UnfinishedError(line) from error
            else:
                yield line, _row(value, text[at:end]), end - at
                line, at = line + text.count("\n", at, end), end


def _cut_short(file: InputFile, line: int) -> Exception:
    """An array is written anew each time, so any number of its rows may be missing."""
    if file.is_in_an_inbox:  # where no result depends on its row being there
        return UnfinishedError(line)
    return InputError(
        f"{file.name}:{line}: the file ends inside its JSON array. Wait until it is written, or "
        "copy it again."
    )


def _row(value: Any, text: str) -> Row | Malformed:
    if type(value) is not dict:
        return Malformed('expected an object such as {"prompt": "..."}', excerpt=text[:120])
    if text.count("{") + text.count("[") > MAX_NESTING and _is_deeper(value, MAX_NESTING):
        return _TOO_DEEP
    if "\\u" in text and _SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return Malformed("a \\u escape is half of a character", excerpt=text[:120])
    return value


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
