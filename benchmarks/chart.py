"""Draw what `compare.py --json` wrote: python benchmarks/chart.py FIGURES.jsonl CHART.svg

Each model gets a row of panels, one for each workload. Of repeated runs, the last one counts.
"""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

OUR_COLOUR, PEER_COLOUR = "#1f77b4", "#888888"


def draw_panel(axes, workload: str, contenders: dict) -> None:
    rates = {name: found["rate"] for name, found in contenders.items()}
    colours = [OUR_COLOUR if name == "batchllm" else PEER_COLOUR for name in rates]
    bars = axes.barh(list(rates), list(rates.values()), color=colours)
    axes.bar_label(bars, fmt=lambda rate: f"{rate:.3g}" if rate < 100 else f"{rate:.0f}", padding=2)
    title = workload
    if peers := [found for name, found in contenders.items() if name != "batchllm"]:
        whole = min(peer["ratio"] for peer in peers)
        loaded = min(peer["loaded_ratio"] for peer in peers)
        title += f": {whole:.1f}x ({loaded:.1f}x)"
    axes.set_title(title, fontsize="medium")
    axes.set_xticks([])
    axes.margins(x=0.3)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(figures: Path, chart: Path) -> None:
    models = {}
    for line in figures.read_text().splitlines():
        result = json.loads(line)
        models.setdefault(result["model"], {})[result["workload"]] = result["contenders"]
    columns = max(map(len, models.values()))
    figure = Figure(figsize=(max(6, 2.8 * columns), 0.4 + 1.6 * len(models)), layout="constrained")
    caption = "Rows a second, and batchllm's ratio to the fastest peer (without loading)"
    figure.supxlabel(caption, fontsize="medium")
    rows = figure.subfigures(len(models), squeeze=False)[:, 0]
    for row, (model, workloads) in zip(rows, models.items(), strict=True):
        row.suptitle(model.rpartition("/")[2], x=0.01, ha="left", fontweight="bold")
        for place, (workload, contenders) in enumerate(workloads.items(), start=1):
            draw_panel(row.add_subplot(1, columns, place), workload, contenders)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(chart, metadata={"Date": None} if chart.suffix == ".svg" else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
