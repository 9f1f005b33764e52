"""Spreadsheets. Cells become the text that they show, but for dates, which are ISO."""

import io
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError

from batchllm.errors import InputError, did_you_mean
from batchllm.inputs.files import InputFile
from batchllm.inputs.headers import SEARCHED_ROWS, Header, column_names, filled, find_header
from batchllm.inputs.number_formats import plain
from batchllm.inputs.remote import shown as shown_url
from batchllm.inputs.shown_cells import shown_numbers
from batchllm.inputs.surveys import without_survey_headers
from batchllm.inputs.text import Record, open_bytes


def read_workbook(file: InputFile, wanted: list[str]) -> Iterator[Record]:
    try:
        with open_bytes(file) as stream:
            data = stream.read()
        chosen = _choose_sheet(CalamineWorkbook.from_filelike(io.BytesIO(data)), file, wanted)
    except CalamineError as error:
        raise _unreadable(file, error) from error
    if chosen:
        sheet, header = chosen
        rows = islice(_as_shown(sheet, data, file), header.row, None)
        yield from without_survey_headers(file, _records(rows, header, file, wanted))


def _unreadable(file: InputFile, error: Exception) -> InputError:
    return InputError(
        f"{file.name} is not a readable workbook ({error}). Save it again, with no password."
    )


def _records(
    rows: Iterator[list[str]], header: Header, file: InputFile, wanted: list[str]
) -> Iterator[Record]:
    names = column_names(next(rows), wanted, f"{file.name}:{header.row + 1}")
    for number, cells in enumerate(rows, header.row + 2):
        if filled(cells):
            row = dict(zip(names, cells, strict=False))
            beyond = enumerate(cells[len(names) :], len(names) + 1)
            row |= {f"column_{column}": cell for column, cell in beyond if cell}
            yield number, row, sum(map(len, cells))


def _as_shown(sheet: Any, data: bytes, file: InputFile) -> Iterator[list[str]]:
    formatted = shown_numbers(data, sheet.name)
    first_column = sheet.start[1]
    for values in sheet.iter_rows(preserve_errors=True):
        try:
            texts = next(formatted, {})
        except Exception as error:  # each library has errors of its own
            raise _unreadable(file, error) from error
        cells = list(map(_text, values))
        shown = [
            texts.get(first_column + at, cell) if type(value) in (int, float) else cell
            for at, (value, cell) in enumerate(zip(values, cells, strict=True))
        ]
        if shown != cells or any(isinstance(value, CellError) for value in values):
            file.new_readings.add("cells are read as they are shown")
        yield shown


def _choose_sheet(workbook: Any, file: InputFile, wanted: list[str]) -> tuple[Any, Header] | None:
    names, asked = workbook.sheet_names, file.options.sheet
    if asked and asked not in names:
        raise InputError(
            f"{file.name} has no sheet '{asked}'.{did_you_mean(asked, names)} It has: {names}."
        )
    found = {}
    for name in [asked] if asked else names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if header := find_header(list(islice(_rows(sheet), SEARCHED_ROWS)), wanted):
            found[name] = (sheet, header)
    most = max((header.matches for _, header in found.values()), default=0)
    best = [name for name, (_, header) in found.items() if header.matches == most]
    if len(best) > 1 and most:
        raise InputError(
            f"{file.name}: the sheets {best} all have the job's columns. Choose, as in "
            f"`inputs: {{path: '{shown_url(file.options.path)}', sheet: '{best[0]}'}}`, "
            "once for each."
        )
    return found[best[0]] if best else None


def _rows(sheet: Any) -> Iterator[list[str]]:
    return (
        [_text(cell) for cell in cells] for cells in (sheet.iter_rows() if sheet.height else ())
    )


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return plain(cell)
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n")
