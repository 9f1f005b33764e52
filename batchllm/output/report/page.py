"""Fill in the report's template."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from batchllm.output.evaluation import tables
from batchllm.output.evaluation.evaluation import evaluate, shown_columns
from batchllm.output.report import charts
from batchllm.output.report.statistics import Statistics, StepStatistics
from batchllm.output.results import Results
from batchllm.pipeline.selection import Selection
from batchllm.store.history import RunRecord, read_history
from batchllm.texts import as_text

_RUNS_SHOWN = 20
_RATE_POINTS = 5  # rows finish in bursts, so speeds are taken over several samples
Point = tuple[float, int, int, int]


def report_page(selection: Selection, status: object, gold: Sequence[str]) -> str:
    evaluation = evaluate(selection, gold, tables.MOST_LABELS) if gold else None
    by_gold = tables.by_gold_column(evaluation) if evaluation else {}
    job, results = selection.job, Results(selection)
    inputs, statistics = results.input_names, Statistics(results)
    history = read_history(selection.workspace.layout)
    runs = [entry for entry in history if entry["models"]][-_RUNS_SHOWN:]
    shown = dict.fromkeys([*shown_columns(job, list(inputs)), *by_gold])
    environment = Environment(
        loader=PackageLoader("batchllm.output.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {"text": as_text, "grouped": "{:,}".format}
    return environment.get_template("page.html").render(
        title=job.path.name if job.path else job.output.name,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        status=status,
        statistics=statistics,
        cuts={(t.step.name, t.name): selection.table(t).cuts() for t in job.tasks},
        step_charts={step: _step_charts(each) for step, each in statistics.steps.items()},
        run_charts=_run_charts(runs),
        plans={model["name"]: model["plan"] for run in runs for model in run["models"]},
        history=history[-_RUNS_SHOWN:],
        models=results.models,
        answer_columns=results.main_columns,
        input_columns=[inputs[name] for name in shown],
        by_gold=by_gold,
        gold_notes=evaluation["notes"] if evaluation else [],
        tables=tables,
        confusion_chart=charts.confusion,
    )


def _step_charts(statistics: StepStatistics) -> dict[str, Markup]:
    drawn = {}
    if statistics.lengths:
        drawn["Answer lengths"] = charts.lengths(statistics.lengths)
    repeats = any(len(counts) < counts.total() for counts in statistics.labels.values())
    if statistics.has_labels and repeats:
        drawn["Most common labels"] = charts.label_counts(statistics.labels)
    return drawn


def _run_charts(runs: list[RunRecord]) -> dict[str, Markup]:
    def series(value: Callable[[Point, Point], float]) -> charts.Series:
        """Each model's runs, one after another."""
        lines: dict[str, Any] = defaultdict(lambda: ([], []))
        elapsed: dict[str, float] = defaultdict(float)
        for model in (model for run in runs for model in run["models"]):
            times, values = lines[model["name"]]
            points = model["timeline"]
            for at in range(1, len(points)):
                times.append(elapsed[model["name"]] + points[at][0])
                values.append(value(points[max(0, at - _RATE_POINTS)], points[at]))
            elapsed[model["name"]] += model["seconds"]
        return lines

    if not any(len(model["timeline"]) > 1 for run in runs for model in run["models"]):
        return {}
    speeds = series(lambda before, now: (now[2] - before[2]) / max(1e-3, now[0] - before[0]))
    return {
        "Speed": charts.over_time(speeds, "tokens computed a second"),
        "Busy slots": charts.over_time(series(lambda _, now: now[3]), "sequences"),
    }
