"""A cell's text in a condition: as in a spreadsheet, `5` is a number and `FALSE` false."""

import operator
import re
from datetime import date, time
from decimal import Decimal
from typing import Any

_TRUE = {"true", "yes", "y", "t", "on", "wahr", "vrai", "verdadero", "vero"}
_ALWAYS_FALSE = {"", "false", "falsch", "faux", "falso"}
_FALSE = {"no", "n", "f", "off"}
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "-"}
_NUMBER = re.compile(
    r"(?P<sign>[-−+(]?) ?[$€£¥]? ?(?P<inner>[-(]?)"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?P<power>[eE][-+]?\d{1,3})?"
    r" ?(?P<unit>[%$€£¥]?)\)?"
)
_ORDERS = {"lt": operator.lt, "lteq": operator.le, "gt": operator.gt, "gteq": operator.ge}
_NOT_A_NUMBER = (
    "a cell is not a number. For one with a decimal comma, write `x | replace(',', '.')`; to skip "
    "other text, write `x is number and x > 3`"
)


def as_number(value: Any) -> Decimal | None:
    """Exact, so that long ids stay apart and 15% equals 0.15."""
    if isinstance(value, int | float | Decimal):
        return Decimal(int(value)) if isinstance(value, bool) else Decimal(str(value))
    if not isinstance(value, str) or not (match := _NUMBER.fullmatch(" ".join(value.split()))):
        return None
    number = Decimal(match["digits"].replace(",", "") + (match["power"] or ""))
    is_negative = match["inner"] or match["sign"] not in ("", "+")
    number = number.copy_negate() if is_negative else number
    return number / 100 if match["unit"] == "%" else number


def required_number(value: Any) -> Decimal | None:
    """None for a cell that is empty, or says so."""
    if (number := as_number(value)) is None and _folded(value) not in {"", *_NO_VALUE}:
        raise ValueError(_NOT_A_NUMBER)
    return number


def is_true(value: Any, is_prose: bool = False) -> bool:
    """`is_prose` is for text that the prompt shows, where "No" is an answer like any other."""
    if not isinstance(value, str):
        return bool(value)
    word = _folded(value)
    if word in _ALWAYS_FALSE or as_number(value) == 0:
        return False
    return is_prose or word not in _FALSE | _NO_VALUE


def equal(left: Any, right: Any, loosely: bool = True) -> bool:
    """`loosely` ignores letter case and outer spaces."""
    left, right = (str(x) if isinstance(x, date | time) else x for x in (left, right))
    if isinstance(right, str) and not isinstance(left, str):
        left, right = right, left
    if isinstance(left, str) and isinstance(right, str):
        return _folded(left) == _folded(right) if loosely else left == right
    if isinstance(left, str) and isinstance(right, bool):
        word = _folded(left)
        known = _TRUE if right else (_ALWAYS_FALSE | _FALSE) - {""}
        return word in known or as_number(left) == right
    if as_number(right) is None:
        return bool(left == right)
    if isinstance(left, str) and re.fullmatch(r"\s*-?[\d.]+,\d+\s*", left):
        return required_number(left) == as_number(right)
    return as_number(left) == as_number(right)


def in_order(name: str, left: Any, right: Any) -> bool:
    left, right = (str(x) if isinstance(x, date | time) else x for x in (left, right))
    numbers = as_number(left), as_number(right)
    if isinstance(left, str) and isinstance(right, str) and None in numbers:
        return bool(left.strip() and right.strip() and _ORDERS[name](left, right))
    numbers = required_number(left), required_number(right)
    return None not in numbers and bool(_ORDERS[name](*numbers))  # type: ignore[arg-type]


def _folded(value: Any) -> str:
    return str(value).strip().casefold()
