"""`apply`: a table in memory in, and the same with its answers out."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchllm.disk import digest_of
from batchllm.errors import SpecError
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
    if not (table := frame.as_table()).num_rows:
        return empty

    source = {**keys, "inputs": table}
    if not (has_an_output := "output" in keys):
        source |= {"output": _folder_for(draft), "keep": []}
    found: list[Any] = []
    start_run(
        source,
        Stopper(),
        new_observer,
        retry_failed=retry_failed,
        publishes=has_an_output,
        take_results=lambda workspace: found.append(_joined(workspace, frame, keep)),
    )
    return found[-1]


def _folder_for(job: Job) -> Path:
    """One for each first prompt. Then two notebooks seldom meet, and an edit keeps what it can."""
    answer_cache().mkdir(mode=0o700, parents=True, exist_ok=True)
    return answer_cache() / digest_of(job.steps[0].keys.system, job.steps[0].keys.prompt)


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
    return frame.beside(np.concatenate(rows), answers, keep)
