"""A run from the command line, with its closing summary."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from batchllm.errors import StoppedError
from batchllm.runner.start import start_run
from batchllm.runner.stopping import TIME_LIMIT, Stopper

if TYPE_CHECKING:
    from batchllm.job.tasks import Job
    from batchllm.workers.progress import Observer, RunSummary


class Outcome(NamedTuple):
    exit_code: int
    rows: int
    job: "Job | None"


def run_and_summarize(
    job_file: Path,
    settings: Iterable[str],
    shard: tuple[int, int] = (0, 1),
    limit: int | None = None,
    max_time: float | None = None,
    retry_failed: bool = False,
    quiet: bool = False,
) -> Outcome:
    """Also returns after a stop, with exit code 75."""
    ended = Outcome(0, 0, None)

    def new_observer() -> "Observer":
        from batchllm.cli.progress_view import observer_for

        return observer_for(quiet)

    def summarize(job: "Job", summary: "RunSummary") -> None:
        from batchllm.cli.progress_view import failure_lines, summary_lines

        nonlocal ended
        ended, lines = Outcome(summary.exit_code, summary.rows, job), summary_lines(summary)
        if quiet:
            lines = failure_lines(summary) if summary.failed_over(job.spec.max_failed) else []
        for line in lines:
            click.echo(line, err=True)

    if quiet:
        logging.getLogger("batchllm").setLevel(logging.WARNING)
    stopper = Stopper(max_time, owns_process=True)
    try:
        summary = start_run(
            job_file,
            stopper,
            new_observer,
            settings=settings,
            shard=shard,
            limit=limit,
            retry_failed=retry_failed,
            on_end=summarize,
        )
    except StoppedError as error:
        # Using up its window is what a nightly job is meant to do.
        if not (quiet and stopper.reason == TIME_LIMIT):
            click.echo(error, err=True)
        return ended._replace(exit_code=error.exit_code)
    if not quiet and (summary.published or not summary.pending):
        click.echo(f"Results: {summary.results}", err=True)
    return ended
