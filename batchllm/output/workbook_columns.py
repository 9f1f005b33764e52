"""What a column becomes in Excel: numbers, dates or text, in one cell or several, and how wide."""

import sys
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from unicodedata import east_asian_width

import pyarrow as pa

from batchllm.output.exports import cell_text

MAX_CELL_UNITS = 32_767  # of UTF-16
TEXT_FORMAT = "@"  # so that a cell stays text when someone edits it
_EXACT_DIGITS = 15
_MAX_DECIMAL_PLACES = 30
_FIRST_DAY = date(1900, 3, 1)  # programs disagree on earlier ones, as Excel has a 29 February 1900
_MIN_WIDTH, _MAX_WIDTH = 8, 60
_FLOAT_WIDTH = 11  # Excel rounds what it shows to fit
_MARGIN = 3  # also for the header's filter button


class Column:
    """Show it every value with `measure`, before asking it anything."""

    def __init__(self, field: pa.Field) -> None:
        self.name: str = field.name
        self.is_float: bool = pa.types.is_floating(field.type)
        self.number_format = _number_format(field.type)
        self.parts = 1  # the cells that its longest text needs
        self._longest = ""
        self._characters = 0

    def measure(self, value: Any) -> Any:
        """Returns the value, as text if the column's type has no cell of its own."""
        if self.number_format == TEXT_FORMAT:
            value = text = cell_text(value)
            if len(text) > MAX_CELL_UNITS // 2:
                self.parts = max(self.parts, len(cut_to_cells(text)))
        elif self.is_float:
            return value if _is_a_number_to_excel(value) else str(value)
        else:
            text = str(value)
            # The whole column, since ids that are partly numbers neither sort nor match.
            if not _is_exact_in_excel(value):
                self.number_format = TEXT_FORMAT
        self._characters += len(text)
        if len(text) > len(self._longest):
            self._longest = text[:_MAX_WIDTH]
        return value

    @property
    def width(self) -> int:
        widest = _FLOAT_WIDTH if self.is_float else _shown_width(self._longest)
        return min(_MAX_WIDTH, max(_MIN_WIDTH, widest, _shown_width(self.name)) + _MARGIN)

    def mean_lines(self, rows: int) -> float:
        return self._characters / max(1, rows) / self.width


def cut_to_cells(text: str) -> list[str]:
    """Pieces that fit a cell each. No character is cut in half."""
    data, pieces, start = text.encode("utf-16-be"), [], 0
    while start < len(data):
        end = start + 2 * MAX_CELL_UNITS
        if end < len(data) and 0xDC <= data[end] <= 0xDF:  # the second unit of a pair
            end -= 2
        pieces.append(data[start:end].decode("utf-16-be"))
        start = end
    return pieces


def _number_format(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind):
        return "0"  # General would show twelve digits as 1.23457E+11
    if pa.types.is_decimal(kind) and kind.scale <= _MAX_DECIMAL_PLACES:
        return f"0.{'0' * kind.scale}" if kind.scale > 0 else "0"
    if pa.types.is_boolean(kind):
        return '"TRUE";"TRUE";"FALSE"'  # or else LibreOffice shows 1 and 0
    if pa.types.is_floating(kind):
        return "General"
    if pa.types.is_date(kind):
        return "yyyy-mm-dd"
    if pa.types.is_timestamp(kind) and kind.tz is None:  # Excel has no time zones
        return "yyyy-mm-dd hh:mm:ss"
    return TEXT_FORMAT


def _is_a_number_to_excel(value: float) -> bool:
    return value == 0 or sys.float_info.min < abs(value) < 1e308


def _is_exact_in_excel(value: Any) -> bool:
    if isinstance(value, int):
        return len(str(abs(value))) <= _EXACT_DIGITS
    if isinstance(value, Decimal):
        digits = "".join(map(str, value.as_tuple().digits)).rstrip("0")
        return len(digits) <= _EXACT_DIGITS and value.adjusted() < _EXACT_DIGITS
    if isinstance(value, datetime):
        return value.date() >= _FIRST_DAY and value.microsecond % 1000 == 0
    return isinstance(value, date) and value >= _FIRST_DAY


def _shown_width(text: str) -> int:
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in text[:_MAX_WIDTH])
