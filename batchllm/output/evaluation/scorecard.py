"""One model's answers to one target: counted table by table, and then summed up."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchllm.arrow_rows import rows_of
from batchllm.output.evaluation.cells import is_blank, unpacked
from batchllm.output.evaluation.labels import Labels, Verdict, hashable
from batchllm.output.evaluation.measures import Measures, share
from batchllm.output.evaluation.mistakes import Mistake, Mistakes
from batchllm.output.evaluation.targets import Target
from batchllm.output.evaluation.uncertainty import Kinds, accuracy_interval, kinds_of
from batchllm.output.results import Results
from batchllm.pipeline.request_files import Kind
from batchllm.pipeline.selection import Selection
from batchllm.records import Row

_THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_UNKNOWN_LABELS_SHOWN = 20
_MOST_IN_A_MATRIX = 200


class RowScores(NamedTuple):
    """For the input rows with a scored answer, in order."""

    numbers: NDArray[np.int64]
    right: NDArray[np.int64]
    scored: NDArray[np.int64]


class Scorecard:
    def __init__(self, selection: Selection, target: Target, labels: Labels, model: str) -> None:
        self.target, self.model, self._labels = target, model, labels
        job = selection.job
        task = next(t for t in job.tasks if t.name == model and t.step is target.step)
        own = next((step.model for step in job.spec.steps if step.name == target.step.name), None)
        self._step_model = (own.name or Path(own.source).name) if own else None
        self._requests = selection.table(task)
        self._verdicts, self._row_kinds = Counter[Verdict](), Kinds()
        self._mistakes = Mistakes()
        self._seen = self._skipped = self._unlabelled = self._misaligned = self._cut_off = 0
        # For each threshold, the answers at or above it, and the right ones among them.
        self._confident = np.zeros((2, len(_THRESHOLDS)), np.int64)

    @property
    def name(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "step": self.target.step.name,
            "field": ".".join(self.target.path) or None,
            "step_model": self._step_model,
        }

    def add(self, results: Results, table: pa.Table, numbers: Any, shown: list[str]) -> RowScores:
        """`numbers` are the input rows behind the table's. `shown` are columns for the mistakes."""
        places = np.flatnonzero(np.asarray(pc.equal(table["model"], self.model)))
        columns = self._columns(results)
        own = pa.table({key: table[name] for key, name in columns.items()}).take(places)
        self._seen += len(own)
        verdicts, rows, are_right, confidences, mistakes = [], [], [], [], []
        entries = zip(places.tolist(), numbers[places].tolist(), rows_of([own]), strict=True)
        for at, number, entry in entries:
            for verdict in self._judged(entry, number):
                is_right, confidence = verdict.gold == verdict.answer, entry.get("confidence")
                if verdict.answer is None:
                    confidence = None
                elif not is_right:
                    mistakes.append(Mistake(confidence, verdict, number, at))
                verdicts.append(verdict)
                rows.append(number)
                are_right.append(is_right)
                confidences.append(confidence)
        self._verdicts.update(verdicts)
        origin = ["source_file", "source_row", *(["item_index"] if results.has_items else [])]
        self._mistakes.add(mistakes, table.select([*origin, *shown]))

        right = np.array(are_right, bool)
        above = np.array(confidences, np.float64)[:, None] >= _THRESHOLDS  # None is never above
        self._confident += [above.sum(0), above[right].sum(0)]
        distinct, which = np.unique(np.array(rows, np.int64), return_inverse=True)
        scores = RowScores(
            distinct, np.bincount(which[right], minlength=len(distinct)), np.bincount(which)
        )
        self._row_kinds += kinds_of(scores.right, scores.scored)
        return scores

    def _columns(self, results: Results) -> dict[str, str]:
        target, step = self.target, self.target.step.name
        prefix = f"{step}_" if step else ""
        ours = set(results.schema.names) - set(results.input_names.values())
        columns = {
            "gold": results.input_names[target.column],
            "reason": f"{prefix}finish_reason",
            # The text, since `parsed` cannot give every value its own type.
            "output": f"{prefix}output" if f"{prefix}output" in ours else str(step),
        }
        if f"{prefix}confidence" in ours:
            columns["confidence"] = f"{prefix}confidence"
        if target.choices_column:
            columns["choices"] = results.input_names[target.choices_column]
        if results.has_items:
            columns |= {"item_index": "item_index", "sample": "sample"}
        return columns

    def _judged(self, entry: Row, number: int) -> list[Verdict]:
        """Counts the answers that get no verdict."""
        if is_blank(entry["gold"]):
            self._unlabelled += 1
            return []
        if entry["reason"] == "skipped":
            self._skipped += 1
            return []
        output = None if entry["reason"] == "error" else entry["output"] or ""
        cells = self._item_cells(entry, number) if "item_index" in entry else [entry["gold"]]
        verdicts = []
        for cell in cells:
            if verdict := self._labels.verdict(
                output, hashable(cell), hashable(entry.get("choices"))
            ):
                verdicts.append(verdict)
                self._cut_off += entry["reason"] == "length"
            else:
                self._unlabelled += 1
        return verdicts

    def _item_cells(self, entry: Row, number: int) -> list[Any]:
        """A gold cell holds a label for each item, or one for all of them."""
        listed = unpacked(entry["gold"])
        if not isinstance(listed, list) or not listed:
            return [entry["gold"]]
        is_one_answer = not any(isinstance(each, list) for each in listed)
        if self.target.is_list and is_one_answer:
            return [entry["gold"]]
        if entry["item_index"] is None:  # the row failed before it had items
            return listed
        cell = number * self._requests.samples + entry["sample"]
        if len(self._requests.entries_of(range(cell, cell + 1))) != len(listed):
            self._misaligned += 1
            return [None]
        return [listed[entry["item_index"]]]

    def summary(self, most_labels: int | None) -> dict[str, Any]:
        measures = Measures(self._verdicts, self._labels, self.target.is_set)
        scored, right = measures.scored, measures.right
        failed = sum(count for verdict, count in self._verdicts.items() if verdict.answer is None)
        pending = (
            self._requests.size - int(self._requests.of_kind(Kind.NO_ITEMS).sum()) - self._seen
        )
        unknown = Counter[int]()
        for verdict, count in self._verdicts.items():
            unknown.update(dict.fromkeys(verdict.unknown, count))
        return {
            **self.name,
            "gold": self.target.column,
            "is_set": self.target.is_set,
            "has_choices": bool(self.target.choices or self.target.choices_column),
            "accuracy": share(right, scored),
            "accuracy_interval": accuracy_interval(self._row_kinds),
            "accuracy_without_failed": share(right, scored - failed),
            "macro_f1": measures.macro_f1(),
            "micro_f1": measures.micro_f1(),
            "kappa": measures.kappa(),
            "total": scored + self._skipped + self._unlabelled + pending,
            "scored": scored,
            "right": right,
            "failed": failed,
            "skipped": self._skipped,
            "unlabelled": self._unlabelled,
            "pending": pending,
            "input_rows": self._row_kinds.total(),
            "cut_off": self._cut_off,
            "misaligned": self._misaligned,
            "unknown_gold": sum(n for verdict, n in self._verdicts.items() if verdict.unknown),
            "unknown_gold_labels": [
                {"label": self._labels.names[label], "count": count}
                for label, count in unknown.most_common(_UNKNOWN_LABELS_SHOWN)
            ],
            "label_count": len(measures.occurring),
            "gold_label_count": len(measures.gold),
            "answer_label_count": len(measures.answered),
            "labels": measures.by_label(most_labels),
            "confusion": measures.confusion(most_labels or _MOST_IN_A_MATRIX),
            "confidence": self._by_confidence(scored),
            "mistakes": [self._described(*pair) for pair in self._mistakes.worst(self._verdicts)],
        }

    def _by_confidence(self, scored: int) -> list[dict[str, Any]]:
        if not self._confident.any():
            return []
        return [
            {
                "threshold": threshold,
                "count": count,
                "share": count / scored,
                "right": right,
                "accuracy": share(right, count),
            }
            for threshold, count, right in zip(_THRESHOLDS, *self._confident.tolist(), strict=True)
        ]

    def _described(self, mistake: Mistake, row: dict[str, Any]) -> dict[str, Any]:
        inputs = dict(row)
        origin = {name: inputs.pop(name) for name in ("source_file", "source_row")}
        has_items = bool(self.target.step.each or self._requests.has_items)
        return {
            **origin,
            "item_index": inputs.pop("item_index", None) if has_items else None,
            "gold": self._labels.spelled(mistake.verdict.gold),
            "answer": self._labels.spelled(mistake.verdict.answer or ()),
            "confidence": mistake.confidence,
            "inputs": inputs,
        }
