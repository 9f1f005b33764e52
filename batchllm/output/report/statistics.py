"""What the report says about the results, gathered in one pass and in flat memory."""

import random
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, groupby, repeat
from operator import itemgetter
from typing import Any

from batchllm.arrow_rows import rows_of
from batchllm.errors import UnusableError
from batchllm.inputs.headers import folded
from batchllm.job import cells
from batchllm.output.results import Results
from batchllm.records import Row
from batchllm.texts import as_text, parse_json

_SAMPLE_ROWS = 12
_MAX_LABELS = 200  # with more distinct answers, they are not labels
_SKIPPED_COLUMNS = ("logprobs", "scores")


@dataclass
class Share:
    hits: int = 0
    count: int = 0

    def add(self, hit: bool) -> None:
        self.hits += hit
        self.count += 1

    def __str__(self) -> str:
        return f"{self.hits / self.count:.1%} ({self.hits:,} of {self.count:,})"


@dataclass
class StepStatistics:
    """The dictionaries are by model."""

    lengths: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    labels: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    has_labels: bool = True
    prompt_tokens: Counter[str] = field(default_factory=Counter)
    cached_tokens: Counter[str] = field(default_factory=Counter)
    accuracy: dict[str, Share] = field(default_factory=lambda: defaultdict(Share))
    agreement: dict[tuple[str, str], Share] = field(default_factory=lambda: defaultdict(Share))


def _comparable(value: Any) -> str:
    return as_text(value).strip().rstrip(".").casefold()


def _is_right(answer: Any, gold: Any, column: str) -> bool:
    """A cell holds one field of a JSON answer, or the whole of it."""
    if isinstance(answer, dict | list) and isinstance(gold, str):
        whole = parse_json(gold)
        gold = whole if isinstance(whole, dict | list) else gold
    if isinstance(answer, dict) and not isinstance(gold, dict):
        named = [name for name in answer if folded(name) == folded(column)]
        if len(answer) > 1 and not named:
            raise UnusableError(
                f"--gold: the answers have several fields ({', '.join(answer)}), and '{column}' "
                "holds no JSON object. Give the column the name of the field that it is for."
            )
        return _is_right(answer[(named or list(answer))[0]], gold, column)
    if isinstance(answer, dict):
        return all(_is_right(answer.get(key), gold.get(key), column) for key in answer | gold)
    if isinstance(answer, list) and isinstance(gold, list):
        return len(answer) == len(gold) and all(map(_is_right, answer, gold, repeat(column)))
    with suppress(ValueError):  # a number that cannot be read is not the same one
        return _comparable(answer) == _comparable(gold) or cells.equal(answer, gold)
    return False


class Statistics:
    def __init__(self, results: Results, gold: str | None) -> None:
        self.steps = {step: StepStatistics() for step in results.main_columns}
        self.samples: list[tuple[int, list[Row]]] = []  # a few input rows, each with its results
        self._columns, self._gold = results.main_columns, gold
        chance, seen = random.Random(0), 0
        unread = [n for n in results.schema.names if n.endswith(_SKIPPED_COLUMNS)]
        unread = [name for name in unread if name not in results.input_names.values()]
        for table, numbers in results.numbered():
            numbered = zip(numbers.tolist(), rows_of([table.drop_columns(unread)]), strict=True)
            for number, pairs in groupby(numbered, itemgetter(0)):
                rows = [row for _, row in pairs]
                for step, statistics in self.steps.items():
                    self._count(statistics, step, rows)
                seen += 1
                if len(self.samples) < _SAMPLE_ROWS:
                    self.samples.append((number, rows))
                elif (slot := chance.randrange(seen)) < _SAMPLE_ROWS:
                    self.samples[slot] = (number, rows)
        self.samples.sort(key=itemgetter(0))

    def _count(self, statistics: StepStatistics, step: str | None, rows: list[Row]) -> None:
        prefix = f"{step}_" if step else ""
        first_answers: dict[str, str] = {}
        for row in rows:
            model, answer = row["model"], row[self._columns[step]]
            reason = row[f"{prefix}finish_reason"]
            # With steps, the gold column is compared with the last one. A failed row is wrong.
            gold = row[self._gold] if self._gold and step == list(self.steps)[-1] else None
            if gold not in (None, "") and reason != "skipped":
                is_right = reason != "error" and _is_right(answer, gold, str(self._gold))
                statistics.accuracy[model].add(is_right)
            if reason not in ("stop", "length"):
                continue
            statistics.prompt_tokens[model] += row[f"{prefix}prompt_tokens"]
            statistics.cached_tokens[model] += row[f"{prefix}cached_tokens"]
            if tokens := row[f"{prefix}output_tokens"]:
                statistics.lengths[model][tokens] += 1
            if isinstance(answer, list) and not tokens:  # an embedding, or no items
                continue
            first_answers.setdefault(model, _comparable(answer))
            if statistics.has_labels and isinstance(answer, str):
                statistics.labels[model][answer] += 1
                statistics.has_labels = len(statistics.labels[model]) <= _MAX_LABELS
        for first, second in combinations(first_answers, 2):
            statistics.agreement[first, second].add(first_answers[first] == first_answers[second])
