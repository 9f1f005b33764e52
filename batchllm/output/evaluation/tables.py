"""An evaluation's figures as tables of text, alike in the terminal and in the report."""

from typing import Any

Data = dict[str, Any]
Table = list[list[str]]  # the first row is the header

MOST_LABELS = 20
_COUNTS = ("total", "scored", "failed", "skipped", "unlabelled", "pending")
COUNTS_EXPLAINED = (
    "Figures are over the scored answers, among which the failed ones count as wrong. "
    "Scored, skipped, unlabelled and pending add up to the total."
)
COMPARISONS_EXPLAINED = (
    "Each pair is tested on the input rows that both have. The verdict is at the 5% level, "
    "with p adjusted by Holm's method for the number of pairs."
)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def decimal(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.3f}"


def name_of(side: Data) -> str:
    place = ".".join(filter(None, [side["step"], side["field"]]))
    own_model = f" ({side['step_model']})" if side["step_model"] else ""
    return f"{side['model']} / {place}{own_model}" if place else str(side["model"])


def by_gold_column(evaluation: Data) -> dict[str, tuple[list[Data], list[Data]]]:
    """Each column's results and comparisons."""
    results, comparisons = evaluation["results"], evaluation["comparisons"]
    return {
        column: (
            [result for result in results if result["gold"] == column],
            [comparison for comparison in comparisons if comparison["gold"] == column],
        )
        for column in dict.fromkeys(result["gold"] for result in results)
    }


def figures(results: list[Data]) -> Table:
    rows = [["", "accuracy", "95% interval", "macro F1", "kappa"]]
    for result in results:
        if not result["scored"]:
            rows.append([name_of(result), "-", "-", "-", "-"])
            continue
        accuracy = f"{percent(result['accuracy'])} ({result['right']:,} of {result['scored']:,})"
        interval = " to ".join(map(percent, result["accuracy_interval"]))
        measures = (decimal(result["macro_f1"]), decimal(result["kappa"]))
        rows.append([name_of(result), accuracy, interval, *measures])
    return rows


def counts(results: list[Data]) -> Table:
    rows = [[name_of(result), *(f"{result[name]:,}" for name in _COUNTS)] for result in results]
    return [["", *_COUNTS], *rows]


def verdict(comparison: Data) -> str:
    first, second = name_of(comparison["first"]), name_of(comparison["second"])
    shares = [comparison["first_accuracy"], comparison["second_accuracy"]]
    interval, difference = comparison["difference_interval"], comparison["difference"]
    if difference < 0:
        first, second, shares = second, first, shares[::-1]
        interval = interval and [-interval[1], -interval[0]]
    if comparison["significant"]:
        finding = f"{first} beats {second} by more than noise"
    elif comparison["first_better"] or comparison["second_better"]:
        finding = f"The difference between {first} and {second} could be noise"
    else:
        finding = f"{first} and {second} are right on the same rows"
    gap = f"{100 * abs(difference):.1f} points"
    if interval:
        gap += f", 95% interval {100 * interval[0]:z.1f} to {100 * interval[1]:z.1f}"
    p_value = comparison["p_holm"]
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    return (
        f"{finding}: {percent(shares[0])} against {percent(shares[1])}, n = {comparison['rows']:,} "
        f"({gap}; {comparison['test']} test, {p_text})."
    )


def labels(result: Data) -> Table:
    rows = [["label", "in gold", "answered", "right", "precision", "recall", "F1", "kappa"]]
    for each in result["labels"]:
        numbers = (f"{each[name]:,}" for name in ("support", "predicted", "right"))
        shares = (percent(each["precision"]), percent(each["recall"]))
        rows.append([each["label"], *numbers, *shares, decimal(each["f1"]), decimal(each["kappa"])])
    if left_out := result["label_count"] - len(result["labels"]):
        rows.append([f"... and {left_out:,} more", *[""] * 7])
    return rows


def confidence(result: Data) -> Table:
    rows = [["confidence", "answers", "of the scored", "right", "accuracy"]]
    steps = result["confidence"]
    for step, higher in zip(steps, [*steps[1:], None], strict=False):
        if higher and higher["count"] == steps[0]["count"]:  # the next line says the same, and more
            continue
        count, right = f"{step['count']:,}", f"{step['right']:,}"
        shares = percent(step["share"]), percent(step["accuracy"])
        rows.append([f">= {step['threshold']:.2f}", count, shares[0], right, shares[1]])
        if not step["count"]:
            break
    return rows


def mistakes(result: Data, with_inputs: bool) -> Table:
    def spelled(label: str | list[str]) -> str:
        return label if isinstance(label, str) else "; ".join(label) or "(none)"

    found = result["mistakes"]
    inputs = [name for name in found[0]["inputs"] if with_inputs and name != result["gold"]]
    is_rated = found[0]["confidence"] is not None
    rows = [["row", *inputs, "gold", "answer", *(["confidence"] if is_rated else [])]]
    for each in found:
        item = "" if each["item_index"] is None else f", item {each['item_index']}"
        values = (each["inputs"][name] for name in inputs)
        rows.append(
            [
                f"{each['source_file']}:{each['source_row']}{item}",
                *("" if value is None else str(value) for value in values),
                spelled(each["gold"]),
                spelled(each["answer"]),
                *([decimal(each["confidence"])] if is_rated else []),
            ]
        )
    return rows
