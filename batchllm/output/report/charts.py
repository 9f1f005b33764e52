"""The report's charts, as inline SVG."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

_STYLE = {
    "svg.fonttype": "none",  # the browser has fonts for every script
    "text.parse_math": False,  # a label may hold dollar signs
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_TOP_LABELS = 15
_LONGEST_TICK = 36
_CHARACTER_INCHES = 0.075

Series = Mapping[str, tuple[list[float], list[float]]]


@contextmanager
def _drawing(
    svg: io.StringIO, x: str, y: str, height: float = 2.6, width: float = 5.4
) -> Iterator[Any]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height))
        axes = figure.subplots()
        axes.set(xlabel=x, ylabel=y)
        yield axes
        if len(axes.get_legend_handles_labels()[1]) > 1:
            figure.legend(loc="outside lower center", ncols=2)
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )


def _inline(svg: io.StringIO) -> Markup:
    """Matplotlib has escaped the labels."""
    text = svg.getvalue()
    return Markup(text[text.index("<svg") :])


def _tick(label: str) -> str:
    text = " ".join(label.split())
    return text if len(text) <= _LONGEST_TICK else text[: _LONGEST_TICK - 1] + "…"


def over_time(series: Series, unit: str) -> Markup:
    svg = io.StringIO()
    with _drawing(svg, "seconds of running", unit) as axes:
        for name, (times, values) in series.items():
            axes.plot(times, values, marker=".", markersize=3, label=name)
        axes.set_ylim(bottom=0)
    return _inline(svg)


def lengths(by_model: Mapping[str, Counter[int]]) -> Markup:
    svg = io.StringIO()
    longest = max(8, *(max(counts) for counts in by_model.values()))
    bins = np.arange(0.5, longest + 1 + longest // 32, 1 + longest // 32)
    with _drawing(svg, "output tokens", "rows") as axes:
        weights = [list(counts.values()) for counts in by_model.values()]
        axes.hist(list(map(list, by_model.values())), bins, weights=weights, label=list(by_model))
    return _inline(svg)


def label_counts(by_model: Mapping[str, Counter[str]]) -> Markup:
    svg = io.StringIO()
    labels = [label for label, _ in sum(by_model.values(), Counter()).most_common(_TOP_LABELS)]
    thickness = 0.8 / len(by_model)
    with _drawing(svg, "rows", "", max(2.6, 0.6 + 0.2 * len(labels))) as axes:
        for index, (name, counts) in enumerate(by_model.items()):
            offsets = np.arange(len(labels)) + (index + 0.5) * thickness - 0.4
            axes.barh(offsets, [counts[label] for label in labels], thickness, label=name)
        axes.set_yticks(range(len(labels)), list(map(_tick, labels)))
        axes.invert_yaxis()
    return _inline(svg)


def confusion(matrix: Mapping[str, Any]) -> Markup:
    """Right answers are blue and wrong ones orange, the darker the more of their row they are."""
    svg, counts = io.StringIO(), np.array(matrix["counts"])
    gold, answers = list(map(_tick, matrix["gold"])), list(map(_tick, matrix["answers"]))
    cell = max(
        0.8 if len(answers) < 6 else 0.33, _CHARACTER_INCHES * (len(f"{counts.max():,}") + 1)
    )
    gold_room, answer_room = (_CHARACTER_INCHES * max(map(len, side)) for side in (gold, answers))
    is_upright = answer_room > cell
    width = 0.6 + gold_room + cell * len(answers)
    height = 0.8 + (0.6 if len(gold) < 6 else 0.3) * len(gold) + (answer_room if is_upright else 0)
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    with _drawing(svg, "answer", "gold", height, width) as axes:
        for row, column in zip(*counts.nonzero(), strict=True):
            shades = mpl.colormaps["Blues" if row == column < matrix["labels"] else "Oranges"]
            depth = 0.12 + 0.75 * shares[row, column]
            # Shapes, as the page's policy forbids the image that `imshow` would embed.
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color=shades(depth), lw=0))
            ink = "white" if depth > 0.6 else "black"
            axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=ink)
        axes.set_xticks(range(len(answers)), answers, rotation=90 if is_upright else 0)
        axes.set_yticks(range(len(gold)), gold)
        axes.set(xlim=(-0.5, len(answers) - 0.5), ylim=(len(gold) - 0.5, -0.5))
        axes.hlines(np.arange(len(gold) + 1) - 0.5, *axes.get_xlim(), "#d5dae1", lw=0.6)
        axes.vlines(np.arange(len(answers) + 1) - 0.5, *axes.get_ylim(), "#d5dae1", lw=0.6)
        axes.xaxis.tick_top()
        axes.xaxis.set_label_position("top")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return _inline(svg)
