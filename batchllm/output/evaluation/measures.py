"""Cohen's kappa, precision, recall and the confusion matrix. What is undefined is None."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from batchllm.output.evaluation.labels import Labels, Verdict

_MOST_LABELS = 1000
# The matrix's rows and columns that are no label.
_OTHER, _NOTHING, _FAILED = -1, -2, -3
_SPECIAL = {_OTHER: "(other)", _NOTHING: "(none)", _FAILED: "(failed)"}


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def kappa(
    agreed: int, count: int, first: Mapping[Any, int], second: Mapping[Any, int]
) -> float | None:
    """`first` and `second` say how often each side gave each label."""
    by_chance = sum(times * second.get(label, 0) for label, times in first.items())
    return share(agreed * count - by_chance, count * count - by_chance)


class Measures:
    def __init__(self, verdicts: Counter[Verdict], labels: Labels, is_set: bool) -> None:
        self._verdicts, self._labels, self._is_set = verdicts, labels, is_set
        self.scored, self.right = verdicts.total(), 0
        self.gold, self.answered, self._hits = Counter[int](), Counter[int](), Counter[int]()
        for (gold, answer, _), count in verdicts.items():
            self.right += count if gold == answer else 0
            self.gold.update(dict.fromkeys(gold, count))
            if answer:
                self.answered.update(dict.fromkeys(answer, count))
                self._hits.update(dict.fromkeys(set(gold) & set(answer), count))
        self.occurring = list(self.gold | self.answered)

    def macro_f1(self) -> float | None:
        return fmean(map(self._f1, self.occurring)) if self.occurring else None

    def micro_f1(self) -> float | None:
        return share(2 * self._hits.total(), self.gold.total() + self.answered.total())

    def kappa(self) -> float | None:
        if not self._is_set:
            return kappa(self.right, self.scored, self.gold, self.answered)
        defined = [each for each in map(self._label_kappa, self.occurring) if each is not None]
        return fmean(defined) if defined else None

    def _f1(self, label: int) -> float:
        return 2 * self._hits[label] / (self.gold[label] + self.answered[label])

    def _label_kappa(self, label: int) -> float | None:
        """Of whether this label is given or not."""
        count, gold, answered = self.scored, self.gold[label], self.answered[label]
        agreed = count - gold - answered + 2 * self._hits[label]
        sides = ({True: times, False: count - times} for times in (gold, answered))
        return kappa(agreed, count, *sides)

    def _commonest(self, most: int) -> list[int]:
        """In the order of the choices, so that a scale's neighbours stay side by side."""
        ranked = sorted(self.occurring, key=lambda n: (-self.gold[n] - self.answered[n], n))
        return sorted(ranked[:most], key=lambda n: min(n, self._labels.declared))

    def by_label(self, most: int | None) -> list[dict[str, Any]]:
        return [
            {
                "label": self._labels.names[label],
                "support": self.gold[label],
                "predicted": self.answered[label],
                "right": self._hits[label],
                "precision": share(self._hits[label], self.answered[label]),
                "recall": share(self._hits[label], self.gold[label]),
                "f1": self._f1(label),
                "kappa": self._label_kappa(label),
            }
            for label in self._commonest(most or _MOST_LABELS)
        ]

    def confusion(self, most: int) -> dict[str, Any]:
        """A row for each gold label, and a column for each answer."""
        shown = self._commonest(most)
        is_named = {*shown, *_SPECIAL}
        cells = Counter[tuple[int, int]]()
        for verdict, count in self._verdicts.items():
            for pair in _cells_of(verdict):
                row, column = (label if label in is_named else _OTHER for label in pair)
                cells[row, column] += count
        rows = [*shown, *(n for n in _SPECIAL if any(row == n for row, _ in cells))]
        columns = [*shown, *(n for n in _SPECIAL if any(column == n for _, column in cells))]
        names = {label: self._labels.names[label] for label in shown} | _SPECIAL
        return {
            "labels": len(shown),  # so many come first on both sides
            "gold": [names[row] for row in rows],
            "answers": [names[column] for column in columns],
            "counts": [[cells[row, column] for column in columns] for row in rows],
        }


def _cells_of(verdict: Verdict) -> Iterator[tuple[int, int]]:
    if verdict.answer is None:
        yield from ((label, _FAILED) for label in verdict.gold)
        return
    gold, answer = set(verdict.gold), set(verdict.answer)
    yield from ((label, label) for label in gold & answer)
    missed, added = gold - answer, answer - gold
    if len(missed) == len(added) == 1:
        yield min(missed), min(added)
    else:  # in a set, nothing says which label took the place of which
        yield from ((label, _NOTHING) for label in missed)
        yield from ((_NOTHING, label) for label in added)
