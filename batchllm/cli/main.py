"""The commands. Each imports what it needs when it runs, so that --help starts at once."""

import io
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from batchllm import __version__
from batchllm.cli import options
from batchllm.errors import BatchllmError, StoppedError, UnusableError

Settings = tuple[str, ...]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        from batchllm.cli.text import printable, show_log_lines
        from batchllm.runner.stopping import Stopper

        show_log_lines()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy spins a thread a core
        if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a row's characters
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            # Scratch folders hold the rows, so a signal must let them be removed.
            with Stopper(owns_process=True):
                return super().invoke(ctx)
        except BatchllmError as error:
            message, code = str(error), error.exit_code
        except BrokenPipeError:
            raise
        except OSError as error:
            message, code = f"{error}. Check the path, its permissions and the free space.", 1
        label = "" if code == StoppedError.exit_code else "Error:" + " \n"["\n" in message]
        click.echo(label + printable(message), err=True)
        sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="batchllm")
def main() -> None:
    """Run local language models over files of prompts."""


def _print(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines).rstrip())


@main.command()
@click.argument("input_file", metavar="INPUT")
@click.option("--model", metavar="SOURCE", help="Default: one that suits this machine.")
@click.option("--encoding", metavar="NAME", help="The input's, if it is not UTF-8.")
@click.option("-o", "--job-file", type=options.FILE, default="job.yaml", show_default=True)
def init(input_file: str, model: str | None, encoding: str | None, job_file: Path) -> None:
    """Write a commented job file for an input file."""
    from batchllm.cli.starter import write_starter

    write_starter(input_file, job_file, model, encoding)
    click.echo(f"Wrote {job_file}. Edit it, then: batchllm try {job_file}", err=True)


@main.command("try")
@options.job
@click.option("-n", "count", type=click.IntRange(1), default=5, show_default=True, help="Rows.")
@options.settings
def try_(job: Path, count: int, settings: Settings) -> None:
    """Answer a fixed sample of rows, and estimate the whole job's time."""
    from batchllm.cli.progress_view import ProgressView
    from batchllm.cli.views import trial_lines
    from batchllm.job.loading import load_job
    from batchllm.runner.preview import try_job
    from batchllm.runner.stopping import Stopper

    with Stopper(owns_process=True) as stopper:
        _print(trial_lines(try_job(load_job(job, settings), count, stopper, ProgressView())))


@main.command()
@options.job
@options.as_json
@options.shard
@options.settings
def plan(job: Path, as_json: bool, shard: tuple[int, int] | None, settings: Settings) -> None:
    """Show what a run would do and why, generating nothing."""
    from batchllm.cli.views import plan_lines
    from batchllm.job.loading import load_job
    from batchllm.records import Shard
    from batchllm.runner.preview import plan_job

    planned = plan_job(load_job(job, settings), Shard(*shard) if shard else None)
    _print([json.dumps(planned, indent=2)] if as_json else plan_lines(planned))


@main.command()
@options.job
@click.option("--limit", type=click.IntRange(0), metavar="N", help="At most N pending input rows.")
@options.shard
@options.max_time
@options.retry_failed
@options.settings
@click.option("--quiet", "-q", is_flag=True, help="Print only trouble.")
def run(job: Path, settings: Settings, shard: tuple[int, int] | None, **others: Any) -> None:
    """Do what is not done yet."""
    from batchllm.cli.running import run_and_summarize

    sys.exit(run_and_summarize(job, settings, shard or (0, 1), **others).exit_code)


@main.command()
@options.job
@options.as_json
@options.settings
def status(job: Path, as_json: bool, settings: Settings) -> None:
    """Show progress, failures by cause, speed and time left."""
    from batchllm.cli.views import status_lines
    from batchllm.job.loading import load_job
    from batchllm.launch.submission import status_with_slurm

    found = status_with_slurm(load_job(job, settings, check_models=False))
    _print([json.dumps(vars(found), indent=2)] if as_json else status_lines(found))


@main.command()
@options.job
@click.argument("target", metavar="FILE", type=click.Path(dir_okay=False))
@click.option(
    "--wide",
    is_flag=True,
    help="One row for each input row, and a column a model. In CSV, also one a JSON field.",
)
@click.option("--explode", metavar="STEP", help="One row for each item of this step's `each`.")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["parquet", "jsonl", "csv", "xlsx", "openai"]),
    help="Default: by FILE's extension. openai writes the Batch API's output lines.",
)
@options.force
@options.settings
def export(job: Path, settings: Settings, **others: Any) -> None:
    """Write the results so far to a .parquet, .jsonl, .csv or .xlsx file.

    FILE may be a URL that starts with s3://, gs:// or hf://datasets/.
    """
    from batchllm.job.loading import load_job
    from batchllm.runner.exporting import export_results

    if pending := export_results(load_job(job, settings, check_models=False), **others):
        click.echo(f"Left out {pending:,} pending rows; `batchllm run` answers them.", err=True)


@main.command("eval")
@options.job
@options.gold(required=True)
@options.as_json
@options.settings
def eval_(job: Path, gold: tuple[str, ...], as_json: bool, settings: Settings) -> None:
    """Compare the answers with gold labels: accuracy, F1, kappa and mistakes."""
    from batchllm.cli.evaluation_view import evaluation_lines
    from batchllm.job.loading import load_job
    from batchllm.output.evaluation.tables import MOST_LABELS
    from batchllm.runner.evaluating import evaluate_job

    loaded = load_job(job, settings, check_models=False)
    found = evaluate_job(loaded, gold, None if as_json else MOST_LABELS)
    _print([json.dumps(found, indent=2)] if as_json else evaluation_lines(found))


@main.command()
@options.job
@click.argument("file", type=options.FILE)
@options.gold(required=False)
@options.force
@options.settings
def report(job: Path, file: Path, gold: tuple[str, ...], force: bool, settings: Settings) -> None:
    """Write one self-contained HTML page about the results and the runs."""
    from batchllm.job.loading import load_job
    from batchllm.runner.reporting import write_report

    write_report(load_job(job, settings, check_models=False), file, gold, force)


@main.command()
@options.job
@options.settings
def pull(job: Path, settings: Settings) -> None:
    """Download and convert the models now, for nodes with no network."""
    from batchllm.job.loading import load_job
    from batchllm.runner.run import pull_models

    identities = pull_models(load_job(job, settings, check_inputs=False), refresh=True)
    _print(dict.fromkeys(f"{t.name}: {i.files.path}" for t, i in identities.items() if i.files))


@main.command()
@options.job
@click.option("--submit", is_flag=True, help="Pull the models, and submit the unfinished shards.")
@options.retry_failed
@options.settings
def slurm(job: Path, submit: bool, retry_failed: bool, settings: Settings) -> None:
    """Print or submit the sbatch script."""
    from batchllm.cli import cluster

    (cluster.submit if submit else cluster.print_script)(job, settings, retry_failed)


@main.command("slurm-task", hidden=True)
@click.argument("job", type=options.FILE, required=False)
@click.option("--shards", type=click.IntRange(1))
@click.option("--first-shard", type=click.IntRange(0), default=0)
@click.option("--shell", is_flag=True, help="Print the shell function that runs this command.")
@options.retry_failed
@options.settings
def slurm_task(job: Path | None, shell: bool, **others: Any) -> None:
    """Run one task of a Slurm job."""
    from batchllm.cli import cluster

    if shell:
        return cluster.print_task_function()
    if not job:
        raise UnusableError("Name the job file, as in: sbatch slurm/cpu.sbatch job.yaml")
    sys.exit(cluster.run_task(job, **others))


@main.command()
@options.job
@click.option("--schedule", required=True, metavar="EXPR", help='Such as "0 2 * * *".')
@options.max_time
@options.settings
def cron(job: Path, schedule: str, max_time: float | None, settings: Settings) -> None:
    """Print a crontab line."""
    from batchllm.job.loading import load_job
    from batchllm.launch.cron import crontab_line

    load_job(job, settings, check_inputs=False)
    arguments = options.as_arguments(settings)
    arguments += ["--max-time", f"{max_time:.0f}s"] if max_time else []
    click.echo(crontab_line(Path(os.path.abspath(job)), schedule, arguments))


@main.command()
def doctor() -> None:
    """Check this installation and machine. Exits with 1 if there is a problem."""
    from batchllm.cli.doctor import findings

    found = list(findings())
    _print(f"{verdict:8}{topic:14}{text}" for verdict, topic, text in found)
    sys.exit(int(any(finding.verdict == "PROBLEM" for finding in found)))


@main.command()
def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from batchllm.job.json_schema import job_schema

    click.echo(json.dumps(job_schema(), indent=1))
