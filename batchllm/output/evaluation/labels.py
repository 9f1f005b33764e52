"""Turns an answer and its gold cell into numbered labels, so that the rest only counts."""

import hashlib
from functools import lru_cache
from typing import Any, NamedTuple

from batchllm.output.evaluation.cells import (
    choices_meant,
    comparable,
    is_blank,
    is_same,
    members,
    unpacked,
)
from batchllm.output.evaluation.targets import Target
from batchllm.texts import as_text, parse_json

_LONGEST_NAME = 200
_REMEMBERED = 1 << 14
_MISSING_VALUES = ("NA", "NaN", "#N/A")  # as R, pandas and Excel write them


class Verdict(NamedTuple):
    """Without sets, each side has one label."""

    gold: frozenset[int]
    answer: frozenset[int] | None  # None if the row failed
    unknown: frozenset[int]  # the gold labels that are none of the choices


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
        self._meant = lru_cache(_REMEMBERED, typed=True)(self._choices_meant)

    def _number(self, value: Any, is_a_choice: bool = False) -> int:
        key: str | bytes = as_text(value) if is_a_choice else comparable(value)
        if len(key) > _LONGEST_NAME:
            key = hashlib.sha256(ascii(key).encode()).digest()
        number = self._numbers.setdefault((is_a_choice, key), len(self.names))
        if number == len(self.names):
            is_whole = isinstance(value, float) and value.is_integer()
            name = as_text(int(value) if is_whole else value).strip()[:_LONGEST_NAME]
            self.names.append(name.encode(errors="replace").decode())  # JSON may hold half a pair
        return number

    def _choices(self, row_choices: str | None) -> tuple[Any, ...]:
        listed = unpacked(row_choices)
        return tuple(map(as_text, listed)) if isinstance(listed, dict | list) else ()

    def _choices_meant(self, cell: Any, row_choices: str | None) -> list[Any]:
        return choices_meant(cell, self._target.choices or self._choices(row_choices))

    def _verdict(self, output: str | None, cell: Any, row_choices: str | None) -> Verdict | None:
        """Lists and objects come as JSON text. None if the cell holds no label."""
        target = self._target
        answer = _field(parse_json(output), target.path) if target.is_json else output
        if target.path and isinstance(whole := unpacked(cell), dict) and target.path[0] in whole:
            cell = _field(whole, target.path)
        if is_blank(cell):
            return None
        answers = [answer]
        if target.is_set:
            answers = answer if isinstance(answer, list) else []
        if target.choices or self._choices(row_choices):
            verdict = self._among_choices(answers, cell, row_choices)
        else:
            verdict = self._among_free_answers(answers, cell)
        return verdict._replace(answer=None) if verdict and output is None else verdict

    def _among_choices(
        self, answers: list[Any], cell: Any, row_choices: str | None
    ) -> Verdict | None:
        def meant(value: Any) -> list[Any]:
            return self._meant(hashable(value), row_choices)

        if isinstance(cell, str) and cell.strip() in _MISSING_VALUES and not meant(cell):
            return None
        values = [cell]
        if self._target.is_set:
            values = members(cell, lambda text: bool(meant(text)), has_choices=True)
        elif not meant(cell) and isinstance(listed := unpacked(cell), list) and len(listed) == 1:
            values = listed
        known = [meant(value)[0] for value in values if len(meant(value)) == 1]
        unknown = frozenset(self._number(value) for value in values if len(meant(value)) != 1)
        gold = unknown | {self._number(choice, is_a_choice=True) for choice in known}
        return Verdict(gold, frozenset(self._number(a, is_a_choice=True) for a in answers), unknown)

    def _among_free_answers(self, answers: list[Any], cell: Any) -> Verdict:
        if self._target.is_set:
            given = set(map(comparable, answers))
            values = members(cell, lambda text: comparable(text) in given, has_choices=False)
        else:
            values = [unpacked(cell) if self._target.is_json else cell]
            if is_same(answers[0], cell):
                answers = values
        gold = frozenset(map(self._number, values))  # first, so that labels are spelled as there
        return Verdict(gold, frozenset(map(self._number, answers)), frozenset())

    def spelled(self, numbers: frozenset[int]) -> str | list[str]:
        names = [self.names[number] for number in sorted(numbers)]
        return names if self._target.is_set else names[0]


def _field(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def hashable(value: Any) -> Any:
    return as_text(value) if isinstance(value, dict | list) else value
