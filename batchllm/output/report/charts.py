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

Series = Mapping[str, tuple[list[float], list[float]]]


@contextmanager
def _drawing(svg: io.StringIO, x: str, y: str, height: float = 2.6) -> Iterator[Any]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.4, height))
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
        axes.set_yticks(range(len(labels)), [" ".join(label.split())[:36] for label in labels])
        axes.invert_yaxis()
    return _inline(svg)
