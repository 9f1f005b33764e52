"""Starts a run, for the command line and the API alike."""

# Heavy imports wait until the first child process is starting, and signals are handled.
from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from batchllm.runner.stopping import Stopper
from batchllm.workers.imports import quick_imports
from batchllm.workers.spare_child import SpareChild

if TYPE_CHECKING:
    from batchllm.job.loading import JobSource
    from batchllm.job.tasks import Job
    from batchllm.pipeline.workspace import Workspace
    from batchllm.workers.progress import Observer, RunSummary


def start_run(
    source: JobSource,
    stopper: Stopper,
    new_observer: Callable[[], Observer],
    *,
    settings: Iterable[str] = (),
    shard: tuple[int, int] = (0, 1),
    limit: int | None = None,
    retry_failed: bool = False,
    on_end: Callable[[Job, RunSummary], None] = lambda *_: None,
    publishes: bool = True,
    take_results: Callable[[Workspace], None] | None = None,
) -> RunSummary:
    """`on_end` is also called after a stop or an error."""
    with stopper, SpareChild() as spare:
        with stopper.deferred(), quick_imports() if stopper.owns_process else nullcontext():
            from batchllm.job.loading import load_job
            from batchllm.records import Shard
            from batchllm.runner.run import run_job
            from batchllm.runner.shard_run import RunOptions
            from batchllm.workers.progress import RunSummary
        stopper.check()
        options = RunOptions(limit, Shard(*shard), retry_failed, publishes, take_results)
        job, summary = load_job(source, settings, shard=options.shard.index), RunSummary()
        try:
            run_job(job, options, stopper, new_observer(), summary, spare)
        finally:
            on_end(job, summary)
    return summary
