"""Results as an Excel workbook. What is too much for a cell or a sheet goes on in the next."""

import logging
import math
import pickle
import re
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from batchllm.arrow_rows import rows_of
from batchllm.errors import UnusableError
from batchllm.output.exports import cell_text
from batchllm.output.fields import unused_name
from batchllm.output.workbook_columns import MAX_CELL_UNITS, TEXT_FORMAT, Column, cut_to_cells

log = logging.getLogger("batchllm")
ROWS_A_SHEET = 1_048_575  # below the header
MAX_COLUMNS = 16_384
_LINE_HEIGHT, _MAX_LINES = 15, 8
_ALIGNMENT = {"align": "left", "valign": "top", "text_wrap": True}
_NOT_IN_XML = r"\x00-\x08\x0b-\x1f\ufffe\uffff"
_TO_ESCAPE = re.compile(rf"[{_NOT_IN_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NOT_IN_XML}])")


class _Sheet(Worksheet):  # type: ignore[misc]
    @staticmethod
    def _escape_control_characters(value: Any) -> str:
        """XlsxWriter's own misses overlaps, so that `_x0041_x0042_` would be read as `_x0041B`."""
        return _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))


def write_workbook(
    path: Path, schema: pa.Schema, tables: Iterable[pa.Table], scratch: Path
) -> None:
    """The header comes first, but depends on every row. So the rows wait in `scratch`."""
    columns = [Column(field) for field in schema]
    _refuse_if_too_wide(columns)
    with tempfile.TemporaryFile(dir=scratch) as waiting:
        count = _measure(columns, tables, waiting)
        _refuse_if_too_wide(columns)
        header = _header(columns)
        waiting.seek(0)
        rows = (pickle.load(waiting) for _ in range(count))
        book = Workbook(path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        for number, first in enumerate(range(0, max(1, count), ROWS_A_SHEET), 1):
            sheet = book.add_worksheet("results" if number == 1 else f"results {number}", _Sheet)
            _write_header(book, sheet, header, min(ROWS_A_SHEET, count - first))
            _lay_out(book, sheet, columns, count)
            _write_rows(sheet, columns, islice(rows, ROWS_A_SHEET))
    _close(book)


def _close(book: Workbook) -> None:
    try:
        book.close()
    except FileCreateError as error:
        cause: OSError = error.args[0]
        # XlsxWriter leaves its archive open. On a full disk, that would print a traceback at exit.
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if archive := frame.f_locals.get("xlsx_file"):
                with suppress(OSError):
                    archive.close()
        raise cause from None


def _measure(columns: list[Column], tables: Iterable[pa.Table], waiting: IO[bytes]) -> int:
    count = 0
    for count, row in enumerate(rows_of(map(_with_short_floats, tables)), 1):
        pairs = zip(columns, row.values(), strict=True)
        pickle.dump([None if v is None else column.measure(v) for column, v in pairs], waiting)
        if count == ROWS_A_SHEET + 1:
            log.warning(
                f"A sheet holds {ROWS_A_SHEET:,} rows, so they go on in 'results 2' and further "
                "sheets. A .parquet or .csv file would hold them in one table, and take less time."
            )
    return count


def _with_short_floats(table: pa.Table) -> pa.Table:
    """A 32-bit 0.1 would otherwise show as 0.100000001490116."""
    for index, field in enumerate(table.schema):
        if pa.types.is_float32(field.type):
            short = table[index].cast(pa.string()).cast(pa.float64())
            table = table.set_column(index, field.name, short)
    return table


def _refuse_if_too_wide(columns: list[Column]) -> None:
    fix = "Leave some out with `keep`, or export to .parquet, .jsonl or .csv."
    if (needed := sum(column.parts for column in columns)) > MAX_COLUMNS:
        raise UnusableError(
            f"The results need {needed:,} columns, and a sheet has {MAX_COLUMNS:,}. {fix}"
        )


def _header(columns: list[Column]) -> list[str]:
    taken, header = {column.name.lower() for column in columns}, []
    for column in columns:
        further = [f"{column.name} (part {part})" for part in range(2, column.parts + 1)]
        further = [unused_name(name, taken) for name in further]
        header += [column.name, *further]
        if len(cut_to_cells(header[-1])) > 1:
            raise UnusableError(
                f"The name of the column '{column.name[:40]}...' is too long for a cell. "
                "Leave it out with `keep`, or export to .parquet, .jsonl or .csv."
            )
        if further:
            up_to = f" to '{further[-1]}'" if len(further) > 1 else ""
            log.warning(
                f"A cell holds {MAX_CELL_UNITS:,} characters, so the longer texts in "
                f"'{column.name}' go on in '{further[0]}'{up_to}."
            )
    return header


def _write_header(book: Workbook, sheet: Worksheet, header: list[str], rows: int) -> None:
    bold = book.add_format({"bold": True, "bottom": 1, "num_format": TEXT_FORMAT})
    sheet.set_row(0, _LINE_HEIGHT + 3)
    for place, name in enumerate(header):
        sheet.write_string(0, place, name, bold)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, rows, len(header) - 1)


def _lay_out(book: Workbook, sheet: Worksheet, columns: list[Column], rows: int) -> None:
    """A cell takes its column's format."""
    place = 0
    for column in columns:
        style = book.add_format({"num_format": column.number_format, **_ALIGNMENT})
        sheet.set_column(place, place + column.parts - 1, column.width, style)
        place += column.parts
    # Left to Excel, a row with a long text would fill the screen.
    lines = math.ceil(max(column.mean_lines(rows) for column in columns))
    if lines > 1:
        sheet.set_default_row(_LINE_HEIGHT * min(lines + 1, _MAX_LINES))
    # Excel would mark ids such as 007, and offer to make numbers of them.
    sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})


def _write_rows(sheet: Worksheet, columns: list[Column], rows: Iterator[list[Any]]) -> None:
    """Never through `sheet.write`, which takes some texts for formulas or links."""
    for number, row in enumerate(rows, 1):
        place = 0
        for column, value in zip(columns, row, strict=True):
            if value is None or value == "":
                pass
            elif column.parts > 1:
                for at, piece in enumerate(cut_to_cells(value), place):
                    sheet.write_string(number, at, piece)
            elif isinstance(value, str):
                sheet.write_string(number, place, value)
            elif column.number_format == TEXT_FORMAT:
                sheet.write_string(number, place, cell_text(value))
            elif isinstance(value, bool):
                sheet.write_boolean(number, place, value)
            elif isinstance(value, date):
                sheet.write_datetime(number, place, value)
            else:
                sheet.write_number(number, place, float(value))
            place += column.parts
