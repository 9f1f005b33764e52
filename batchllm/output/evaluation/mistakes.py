"""The worst mistakes: those made with the most confidence, or else the commonest."""

import heapq
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.output.evaluation.labels import Verdict
from batchllm.texts import as_text

_SHOWN = 20
_EXAMPLES_OF_A_KIND = 3
_MOST_KINDS = 1000
_LONGEST_TEXT = 400


class Mistake(NamedTuple):
    confidence: float | None
    verdict: Verdict
    row: int  # the input row's number
    at: int  # its place in the current table


class Mistakes:
    def __init__(self) -> None:
        self._surest: list[tuple[Mistake, dict[str, Any]]] = []
        self._by_kind: dict[Verdict, list[tuple[Mistake, dict[str, Any]]]] = defaultdict(list)

    def add(self, found: list[Mistake], shown: pa.Table) -> None:
        """`shown` has the columns to remember of a mistake's row."""
        # A row's samples often make the same mistake.
        found = list({(m.row, m.verdict): m for m in reversed(found)}.values())[::-1]
        rated = [mistake for mistake in found if mistake.confidence is not None]
        self._surest += [(m, _row(shown, m.at)) for m in heapq.nsmallest(_SHOWN, rated, key=_rank)]
        self._surest = sorted(self._surest, key=lambda pair: _rank(pair[0]))[:_SHOWN]
        for mistake in () if self._surest else found:
            if mistake.verdict in self._by_kind or len(self._by_kind) < _MOST_KINDS:
                examples = self._by_kind[mistake.verdict]
                if len(examples) < _EXAMPLES_OF_A_KIND:
                    examples.append((mistake, _row(shown, mistake.at)))

    def worst(self, verdicts: Counter[Verdict]) -> list[tuple[Mistake, dict[str, Any]]]:
        kinds = sorted(self._by_kind, key=lambda verdict: -verdicts[verdict])
        return self._surest or [pair for kind in kinds for pair in self._by_kind[kind]][:_SHOWN]


def _rank(mistake: Mistake) -> tuple[float, int]:
    return -(mistake.confidence or 0), mistake.row


def _row(table: pa.Table, at: int) -> dict[str, Any]:
    def shortened(value: Any) -> Any:
        if value is None or type(value) is int:
            return value
        text = as_text(value)
        return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."

    return {name: shortened(value) for name, value in next(rows_of([table.slice(at, 1)])).items()}
