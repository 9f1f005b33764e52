"""Turns an answer and its gold cell into numbered labels, so that the rest only counts."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from batchllm.errors import RowError
from batchllm.output.evaluation.cells import (
    Choices,
    comparable,
    is_blank,
    is_same,
    members,
    unpacked,
)
from batchllm.output.evaluation.targets import Target
from batchllm.texts import as_text, parse_json, well_formed

_LONGEST_NAME = 200
_REMEMBERED = 1 << 14
_MISSING_VALUES = ("NA", "NaN", "#N/A")  # as R, pandas and Excel write them


Numbers = tuple[int, ...]  # sorted, and a quarter of a set's size


class Verdict(NamedTuple):
    """Without sets, each side has one label."""

    gold: Numbers
    answer: Numbers | None  # None if the row failed
    unknown: Numbers  # the gold labels that are none of the choices


class Labels:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.names: list[str] = []
        self._numbers: dict[tuple[bool, str | bytes], int] = {}
        for choice in target.choices:
            self._number(choice, is_a_choice=True)
        self.declared = len(self.names)
        # Most rows repeat a pair that came before.
        self.verdict = lru_cache(_REMEMBERED, typed=True)(self._verdict)
        self._choices = lru_cache(256)(self._read_choices)

    def _number(self, value: Any, is_a_choice: bool = False) -> int:
        key: str | bytes = as_text(value) if is_a_choice else comparable(value)
        if len(key) > _LONGEST_NAME:
            key = hashlib.sha256(ascii(key).encode()).digest()
        number = self._numbers.setdefault((is_a_choice, key), len(self.names))
        if number == len(self.names):
            is_whole = isinstance(value, float) and value.is_integer()
            name = as_text(int(value) if is_whole else value).strip()[:_LONGEST_NAME]
            self.names.append(well_formed(name))
        return number

    def _read_choices(self, cell: str | None) -> Choices:
        if not (reader := self._target.choices_reader):
            return Choices((choice, choice) for choice in self._target.choices)
        try:
            texts = reader.read({reader.name: cell}, {})
        except RowError:  # that row has failed
            texts = {}
        # Where choices are lettered, the gold cell may hold the letter or the text.
        by_text = [(text, label) for label, text in texts.items() if text]
        return Choices([*((label, label) for label in texts), *by_text])

    def _verdict(self, output: str | None, cell: Any, row_choices: str | None) -> Verdict | None:
        """Lists and objects come as JSON text. None if the cell holds no label."""
        target = self._target
        answer = _field(parse_json(output), target.path) if target.is_json else output
        if target.path and isinstance(whole := unpacked(cell), dict) and target.path[0] in whole:
            cell = _field(whole, target.path)
        if is_blank(cell) or (target.is_number and not target.choices and _says_missing(cell)):
            return None
        answers = [] if output is None else [answer]
        if target.is_set:
            answers = answer if isinstance(answer, list) else []
        if target.choices or target.choices_column:
            verdict = self._among_choices(answers, cell, self._choices(row_choices))
        else:
            verdict = self._among_free_answers(answers, cell)
        return verdict._replace(answer=None) if verdict and output is None else verdict

    def _among_choices(self, answers: list[Any], cell: Any, choices: Choices) -> Verdict | None:
        if _says_missing(cell) and not choices.meant_by(cell):
            return None
        values, listed = [cell], unpacked(cell)
        if self._target.is_set:
            values = members(cell, lambda text: bool(choices.meant_by(text)), has_choices=True)
        elif isinstance(listed, list) and len(listed) == 1 and not choices.meant_by(cell):
            values = listed
        known, unknown = [], []
        for value in values:
            if len(meant := choices.meant_by(value)) == 1:
                known.append(self._number(meant[0], is_a_choice=True))
            else:
                # It may be a choice of another row, and is then the same label as there.
                unknown.append(self._number(value, is_a_choice=not self._target.choices))
        given = (self._number(answer, is_a_choice=True) for answer in answers)
        return Verdict(_as_set(known + unknown), _as_set(given), _as_set(unknown))

    def _among_free_answers(self, answers: list[Any], cell: Any) -> Verdict:
        if self._target.is_set:
            given = set(map(comparable, answers))
            values = members(cell, lambda text: comparable(text) in given, has_choices=False)
        else:
            values = [unpacked(cell) if self._target.is_json else cell]
            if answers and is_same(answers[0], cell):
                answers = values
        gold = _as_set(map(self._number, values))  # first, so that labels are spelled as there
        return Verdict(gold, _as_set(map(self._number, answers)), ())

    def spelled(self, numbers: Numbers) -> str | list[str]:
        names = [self.names[number] for number in numbers]
        return names if self._target.is_set else names[0]


def _says_missing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip() in _MISSING_VALUES


def _as_set(numbers: Iterable[int]) -> Numbers:
    return tuple(sorted(set(numbers)))


def _field(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def hashable(value: Any) -> Any:
    return as_text(value) if isinstance(value, dict | list) else value
