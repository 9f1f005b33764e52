"""Gold cells as people type them: when one is blank, what it lists, and what it is equal to."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from batchllm.job import cells
from batchllm.texts import as_text, is_missing, parse_json

_AMOUNT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")  # where zeros lead, they are part of a code
_SEPARATOR = re.compile(r"([;,|\n])")
_YES_OR_NO = {"true": "yes", "1": "yes", "false": "no", "0": "no"}
_MOST_PIECES = 12  # of one label that holds separators


def is_blank(cell: Any) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def unpacked(cell: Any) -> Any:
    """The list or object that a cell's text spells out, or else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    value = parse_json(cell)
    if value is None:  # pandas writes a list to a file as Python does
        with (
            suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            value = parse_json(as_text(ast.literal_eval(cell.strip())))
    return value if isinstance(value, dict | list) else cell


def comparable(value: Any) -> str:
    """Without letter case, outer spaces, a final full stop, or a number's final zeros."""
    plain = _plain(value)
    return plain if isinstance(plain, str) else as_text(plain)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(value[name]) for name in sorted(value) if value[name] is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float):
        value = format(Decimal(str(value)), "f")
    text = as_text(value).strip().rstrip(".").casefold()
    return text.rstrip("0").rstrip(".") if "." in text and _AMOUNT.fullmatch(text) else text


def is_same(answer: Any, gold: Any) -> bool:
    """As in a condition, so that `yes` is true, and 15% is 0.15."""
    if isinstance(answer, dict | list):
        gold = unpacked(gold)
    if isinstance(answer, dict) and isinstance(gold, dict):
        return all(is_same(answer.get(key), gold.get(key)) for key in answer | gold)
    if isinstance(answer, list) and isinstance(gold, list):
        return len(answer) == len(gold) and all(map(is_same, answer, gold))
    with suppress(ValueError):  # a number that cannot be read is not the same one
        return comparable(answer) == comparable(gold) or cells.equal(answer, gold)
    return False


class Choices:
    """Finds the choices that a cell means."""

    def __init__(self, spellings: Iterable[tuple[Any, Any]]) -> None:
        """Each pair is a way to write a choice, and that choice."""
        self._spellings = list(spellings)
        self._exact: dict[str, list[Any]] = {}
        self._loose: dict[str, list[Any]] = {}
        for spelling, choice in self._spellings:
            self._exact.setdefault(as_text(spelling).strip(), [choice])
            if choice not in (alike := self._loose.setdefault(comparable(spelling), [])):
                alike.append(choice)
        self._are_texts = all(isinstance(spelling, str) for spelling, _ in self._spellings)

    def meant_by(self, cell: Any) -> list[Any]:
        """The closest matches, as two choices may differ only in their letter case or zeros."""
        found = self._exact.get(as_text(cell).strip()) or self._loose.get(comparable(cell), [])
        if found:
            return found
        if self._are_texts and isinstance(cell, str):
            # A spreadsheet's TRUE is yes. Beside a third choice, 1 may be a code for any of them.
            word = comparable(cell)
            is_a_code = word.isdigit() and len(self._loose) > 2
            return [] if is_a_code else self._loose.get(_YES_OR_NO.get(word, ""), [])
        return list(dict.fromkeys(c for spelling, c in self._spellings if is_same(spelling, cell)))


def members(cell: Any, is_a_label: Callable[[str], bool], has_choices: bool) -> list[Any]:
    """The labels in a cell that holds a set. A label may itself hold a separator."""
    if isinstance(cell, str) and is_a_label(cell):
        return [cell]
    cell = unpacked(cell)
    if not isinstance(cell, str):
        return [each for each in (cell if isinstance(cell, list) else [cell]) if not is_blank(each)]
    if not has_choices and re.search(r"[;|\n]", cell):
        return [piece for piece in re.split(r"[;|\n]", cell) if piece.strip()]
    parts = _SEPARATOR.split(cell)  # pieces at the even places, and separators between them
    found, start = [], 0
    while start < len(parts):
        longest_first = range(min(len(parts), start + 2 * _MOST_PIECES - 1), start + 1, -2)
        ends = (end for end in longest_first if is_a_label("".join(parts[start:end])))
        end = next(ends, start + 1)
        found.append("".join(parts[start:end]))
        start = end + 1
    return [piece for piece in found if piece.strip()]
