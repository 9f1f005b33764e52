"""CSV and TSV. Cells stay text, and a broken line costs only that line."""

import csv
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from batchllm.inputs.backslashes import Backslashes
from batchllm.inputs.files import InputFile
from batchllm.inputs.headers import SEARCHED_ROWS, Header, column_names, filled, find_header
from batchllm.inputs.surveys import without_survey_headers
from batchllm.inputs.text import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Malformed,
    Record,
    UnfinishedError,
    read_lines,
    row_of,
)

_DELIVERY_SECONDS = 3600
_NEVER = "\ud800"  # a delimiter that no decoded text holds


def read_delimited(file: InputFile, wanted: list[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    lines = read_lines(file)
    start, unfinished = _first_lines(lines)
    delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"
    if start and (declared := re.fullmatch(r'"?sep=(.)"?\s*', start[0])):  # Excel's hint
        delimiters, start[0] = declared[1], "\n"
    delimiters = file.options.delimiter or delimiters
    headers = {
        delimiter: header
        for delimiter in delimiters
        if (header := find_header(_split(start, delimiter), wanted))
    }
    if headers:
        delimiter = max(headers, key=lambda candidate: headers[candidate][:2])
        rows = _rows(file, start, lines, delimiter, headers[delimiter], wanted)
        yield from without_survey_headers(file, rows)
    if unfinished:
        raise unfinished


def _first_lines(lines: Iterator[str]) -> tuple[list[str], UnfinishedError | None]:
    start: list[str] = []
    try:
        start.extend(islice(lines, SEARCHED_ROWS))
    except UnfinishedError as error:
        return start, error
    return start, None


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    """The record that would start at each line."""
    short = [line[:100_000] for line in lines]
    return [
        next(csv.reader(short[at:], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
        for at in range(len(short))
    ]


class _Feed:
    """Gives lines to the csv module, and can take back those that a stray quote swallowed."""

    def __init__(self, lines: Iterable[str], backslashes: Backslashes) -> None:
        self._lines, self._backslashes = iter(lines), backslashes
        self._returned: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(line)
        return self._backslashes.rewritten(line, len(self.taken) == 1) if "\\" in line else line

    def keep_first(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _is_being_delivered(file: InputFile) -> bool:
    """Then an open quote starts a cell of several lines, which must not be kept as rows."""
    is_in_place = file.is_in_an_inbox and not file.remote  # an object appears whole
    return is_in_place and time.time() - file.changed_at() < _DELIVERY_SECONDS


def _rows(
    file: InputFile,
    start: list[str],
    rest: Iterator[str],
    delimiter: str,
    header: Header,
    wanted: list[str],
) -> Iterator[Record]:
    backslashes = Backslashes(delimiter)
    feed = _Feed(chain(start[header.row :], rest), backslashes)
    titles = next(csv.reader(feed, delimiter=delimiter, skipinitialspace=delimiter != " "))
    names = column_names(titles, wanted, f"{file.name}:{header.row + 1}")
    width = len(names)
    # Typed by hand, with a space after each delimiter.
    first_lines = [line for line in start[header.row :] if line.strip()][:2]
    spaced = all(line.count(delimiter + " ") >= width - 1 > 0 for line in first_lines)
    # With one column, a comma is part of the text.
    reader = csv.reader(
        feed,
        delimiter=delimiter if len(titles) > 1 else _NEVER,
        skipinitialspace=spaced,
        strict=True,
    )
    number = header.row + 1
    while True:
        number += len(feed.taken)
        feed.taken.clear()
        problem = None
        try:
            cells = next(reader, None)
            if backslashes.are_in_use:
                file.new_readings.add('\\" in a quoted cell is a quote')
            if cells is None:
                return
            if len(cells) > width and filled(cells[width:]):
                problem = f"{len(cells)} cells where the header has {width}"
        except csv.Error as error:
            is_cut = not feed.taken[0].endswith("\n") or _is_being_delivered(file)
            if "end of data" in str(error) and is_cut:
                raise UnfinishedError(number) from error
            # Text such as `"Great" service` was written by a program that quotes nothing.
            line = feed.taken[0].removesuffix("\n")
            cells = line.split(delimiter) if len(titles) > 1 else [line]
            feed.keep_first()
            if len(cells) != width or line.count('"') % 2:
                problem = "a quote is not closed, or has text after it"
        size = len(feed.taken[0])
        if size > MAX_ROW_CHARACTERS:
            yield number, Malformed(TOO_LARGE), 0
        elif problem:
            feed.keep_first()
            advice = f'put "quotes" around a cell that holds {delimiter!r}, and double those inside'
            yield (
                number,
                Malformed(f"{problem} ({advice})", excerpt=feed.taken[0][:120].rstrip()),
                0,
            )
        elif (content := "".join(cells)).strip() and (width == 1 or cells != titles):
            if len(cells) < width and not feed.taken[-1].endswith("\n"):
                raise UnfinishedError(number)
            yield number, row_of(zip(names, cells, strict=False), feed.taken[-1]), len(content)
