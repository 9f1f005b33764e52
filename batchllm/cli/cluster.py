"""The Slurm commands."""

import os
import shlex
import sys
from pathlib import Path

import click

from batchllm.cli.options import as_arguments
from batchllm.cli.running import run_and_summarize
from batchllm.cli.text import counted
from batchllm.errors import StoppedError, UnusableError
from batchllm.launch.task import REQUEUE_ME, task_function


def print_task_function() -> None:
    click.echo(task_function())


def print_script(job_file: Path, settings: tuple[str, ...], retry_failed: bool) -> None:
    from batchllm.job.loading import load_job
    from batchllm.launch.sbatch import arrays_for, sbatch_script
    from batchllm.launch.submission import max_array_size
    from batchllm.layout import OutputLayout

    job = load_job(job_file, settings)
    arguments = as_arguments(settings) + ["--retry-failed"] * retry_failed
    first, *others = arrays_for(list(range(job.spec.slurm.shards)), max_array_size())
    script = sbatch_script(job, job_file.absolute(), first.indexes, arguments)
    if others:
        click.echo("One array cannot hold all shards. Use --submit, or also run:", err=True)
    for array in others:
        click.echo(f"  sbatch --array=0-{array.indexes[-1]} SCRIPT {array.first_shard}", err=True)
    # Slurm fails a job, with no message, whose log has no folder.
    OutputLayout(job.output).logs.mkdir(parents=True, exist_ok=True)
    click.echo(script, nl=False)


def submit(job_file: Path, settings: tuple[str, ...], retry_failed: bool) -> None:
    from batchllm.job.loading import load_job
    from batchllm.launch import submission
    from batchllm.layout import OutputLayout

    job = load_job(job_file, settings)
    if not (submitted := submission.submit(job, retry_failed)):
        # No model loads for this; it only brings results.parquet up to date.
        sys.exit(run_and_summarize(job_file, settings, limit=0).exit_code)
    ids, logs = submitted.job_ids, shlex.quote(str(OutputLayout(job.output).logs))
    click.echo("\n".join(ids))
    click.echo(
        f"Submitted job {', '.join(ids)}: {len(submitted.shards)} of "
        f"{counted(job.spec.slurm.shards, 'shard')}. Watch it with:\n"
        f"  batchllm status {shlex.quote(str(job_file))}\n"
        f"  squeue -j {','.join(ids)}\n"
        f"  tail -f {logs}/slurm-{ids[0]}_*.log",
        err=True,
    )


def run_task(
    job: Path, shards: int | None, first_shard: int, retry_failed: bool, settings: tuple[str, ...]
) -> int:
    def number(name: str, default: int) -> int:
        return int(os.environ.get(f"SLURM_{name}") or default)

    index = first_shard + number("ARRAY_TASK_ID", 0)
    if not shards:
        index, shards = index - number("ARRAY_TASK_MIN", 0), number("ARRAY_TASK_COUNT", 1)
        if number("ARRAY_TASK_MAX", 0) - number("ARRAY_TASK_MIN", 0) >= shards:
            raise UnusableError("The array has gaps. Use a whole range, as in --array=0-7.")
    requeues = number("RESTART_COUNT", 0)
    outcome = run_and_summarize(job, settings, (index, shards), retry_failed=retry_failed)
    if outcome.exit_code != StoppedError.exit_code:
        return outcome.exit_code
    if not outcome.rows:
        click.echo("This attempt made no progress, so it is not requeued.", err=True)
    elif outcome.job and requeues >= outcome.job.spec.slurm.max_requeues:
        click.echo(f"Not requeued again after {requeues} times (slurm.max_requeues).", err=True)
    else:
        return REQUEUE_ME
    return outcome.exit_code
