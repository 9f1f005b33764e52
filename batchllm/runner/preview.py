"""`plan` and `try`: look at a job and leave its output alone."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from batchllm.arrow_rows import rows_of
from batchllm.job.tasks import Job
from batchllm.layout import Layout
from batchllm.planning.explain import describe
from batchllm.planning.plan import Plan
from batchllm.records import Doubt, Key, Row, Shard
from batchllm.runner import groups
from batchllm.runner.answering import Answering
from batchllm.runner.progress import Observer, Progress, RunSummary
from batchllm.runner.standby import Standby
from batchllm.runner.stopping import Stopper
from batchllm.runner.workspace import Workspace, reading
from batchllm.store.answer_log import AnswerLog
from batchllm.store.ledger import Kind, Mask
from batchllm.store.pending import Pending

_SAMPLE_WINDOWS, _SAMPLE_WIDTH = 32, 40
ENOUGH_TO_TIME = 100  # rows; fewer do not fill the slots


def _answering(
    workspace: Workspace, stopper: Stopper, observer: Observer, standby: Standby
) -> Answering:
    return Answering(
        workspace,
        RunSummary(),
        stopper,
        observer,
        lambda n: workspace.scratch / f"{n}.log",
        standby,
    )


def _plan_of(answering: Answering, group: groups.Group, rows: Mask) -> tuple[Plan, int]:
    """The plan for what is pending, or else for the whole job, and how much is pending."""
    ledgers = [answering.workspace.ledgers[task] for task in group.tasks]
    count = sum(int(answering.to_do(task)[rows].sum()) for task in group.tasks)
    pending = answering.pending(group, rows) or Pending(
        answering.workspace.database, [(each, each.of_kind(Kind.FOR_THE_MODEL)) for each in ledgers]
    )
    sample = pending.sample(_SAMPLE_WINDOWS, _SAMPLE_WIDTH)
    if not pending.rows:  # a later step, whose prompts are not known yet
        sample = replace(sample, requests=max(1, count))
    return answering.plan(group, sample), count


def plan_job(job: Job, shard: Shard | None = None) -> dict[str, Any]:
    shard_count = shard.count if shard else job.spec.slurm.shards
    with Standby() as standby, reading(job, fetch_models=True) as workspace:
        workspace.stage(for_shards=shard_count > 1)
        everything = np.ones(workspace.carried.rows, bool)
        owners = workspace.shards(shard_count) if shard_count > 1 else ~everything
        rows = owners == shard.index if shard else everything
        answering = _answering(workspace, Stopper(), Observer(), standby)
        plans = [
            (group, *_plan_of(answering, group, rows)) for group in groups.groups_of(workspace)
        ]
    groups.check_embedding_widths([(group, plan) for group, plan, _ in plans])
    models = [
        {
            "name": group.tasks[0].name,
            "steps": [task.step.name for task in group.tasks if task.step.name],
            "path": group.assignment.files.path,
            "pending": pending,
            "answers": [
                str(workspace.layout.answers / workspace.ledgers[t].setup) for t in group.tasks
            ],
            "thinking": _thinking(group, plan),
            **describe(plan),
        }
        for group, plan, pending in plans
    ]
    balance = np.bincount(owners, minlength=shard_count).tolist()
    return {"rows": len(everything), "shards": balance, "models": models}


def _thinking(group: groups.Group, plan: Plan) -> list[dict[str, Any]]:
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
    total_rows: int
    tried_rows: int
    estimated_seconds: float


def try_job(job: Job, count: int, stopper: Stopper, observer: Observer) -> Trial:
    began = time.monotonic()
    with Standby() as standby, reading(job, fetch_models=True) as workspace:
        workspace.log = AnswerLog(
            Layout(workspace.scratch), workspace.scratch, workspace.log.resources
        )
        workspace.explains = True
        workspace.stage()
        total = workspace.carried.rows
        rows = np.zeros(total, bool)
        rows[np.random.default_rng(0).permutation(total)[:count]] = True
        answering = _answering(workspace, stopper, observer, standby)
        first_wave = [group for group in groups.groups_of(workspace) if group.wave == 0]
        whole = {g.label: _plan_of(answering, g, rows | True)[0] for g in first_wave}
        if count >= ENOUGH_TO_TIME:
            answering.plans = whole
        answering.run(rows)
        tried = max(1, int(rows.sum()))
        models = answering.summary.models
        start_up = time.monotonic() - began - sum(progress.seconds for progress in models)
        seconds = sum(_scaled(p, whole.get(p.label), total / tried) for p in models)
        shown, asked = _with_prompts(workspace, rows, answering.doubts)
        plans = {progress.label: progress.plan for progress in models}
        ran = (group for group in groups.groups_of(workspace) if group.label in plans)
        thinking = [each for group in ran for each in _thinking(group, plans[group.label])]
    steps = [step.name for step in job.steps]
    return Trial(shown, asked, thinking, steps, total, tried, start_up + seconds)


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
    workspace: Workspace, rows: Mask, doubts: dict[Key, Doubt]
) -> tuple[list[Row], list[dict[str | None, Asked]]]:
    entries: dict[tuple[int, int, int], dict[str | None, Asked]] = {}
    for task in workspace.job.tasks:
        ledger, model = workspace.ledgers[task], workspace.job.model_names.index(task.name)
        mask = np.repeat(rows, task.samples) & ledger.of_kind(Kind.FOR_THE_MODEL)
        for position, request in Pending(workspace.database, [(ledger, mask)]).by_position():
            number, sample = divmod(position, task.samples)
            messages = json.loads(request.messages)[-1 if task.settings.task == "embed" else 0 :]
            asked = Asked(messages, doubts.get(request.key))
            entries.setdefault((number, model, sample), {})[task.step.name] = asked
    shown, prompts = [], []
    for table, numbers in workspace.results().numbered():
        # A row that repeats a tried one has an answer too, but was not asked for.
        for row, number in zip(rows_of([table]), numbers.tolist(), strict=True):
            if rows[number]:
                key = (number, workspace.job.model_names.index(row["model"]), row["sample"])
                shown.append(row)
                prompts.append(entries.get(key, {}))
    return shown, prompts
