"""A number as a spreadsheet shows it under a format code, such as `00000` or `#,##0.00 "kg"`."""

import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

_PIECE = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|[eE][+-]0+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def plain(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e16 else f"{value:.15g}"


def shown(value: float, code: str) -> str:
    """Fractions, powers of ten and hidden values stay plain numbers, which say no less."""
    pieces, has_a_sign = _section_for(value, _sections(code))
    if "/" in pieces or any(re.fullmatch(r"[eE][+-]0+", piece) for piece in pieces):
        return plain(value)
    number = Decimal(f"{abs(value):.15g}") * 100 ** pieces.count("%")
    point = pieces.index(".") if "." in pieces else len(pieces)
    places = [at for at, piece in enumerate(pieces) if piece in _DIGITS]
    # Commas between digits group them, and each one after the last digit divides by a thousand.
    commas = [at for at, piece in enumerate(pieces) if piece == "," and places and at > places[0]]
    is_grouped = any(at < place < point for at in commas for place in places)
    number /= 1000 ** sum(at > places[-1] for at in commas)
    texts = ["" if at in commas else _literal(piece, value) for at, piece in enumerate(pieces)]
    decimals = [at for at in places if at > point]
    rounded = number.quantize(Decimal(10) ** -len(decimals), context=_ROUNDING)
    whole, _, fraction = f"{rounded:f}".partition(".")
    _fill_whole(texts, [at for at in places if at < point], whole.lstrip("0"), is_grouped)
    if decimals and places == decimals:
        texts[point] = whole.lstrip("0") + "."
    for at, digit in zip(decimals, fraction.rstrip("0").ljust(len(decimals)), strict=True):
        texts[at] = digit.strip() or ("0" if pieces[at] == "0" else "")
    sign = "-" if value < 0 and not has_a_sign and (rounded or not places) else ""
    return (sign + "".join(texts).strip()) or plain(value)


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for piece in _PIECE.findall(code):
        if piece == ";":
            sections.append([])
        else:
            sections[-1].append(piece)
    return [section for section in sections[:3] if "@" not in section] or [["General"]]


def _section_for(value: float, sections: list[list[str]]) -> tuple[list[str], bool]:
    """The section, and whether it has its own way to show that a number is negative."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, s)), None) for s in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _OPERATORS[condition[1]](value, float(condition[2])):
                return section, False
        return ["General"], False
    if value < 0 and len(sections) > 1:
        return sections[1], True
    return sections[2 if value == 0 and len(sections) > 2 else 0], False


def _literal(piece: str, value: float) -> str:
    if piece.lower() == "general":
        return plain(abs(value))
    if piece.startswith("[$"):  # a currency and its locale
        return piece[2:-1].partition("-")[0]
    if piece[0] in "[_*":  # colours, conditions and padding
        return ""
    return piece.strip('"') if piece[0] == '"' else piece.removeprefix("\\")


def _fill_whole(texts: list[str], places: list[int], digits: str, is_grouped: bool) -> None:
    """From the right. The first place takes all the digits that are left."""
    zeros = [at for at in places if texts[at] == "0"]
    digits = digits.zfill(sum(at >= zeros[0] for at in places) if zeros else 0)
    groups = [
        digit + "," * (is_grouped and left > 0 and left % 3 == 0)
        for left, digit in zip(reversed(range(len(digits))), digits, strict=True)
    ]
    for at in reversed(places[1:]):
        texts[at] = groups.pop() if groups else ""
    if places:
        texts[places[0]] = "".join(groups)
