"""Run local language models over files of prompts: fast, self-sizing and resumable.

Most functions take a job: the path of a job file, or a dict with the same keys.
"""

# Heavy imports wait until a function needs them, so that `batchllm --help` starts at once.
from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from batchllm.errors import (
    BatchllmError,
    BusyError,
    InputError,
    ModelError,
    ResourceError,
    RunError,
    SpecError,
    StoppedError,
    UnusableError,
)

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    import pyarrow as pa

    from batchllm.job.loading import JobSource
    from batchllm.runner.status import Status
    from batchllm.workers.progress import Observer, RunSummary

__version__ = "0.1.0"
__all__ = [
    "BatchllmError",
    "BusyError",
    "InputError",
    "ModelError",
    "ResourceError",
    "RunError",
    "SpecError",
    "StoppedError",
    "UnusableError",
    "answer_cache",
    "apply",
    "clear_answer_cache",
    "evaluate",
    "export",
    "plan",
    "results",
    "run",
    "status",
]


def run(
    job: JobSource,
    *,
    limit: int | None = None,
    shard: tuple[int, int] = (0, 1),
    max_time: float | None = None,
    retry_failed: bool = False,
    progress: bool = True,
) -> RunSummary:
    """Do what is not done yet, as `batchllm run` does. `max_time` is in seconds.

    Failed rows raise nothing: they are counted in the summary, and marked in the results.
    """
    from batchllm.runner.start import start_run
    from batchllm.runner.stopping import Stopper

    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise SpecError(f"`shard` is a pair such as (0, 4), not {shard!r}.")
    if not isinstance(max_time, int | float | None):
        raise SpecError(f"`max_time` is a number of seconds, not {max_time!r}.")
    stopper, new_observer = Stopper(max_time), partial(_observer, progress)
    return start_run(
        job, stopper, new_observer, shard=shard, limit=limit, retry_failed=retry_failed
    )


def plan(job: JobSource) -> dict[str, Any]:
    """What a run would do and why: the same data as `batchllm plan --json`."""
    from batchllm.job.loading import load_job
    from batchllm.runner.preview import plan_job

    return plan_job(load_job(job))


def status(job: JobSource) -> Status:
    """The job's progress, from what is on disk."""
    from batchllm.job.loading import load_job
    from batchllm.launch.submission import status_with_slurm

    return status_with_slurm(load_job(job, check_models=False))


def results(job: JobSource) -> pa.Table:
    """The current inputs joined with their answers so far, also during a run or after a kill.

    Given an output folder in place of a job, it reads what was last published there.
    """
    from batchllm.runner.reading_results import results_of

    return results_of(job)


def apply(data: Any, *, progress: bool = True, retry_failed: bool = False, **job: Any) -> Any:
    """Answer the rows of a pandas, polars or Arrow table, or of a list of dicts or strings.

    Returns the same kind, with the answers beside the rows. `job` has the keys of a job file.
    """
    from batchllm.runner.applying import apply_job

    return apply_job(data, job, partial(_observer, progress), retry_failed)


def evaluate(job: JobSource, gold: str | list[str]) -> dict[str, Any]:
    """The answers against gold labels: the same data as `batchllm eval --json`."""
    from batchllm.job.loading import load_job
    from batchllm.runner.evaluating import evaluate_job

    return evaluate_job(load_job(job, check_models=False), gold)


def answer_cache() -> Path:
    """The folder in which `apply` keeps its answers."""
    from batchllm.runner import applying

    return applying.answer_cache()


def clear_answer_cache() -> None:
    """Delete the answers that `apply` has kept. Models stay."""
    from batchllm.runner import applying

    applying.clear_answer_cache()


def _observer(progress: bool) -> Observer:
    from batchllm.cli.progress_view import observer_for

    return observer_for(quiet=not progress)


def export(
    job: JobSource,
    file: str | PathLike[str],
    *,
    format: Literal["parquet", "jsonl", "csv", "xlsx", "openai"] | None = None,
    wide: bool = False,
    explode: str | None = None,
    force: bool = False,
) -> int:
    """Write the results so far to a file or a URL, as `batchllm export` does.

    Returns how many rows are still pending, and so were left out.
    """
    from os import fspath

    from batchllm.job.loading import load_job
    from batchllm.runner.exporting import export_results

    loaded = load_job(job, check_models=False)
    return export_results(loaded, fspath(file), format, wide, explode, force)
