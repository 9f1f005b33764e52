"""Reads the results, and gives the data of `eval --json`."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from batchllm.errors import UnusableError
from batchllm.job.tasks import Job
from batchllm.output.evaluation import uncertainty
from batchllm.output.evaluation.labels import Labels
from batchllm.output.evaluation.notes import notes_on
from batchllm.output.evaluation.scorecard import RowScores, Scorecard
from batchllm.output.evaluation.targets import find_targets
from batchllm.output.results import Results
from batchllm.pipeline.selection import Selection

_INPUT_COLUMNS_SHOWN = 4
Pair = tuple[Scorecard, Scorecard]


def shown_columns(job: Job, inputs: Sequence[str]) -> list[str]:
    """The input columns that stand for a row. None is one that `keep` leaves out."""
    kept = [name for name in inputs if job.spec.keep is None or name in job.spec.keep]
    return ([name for name in job.columns if name in kept] or kept)[:_INPUT_COLUMNS_SHOWN]


def evaluate(selection: Selection, gold: Sequence[str], most_labels: int | None) -> dict[str, Any]:
    """`most_labels` shortens the tables of labels, and changes no figure."""
    targets, notes = find_targets(selection, gold)
    cards = []
    for target in targets:
        labels = Labels(target)
        cards += [Scorecard(selection, target, labels, name) for name in selection.job.model_names]
    pairs = {pair: uncertainty.Kinds() for pair in combinations(cards, 2) if _are_rivals(*pair)}
    _count(selection, cards, pairs)

    results = [card.summary(most_labels) for card in cards]
    for result in results:
        result["notes"] = list(notes_on(result))
    for column in dict.fromkeys(target.column for target in targets):
        own = [result for result in results if result["gold"] == column]
        is_unlabelled = all(r["unlabelled"] + r["pending"] == r["total"] for r in own)
        if is_unlabelled and any(r["unlabelled"] > r["misaligned"] for r in own):
            raise UnusableError(
                f"--gold: no row that the model has answered has a value in '{column}'. "
                "See `batchllm status`."
            )
    return {
        "results": results,
        "comparisons": _comparisons(pairs),
        "notes": notes,
        "bootstrap": {
            "level": uncertainty.LEVEL,
            "resamples": uncertainty.RESAMPLES,
            "seed": uncertainty.SEED,
        },
    }


def _are_rivals(first: Scorecard, second: Scorecard) -> bool:
    """Two models at one step, or two steps of one model."""
    if first.target.column != second.target.column:
        return False
    return first.target is second.target or first.model == second.model


def _count(
    selection: Selection, cards: list[Scorecard], pairs: dict[Pair, uncertainty.Kinds]
) -> None:
    # Only one step's items can have rows of their own, so each such step has its own join.
    by_join: dict[str | None, list[Scorecard]] = {}
    for card in cards:
        step = card.target.step
        by_join.setdefault(step.name if step.each else None, []).append(card)
    waiting: dict[Scorecard, list[RowScores]] = {card: [] for card in cards}
    for exploded, own in by_join.items():
        results = Results(selection, exploded)
        names = shown_columns(selection.job, list(results.input_names))
        shown = [results.input_names[name] for name in names]
        for table, numbers in results.numbered():
            for card in own:
                waiting[card].append(card.add(results, table, numbers, shown))
            if len(by_join) == 1:
                _pair_up(waiting, pairs)
    _pair_up(waiting, pairs)


def _pair_up(
    waiting: dict[Scorecard, list[RowScores]], pairs: dict[Pair, uncertainty.Kinds]
) -> None:
    scores = {
        card: RowScores(*map(np.concatenate, zip(*parts, strict=True)))
        for card, parts in waiting.items()
        if parts
    }
    for parts in waiting.values():
        parts.clear()
    for pair, kinds in pairs.items():
        if all(card in scores for card in pair):
            first, second = (scores[card] for card in pair)
            _, left, right = np.intersect1d(first.numbers, second.numbers, True, True)
            kinds += uncertainty.kinds_of(
                first.right[left], first.scored[left], second.right[right], second.scored[right]
            )


def _comparisons(pairs: dict[Pair, uncertainty.Kinds]) -> list[dict[str, Any]]:
    by_column: dict[str, list[dict[str, Any]]] = {}
    for (first, second), kinds in pairs.items():
        if kinds:
            column = first.target.column
            sides = {"gold": column, "first": first.name, "second": second.name}
            by_column.setdefault(column, []).append(sides | uncertainty.paired_test(kinds))
    for tests in by_column.values():
        adjusted = uncertainty.holm([test["p_value"] for test in tests])
        for test, p_value in zip(tests, adjusted, strict=True):
            test |= {"p_holm": p_value, "significant": p_value < round(1 - uncertainty.LEVEL, 9)}
    return [test for tests in by_column.values() for test in tests]
