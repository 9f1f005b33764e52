"""The text that a workbook shows for its numbers. calamine reads values fast, but no formats."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from batchllm.inputs.number_formats import shown

# The formatted cells of each row from the top, by their column from the left.
Rows = Iterator[dict[int, str]]
_PLAIN = ("General", "@")
_TABLE, _OFFICE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office", "text")
)


def shown_numbers(data: bytes, sheet: str) -> Rows:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return _of_xls(data, sheet)
    archive = zipfile.ZipFile(io.BytesIO(data))
    return _of_ods(archive, sheet) if "content.xml" in archive.namelist() else _of_xlsx(data, sheet)


def _of_xlsx(data: bytes, name: str) -> Rows:
    import openpyxl
    from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format

    with warnings.catch_warnings(action="ignore"):  # about features that it would not save
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    # openpyxl is ten times slower than calamine, and most workbooks have no need of it.
    codes = [BUILTIN_FORMATS.get(style.numFmtId, "General") for style in book._cell_styles]
    if all(code in _PLAIN or is_date_format(code) for code in [*codes, *book._number_formats]):
        return
    book[name].reset_dimensions()  # some programs write wrong ones
    for cells in book[name].iter_rows():
        yield {
            cell.column - 1: shown(cell.value, cell.number_format)
            for cell in cells
            if type(cell.value) in (int, float) and cell.number_format not in _PLAIN
        }


def _of_xls(data: bytes, name: str) -> Rows:
    import xlrd

    book = xlrd.open_workbook(file_contents=data, formatting_info=True, logfile=io.StringIO())
    codes = [book.format_map[style.format_key].format_str or "General" for style in book.xf_list]
    for cells in book.sheet_by_name(name).get_rows():
        yield {
            column: shown(cell.value, codes[cell.xf_index])
            for column, cell in enumerate(cells)
            if cell.ctype == xlrd.XL_CELL_NUMBER and codes[cell.xf_index] not in _PLAIN
        }


def _of_ods(archive: zipfile.ZipFile, name: str) -> Rows:
    """This format stores the text itself."""
    sheet = None
    for event, element in ElementTree.iterparse(archive.open("content.xml"), ("start", "end")):
        if event == "start" and element.tag == f"{_TABLE}table":
            sheet = element.get(f"{_TABLE}name")
        elif event == "end" and element.tag == f"{_TABLE}table-row":
            if sheet == name:
                texts = _ods_row(element)
                yield from (texts for _ in range(_repeats(element, "rows")))
            element.clear()


def _ods_row(row: Any) -> dict[int, str]:
    texts: dict[int, str] = {}
    column = 0
    for cell in row:
        columns = range(column, column := column + _repeats(cell, "columns"))
        paragraph = cell.find(f"{_TEXT}p")
        is_a_number = cell.get(f"{_OFFICE}value-type") in ("float", "percentage", "currency")
        if is_a_number and paragraph is not None:
            text = "".join(paragraph.itertext()).strip()
            texts |= dict.fromkeys(columns if text and "E+" not in text else (), text)
    return texts


def _repeats(element: Any, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}-repeated", 1))
