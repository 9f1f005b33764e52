"""A cell's text in a condition: as in a spreadsheet, `5` is a number and `FALSE` false."""

import operator
import re
from datetime import date, time
from decimal import Decimal
from typing import Any

_TRUE = {"true", "yes", "y", "t", "on", "wahr", "vrai", "verdadero", "vero"}
_ALWAYS_FALSE = {"", "false", "falsch", "faux", "falso"}
_FALSE = {"no", "n", "f", "off", "nein", "non"}
_NO_VALUE = {"na", "n/a", "nan", "null", "none", "-"}
_ERROR = re.compile(r"#[a-z/0]+[!?]|#n/a")
_CURRENCY = r"[$¢-¥₠-₿]|[A-Z]{3} "
_NUMBER = re.compile(
    rf"(?P<sign>[-−+(]?) ?(?:{_CURRENCY})? ?(?P<inner>[-(]?)"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?P<power>[eE][-+]?\d{1,3})?"
    # A unit, but not one that multiplies.
    rf"(?P<unit> ?%| ?(?:{_CURRENCY})| (?!(?i:k|m|b|bn|mio|mn|[a-z]+illion|thousand)$)[^\W\d]+)?\)?"
)
_ACCOUNTING_ZERO = re.compile(rf"(?:{_CURRENCY}) ?-|- ?(?:{_CURRENCY})")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+( ?[^\w\s])?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_ORDERS = {"lt": operator.lt, "lteq": operator.le, "gt": operator.gt, "gteq": operator.ge}
_NOT_A_NUMBER = (
    "a cell is not a number. For one with a decimal comma, write `x | replace(',', '.')`; to skip "
    "other text, write `x is number and x > 3`"
)


def as_number(value: Any) -> Decimal | None:
    """Exact, so that long ids stay apart and 15% equals 0.15."""
    if isinstance(value, int | float | Decimal):
        return Decimal(int(value)) if isinstance(value, bool) else Decimal(str(value))
    text = " ".join(value.split()) if isinstance(value, str) else ""
    if not (match := _NUMBER.fullmatch(text)):
        return Decimal(0) if _ACCOUNTING_ZERO.fullmatch(text) else None
    number = Decimal(match["digits"].replace(",", "") + (match["power"] or ""))
    is_negative = match["inner"] or match["sign"] not in ("", "+")
    number = number.copy_negate() if is_negative else number
    return number / 100 if "%" in (match["unit"] or "") else number


def required_number(value: Any) -> Decimal | None:
    """None for a cell that is empty, or says so."""
    if (number := as_number(value)) is None and not _has_no_value(value):
        raise ValueError(_NOT_A_NUMBER)
    return number


def is_true(value: Any, is_prose: bool = False) -> bool:
    """`is_prose` is for text that the prompt shows, where "No" is an answer like any other."""
    if not isinstance(value, str):
        return bool(value)
    word = _folded(value)
    if word in _ALWAYS_FALSE or as_number(word.replace(",", ".")) == 0:
        return False
    return is_prose or not (word in _FALSE or _has_no_value(word))


def equal(left: Any, right: Any, loosely: bool = True) -> bool:
    """`loosely` ignores letter case and outer spaces."""
    left, right = _as_days(left, right)
    if isinstance(right, str) and not isinstance(left, str):
        left, right = right, left
    if isinstance(left, str) and isinstance(right, str):
        # Where zeros lead, they are part of a code.
        are_amounts = all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", x) for x in (left, right))
        if are_amounts:
            return as_number(left) == as_number(right)
        return _folded(left) == _folded(right) if loosely else left == right
    if (number := as_number(right)) is None:
        return bool(left == right)
    if isinstance(left, str) and _DECIMAL_COMMA.fullmatch(left.strip()):
        return required_number(left) == number
    if _folded(left) in _TRUE | _FALSE | _ALWAYS_FALSE - {""}:
        return number == (_folded(left) in _TRUE)
    return as_number(left) == number


def in_order(name: str, left: Any, right: Any) -> bool:
    left, right = sides = _as_days(left, right)
    if any(isinstance(side, str) and _has_no_value(side) for side in sides):
        return False
    if any(as_number(x) is not None or _DECIMAL_COMMA.fullmatch(str(x)) for x in sides):
        return bool(_ORDERS[name](required_number(left), required_number(right)))  # type: ignore[arg-type]
    if bool(_ISO_DATE.match(str(left))) != bool(_ISO_DATE.match(str(right))):
        raise ValueError("a date is not written as YYYY-MM-DD, so its order is not known")
    return bool(_ORDERS[name](left, right))


def _as_days(*sides: Any) -> tuple[Any, ...]:
    """Dates and times as text. Beside a plain date, a moment stands for its day."""
    texts = [str(side) if isinstance(side, date | time) else side for side in sides]
    are_dates = all(isinstance(text, str) and _ISO_DATE.match(text) for text in texts)
    if are_dates and any(map(_ISO_DATE.fullmatch, texts)):
        return tuple(text[:10] for text in texts)
    return tuple(texts)


def _has_no_value(value: Any) -> bool:
    word = _folded(value)
    return not word or word in _NO_VALUE or bool(_ERROR.fullmatch(word))


def _folded(value: Any) -> str:
    return str(value).strip().casefold()
