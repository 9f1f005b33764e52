"""What the report says about the results, gathered in one pass and in flat memory."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import combinations, groupby
from operator import itemgetter

from batchllm.arrow_rows import rows_of
from batchllm.output.evaluation.cells import comparable
from batchllm.output.evaluation.measures import kappa
from batchllm.output.evaluation.tables import decimal
from batchllm.output.results import Results
from batchllm.records import Row

_SAMPLE_ROWS = 12
_MAX_LABELS = 200  # with more distinct answers, they are not labels
_SKIPPED_COLUMNS = ("logprobs", "scores")


class Agreement:
    """Of two models, on the rows that both have answered."""

    def __init__(self) -> None:
        self._agreed = self._count = 0
        self._labels: tuple[Counter[str], ...] = (Counter(), Counter())

    def add(self, first: str, second: str) -> None:
        self._agreed += first == second
        self._count += 1
        if self._labels:
            self._labels[0][first] += 1
            self._labels[1][second] += 1
            if max(map(len, self._labels)) > _MAX_LABELS:
                self._labels = ()

    @property
    def share(self) -> str:
        return f"{self._agreed / self._count:.1%} ({self._agreed:,} of {self._count:,})"

    @property
    def kappa(self) -> str:
        if not self._labels:
            return "none, as the answers are no labels"
        figure = decimal(kappa(self._agreed, self._count, *self._labels))
        constant = sum(len(counts) == 1 for counts in self._labels)
        if not constant:
            return figure
        who = "each model" if constant == 2 else "one model"
        return f"{figure}: {who} always gives one answer, so the agreement says nothing"


@dataclass
class StepStatistics:
    """The dictionaries are by model."""

    lengths: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    labels: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    has_labels: bool = True
    prompt_tokens: Counter[str] = field(default_factory=Counter)
    cached_tokens: Counter[str] = field(default_factory=Counter)
    agreement: dict[tuple[str, str], Agreement] = field(
        default_factory=lambda: defaultdict(Agreement)
    )


class Statistics:
    def __init__(self, results: Results) -> None:
        self.steps = {step: StepStatistics() for step in results.main_columns}
        self.samples: list[tuple[int, list[Row]]] = []  # a few input rows, each with its results
        self._columns = results.main_columns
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
        first_answers: dict[str, object] = {}
        for row in rows:
            model, answer = row["model"], row[self._columns[step]]
            reason = row[f"{prefix}finish_reason"]
            if reason not in ("stop", "length"):
                continue
            statistics.prompt_tokens[model] += row[f"{prefix}prompt_tokens"]
            statistics.cached_tokens[model] += row[f"{prefix}cached_tokens"]
            if tokens := row[f"{prefix}output_tokens"]:
                statistics.lengths[model][tokens] += 1
            if isinstance(answer, list) and not tokens:  # an embedding, or no items
                continue
            first_answers.setdefault(model, answer)
            if statistics.has_labels and isinstance(answer, str):
                statistics.labels[model][answer] += 1
                statistics.has_labels = len(statistics.labels[model]) <= _MAX_LABELS
        if len(first_answers) > 1:
            texts = {model: comparable(answer) for model, answer in first_answers.items()}
            for first, second in combinations(texts, 2):
                statistics.agreement[first, second].add(texts[first], texts[second])
