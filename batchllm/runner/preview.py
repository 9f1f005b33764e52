"""`plan` and `try`: look at a job and leave its output alone."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchllm.arrow_rows import rows_of
from batchllm.job.tasks import Job
from batchllm.layout import OutputLayout
from batchllm.output.results import Results
from batchllm.pipeline.pending import Pending
from batchllm.pipeline.request_files import Kind
from batchllm.pipeline.request_table import Mask
from batchllm.pipeline.sampling import sample_of
from batchllm.pipeline.selection import Selection
from batchllm.pipeline.shards import Sharding
from batchllm.pipeline.workspace import Workspace, reading
from batchllm.planning.explain import describe
from batchllm.planning.plan import Plan
from batchllm.records import Doubt, Key, Row, Shard
from batchllm.runner.answering import Answering
from batchllm.runner.model_runs import ModelRuns
from batchllm.runner.stopping import Stopper
from batchllm.runner.task_groups import NO_SAMPLE, TaskGroup, check_embedding_widths, groups_of
from batchllm.store.answer_log import AnswerLog
from batchllm.store.kept_files import kept_files
from batchllm.workers.progress import Observer, Progress, RunSummary
from batchllm.workers.spare_child import SpareChild

ENOUGH_TO_TIME = 100  # rows; fewer do not fill the slots


def _model_runs(
    workspace: Workspace, stopper: Stopper, observer: Observer, spare: SpareChild
) -> ModelRuns:
    def log_path(name: str) -> Path:
        return workspace.scratch / f"{name}.log"

    return ModelRuns(workspace, RunSummary(), stopper, observer, log_path, spare)


def _plan_of(
    selection: Selection, runs: ModelRuns, group: TaskGroup, rows: Mask
) -> tuple[Plan, int]:
    """The plan for what is pending, or else for the whole job, and how much is pending."""
    answering, tables = Answering(selection, runs), {t: selection.table(t) for t in group.tasks}
    count = sum(int((answering.to_do(t) & tables[t].for_entries(rows)).sum()) for t in tables)
    pending = answering.pending(
        {task: answering.due(task, rows, Kind.FOR_THE_MODEL) for task in tables}
    ) or answering.pending({task: tables[task].of_kind(Kind.FOR_THE_MODEL) for task in tables})
    # A later step's prompts are not known yet.
    sample = pending.sample() if pending else replace(NO_SAMPLE, requests=max(1, count))
    return runs.plan(group, sample), count


def plan_job(job: Job, shard: Shard | None = None) -> dict[str, Any]:
    shard_count = shard.count if shard else job.spec.slurm.shards
    with SpareChild() as spare, reading(job, fetch_models=True) as workspace:
        sharding = Sharding(workspace, shard_count)
        selection, owners = workspace.select_all(), sharding.owners(workspace.units)
        rows = owners == shard.index if shard else np.ones(selection.rows, bool)
        runs = _model_runs(workspace, Stopper(), Observer(), spare)
        plans = [(group, *_plan_of(selection, runs, group, rows)) for group in groups_of(workspace)]
    check_embedding_widths([(group, plan) for group, plan, _ in plans])
    models = [
        {
            "name": group.tasks[0].name,
            "steps": [task.step.name for task in group.tasks if task.step.name],
            "path": group.assignment.files.path,
            "pending": pending,
            "answers": [
                str(workspace.layout.answers / workspace.identities[t].setup) for t in group.tasks
            ],
            "thinking": _thinking(group, plan),
            **describe(plan),
        }
        for group, plan, pending in plans
    ]
    balance = np.bincount(owners, minlength=shard_count).tolist()
    return {"rows": selection.rows, "shards": balance, "models": models}


def _thinking(group: TaskGroup, plan: Plan) -> list[dict[str, Any]]:
    """The steps in which the model will think."""
    return [
        {"model": task.name, "step": task.step.name, **vars(thinking)}
        for task, thinking in zip(group.tasks, plan.problem.shape.thinking, strict=True)
        if thinking and thinking.tokens
    ]


class Asked(NamedTuple):
    messages: list[Row]
    doubt: Doubt | None


@dataclass
class Trial:
    rows: list[Row]  # as in the results
    asked: list[dict[str | None, Asked]]  # for each of them, by step
    thinking: list[dict[str, Any]]
    steps: list[str | None]
    has_items: bool  # a row for each
    total_rows: int
    total_is_a_guess: bool
    tried_rows: int
    estimated_seconds: float


def try_job(job: Job, count: int, stopper: Stopper, observer: Observer) -> Trial:
    began = time.monotonic()
    if job.spec.accumulate and not kept_files(OutputLayout(job.output)) and job.listed_files:
        # The same rows, but in units that can be sampled.
        job = replace(job, spec=job.spec.model_copy(update={"accumulate": False}))
    with SpareChild() as spare, reading(job, fetch_models=True) as workspace:
        workspace.log = AnswerLog(
            OutputLayout(workspace.scratch), workspace.scratch, workspace.log.resources
        )
        workspace.explains = True
        workspace.units, times_more = sample_of(workspace.units, count)
        selection = workspace.select_all()
        total = selection.rows
        rows = np.zeros(total, bool)
        rows[np.random.default_rng(0).permutation(total)[:count]] = True
        runs = _model_runs(workspace, stopper, observer, spare)
        answering = Answering(selection, runs)
        first_wave = [group for group in answering.groups if group.wave == 0]
        whole = {g.label: _plan_of(selection, runs, g, np.ones(total, bool))[0] for g in first_wave}
        if count >= ENOUGH_TO_TIME:
            runs.plans = whole
        answering.run(rows)
        tried = max(1, int(rows.sum()))
        models = runs.summary.models
        start_up = time.monotonic() - began - sum(progress.seconds for progress in models)
        seconds = sum(_scaled(p, whole.get(p.label), total / tried) for p in models)
        results = Results(selection)
        shown, asked = _with_prompts(selection, results, rows, runs.doubts)
        plans = {progress.label: progress.plan for progress in models}
        ran = (group for group in answering.groups if group.label in plans)
        thinking = [each for group in ran for each in _thinking(group, plans[group.label])]
    steps = [step.name for step in job.steps]
    total, seconds = round(total * times_more), start_up + seconds * times_more
    return Trial(
        shown, asked, thinking, steps, results.has_items, total, times_more > 1, tried, seconds
    )


def _scaled(progress: Progress, whole: Plan | None, factor: float) -> float:
    """Scattered rows share less than the whole job will, so prompts are scaled by their tokens."""
    counters, workers = progress.counters, len((whole or progress.plan).workers)
    feeding = counters.feeding_seconds * factor
    if whole and counters.fed_tokens:
        shape = whole.problem.shape
        forced = max(0, counters.fed_tokens - (counters.prompt_tokens - counters.cached_tokens))
        tokens = shape.fresh * shape.requests + forced * factor
        feeding = counters.feeding_seconds / counters.fed_tokens * tokens
    threads = [
        sum(1 if w.gpus else w.threads for w in p.workers) / len(p.workers)
        for p in (progress.plan, whole or progress.plan)
    ]
    rest = (counters.seconds - counters.feeding_seconds) * factor
    return (feeding + rest) / workers * threads[0] / threads[1]


def _with_prompts(
    selection: Selection, results: Results, rows: Mask, doubts: dict[Key, Doubt]
) -> tuple[list[Row], list[dict[str | None, Asked]]]:
    """A step with `each` shows its first item's prompt."""
    job, database = selection.job, selection.workspace.database
    # By row, model, sample and, in a job without steps, item.
    entries: dict[tuple[int, str, int, int | None], dict[str | None, Asked]] = {}
    for task in job.tasks:
        table = selection.table(task)
        if not (mask := table.for_entries(rows) & table.of_kind(Kind.FOR_THE_MODEL)).any():
            continue
        items = table.items(range(selection.rows * task.samples))
        cells, requests = (
            items.cells,
            Pending(database, [selection.choose(task, mask)]).by_position(),
        )
        for position, request in sorted(requests, key=lambda pair: pair[0]):
            number, sample = divmod(int(cells[position]), task.samples)
            index = int(items.indexes[position])
            key = (number, task.name, sample, index if results.has_items and index >= 0 else None)
            messages = json.loads(request.messages)[-1 if task.settings.kind.gives_vectors else 0 :]
            asked = Asked(messages, doubts.get(request.key))
            entries.setdefault(key, {}).setdefault(task.step.name, asked)
    shown, prompts = [], []
    for joined, numbers in results.numbered():
        # A row that repeats a tried one has an answer too, but was not asked for.
        for row, number in zip(rows_of([joined]), numbers.tolist(), strict=True):
            if rows[number]:
                item = row["item_index"] if results.has_items else None
                shown.append(row)
                prompts.append(entries.get((number, row["model"], row["sample"], item), {}))
    return shown, prompts
