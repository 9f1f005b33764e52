"""`apply`: a table in memory in, and the same with its answers out."""

import logging
import shutil
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchllm.disk import digest_of
from batchllm.errors import BusyError, SpecError
from batchllm.job.loading import load_job
from batchllm.job.tasks import Job
from batchllm.layout import cache_folder
from batchllm.output.frames import Frame, frame_of
from batchllm.output.results import Results
from batchllm.pipeline.workspace import Workspace
from batchllm.runner.start import start_run
from batchllm.runner.stopping import Stopper
from batchllm.workers.progress import Observer

log = logging.getLogger("batchllm")
_WAIT_SECONDS = 2


def answer_cache() -> Path:
    return cache_folder() / "answers"


def clear_answer_cache() -> None:
    if answer_cache().exists():
        shutil.rmtree(answer_cache())


def apply_job(
    data: Any, keys: dict[str, Any], new_observer: Callable[[], Observer], retry_failed: bool
) -> Any:
    for key in ("inputs", "accumulate"):
        if key in keys:
            raise SpecError(f"`apply` answers the rows that it is given, and takes no `{key}`.")
    draft = load_job(
        {"output": answer_cache(), **keys, "inputs": pa.table({}), "keep": []}, check_inputs=False
    )
    frame = frame_of(data, draft.columns)
    keep = [keys["keep"]] if isinstance(keys.get("keep"), str) else keys.get("keep")
    empty = frame.beside(np.zeros(0, np.int64), _no_answers(draft), keep)  # which checks `keep`
    if not len(frame):
        return empty

    has_an_output = "output" in keys
    reads_any_column = draft.reads_whole_rows or not all(step.prompt for step in draft.steps)
    table = frame.for_the_job(None if has_an_output or reads_any_column else draft.columns)
    source = {**keys, "inputs": {"path": "table", "table": table}}
    if not has_an_output:
        source |= {"output": _folder_for(draft), "keep": []}
    found: list[Any] = []
    for attempt in count():
        try:
            start_run(
                source,
                Stopper(),
                new_observer,
                retry_failed=retry_failed,
                publishes=has_an_output,
                take_results=lambda workspace: found.append(_joined(workspace, frame, keep)),
            )
            break
        except BusyError:
            if has_an_output:
                raise
        if not attempt:
            log.warning("Waiting for another `apply` with this model to end.")
        time.sleep(_WAIT_SECONDS)
    return found[-1]


def _folder_for(job: Job) -> Path:
    """By the first model alone, so that any edit of the job keeps the answers that still hold."""
    answer_cache().mkdir(mode=0o700, parents=True, exist_ok=True)
    return answer_cache() / digest_of(job.spec.models[0].source)


def _no_answers(job: Job) -> pa.Table:
    names = [step.name or step.keys.kind.column for step in job.steps]
    return pa.table({name: pa.array([], pa.string()) for name in names})


def _joined(workspace: Workspace, frame: Frame, keep: list[str] | None) -> Any:
    results, job = Results(workspace.select_all()), workspace.job
    pairs = [(results.schema.empty_table(), np.zeros(0, np.int64)), *results.numbered()]
    tables, rows = zip(*pairs, strict=True)
    left_out = [*results.input_names.values(), "source_file", "source_row"]
    left_out += ["model"] * (len(results.models) == 1)
    left_out += ["sample"] * all(task.samples == 1 for task in job.tasks)
    answers = pa.concat_tables(tables).drop_columns(left_out)
    for name in (f"{step.name}_error" if step.name else "error" for step in job.steps):
        if errors := answers[name].drop_null():
            log.warning(f"{len(errors):,} failed, as `{name}` shows. The first: {errors[0]}")
    numbers = np.concatenate(rows)
    if len(with_no_items := np.setdiff1d(np.arange(len(frame)), numbers)):
        order = (numbers := np.concatenate([numbers, with_no_items])).argsort(kind="stable")
        answers, numbers = answers.take(pa.array(order, mask=order >= len(answers))), numbers[order]
    return frame.beside(numbers, answers, keep)
