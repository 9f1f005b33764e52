"""What a reader must know before quoting a result's figures."""

from collections.abc import Iterator
from typing import Any

_LABELS_NAMED = 8


def notes_on(result: dict[str, Any]) -> Iterator[str]:
    scored, failed = result["scored"], result["failed"]

    def some(count: int) -> str:
        return f"{count:,} of the {scored:,} scored answers"

    if result["unknown_gold"]:
        labels = result["unknown_gold_labels"]
        listed = ", ".join(f"{e['label'][:60]!r} ({e['count']:,})" for e in labels[:_LABELS_NAMED])
        yield (
            f"For {some(result['unknown_gold'])}, the gold label is none of the choices, so the "
            f"answer counts as wrong: {listed}{', and more' if labels[_LABELS_NAMED:] else ''}. "
            "Correct or clear those cells, or add the labels to the choices."
        )
    if result["misaligned"]:
        yield (
            f"The gold cell lists more or fewer labels than its row has items, for "
            f"{result['misaligned']:,} of the items. Those count as unlabelled."
        )
    if failed:
        rest = result["accuracy_without_failed"]
        without = "" if rest is None else f" Without them, the accuracy is {rest:.1%}."
        yield f"Failures count as wrong: {some(failed)}.{without}"
    if result["cut_off"]:
        yield f"`max_tokens` cut off {some(result['cut_off'])}."
    if result["pending"]:
        yield (
            f"Still pending: {result['pending']:,} of {result['total']:,}. The answered rows are "
            "no random sample, so finish the run before you quote these figures."
        )
    if scored > result["input_rows"]:
        yield (
            f"The {scored:,} answers are samples or items of {result['input_rows']:,} of the "
            "input's rows. Intervals and tests resample whole rows."
        )
    if scored > 1 and not result["is_set"]:
        if result["gold_label_count"] == 1:
            yield "All gold labels are the same, so kappa says nothing."
        elif result["answer_label_count"] == 1:
            yield "The model always gives the same label, which is no better than chance."
    strays = result["label_count"] - result["gold_label_count"]
    if strays and not result["has_choices"]:
        yield (
            f"Different answers that no gold cell has: {strays:,}. Macro F1 counts each as a "
            "label with an F1 of 0. `choices` holds a model to your labels."
        )
