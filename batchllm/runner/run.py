"""A run: render the inputs, subtract the log, compute the rest, publish the join."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from batchllm.errors import BusyError, InputChangedError, ResourceError, RunError
from batchllm.exported import Exported
from batchllm.inputs.finding import refuse_missing_inboxes
from batchllm.job.tasks import Job, Task
from batchllm.layout import OutputLayout
from batchllm.output.publishing import refuse_foreign_results
from batchllm.pipeline.identity import Identity, identify
from batchllm.pipeline.modelfiles import with_modelfiles
from batchllm.pipeline.owner import refuse_another_owner, take_ownership
from batchllm.pipeline.snapshot import Snapshot
from batchllm.pipeline.workspace import Workspace
from batchllm.records import Shard
from batchllm.runner.journal import Journal
from batchllm.runner.publication import OutdatedError
from batchllm.runner.shard_run import RunOptions, ShardRun
from batchllm.runner.stopping import Stopper
from batchllm.sizing import MIB
from batchllm.store.claims import claiming
from batchllm.store.manifest import Manifest, read_manifest, updating_manifest
from batchllm.workers.progress import Observer, RunSummary
from batchllm.workers.spare_child import SpareChild

ROWS_FAILED = 3
_MAX_ATTEMPTS = 10
_MIN_FREE_SPACE = MIB // 4


def run_job(
    job: Job,
    options: RunOptions,
    stopper: Stopper,
    observer: Observer,
    summary: RunSummary,
    spare: SpareChild,
) -> None:
    """Fills in `summary` as it goes, so that the caller has it also after an error."""
    layout = OutputLayout(job.output)
    refuse_missing_inboxes(job.spec)
    snapshot = Snapshot(job.spec, job.listed_files)
    summary.results = layout.results_by_file if job.spec.publish == "per_file" else layout.results
    journal = Journal(layout, options.shard, summary, observer)
    with journal.recording(stopper), _using_output(layout, summary):
        with claiming(layout, options.shard) as scratch:
            job = with_modelfiles(job)
            manifest, identities = _pull(job, layout.worker_log(options.shard, "probe"))
            Exported(layout).migrate()
            for attempt in count():
                (folder := scratch / str(attempt)).mkdir()
                with suppress(InputChangedError, OutdatedError):
                    workspace = Workspace(
                        job,
                        snapshot,
                        manifest,
                        identities,
                        folder,
                        True,
                        retry_failed=options.retry_failed,
                    )
                    ShardRun(workspace, options, stopper, journal, summary, spare).run()
                    break
                shutil.rmtree(folder)
                if attempt == _MAX_ATTEMPTS:
                    raise BusyError(f"The inputs or {layout.output} keep changing. Run it again.")
                manifest, snapshot = read_manifest(layout), Snapshot(job.spec)
                if summary.rows:
                    limit = options.limit and 0
                    options = replace(options, limit=limit, retry_failed=False)
        if summary.failed_over(job.spec.max_failed):
            summary.exit_code = ROWS_FAILED


def pull_models(job: Job, refresh: bool = False) -> dict[Task, Identity]:
    layout = OutputLayout(job.output)
    with _using_output(layout):
        return _pull(job, layout.worker_log(Shard(), "pull"), refresh)[1]


def _pull(job: Job, log_path: Path, refresh: bool = False) -> tuple[Manifest, dict[Task, Identity]]:
    """Fetch the models, and pin their hub commits in the manifest."""
    layout = OutputLayout(job.output)
    while True:
        draft = read_manifest(layout)
        refuse_another_owner(job, draft)
        identities = identify(job, draft, log_path, refresh)
        with updating_manifest(layout) as manifest:
            take_ownership(job, manifest)
            manifest.commits = draft.commits | manifest.commits
        # Another shard may have pinned another commit in the meantime.
        if draft.commits.items() <= manifest.commits.items():
            return manifest, identities


@contextmanager
def _using_output(layout: OutputLayout, summary: RunSummary | None = None) -> Iterator[None]:
    """Check the output folder, and explain a disk error that comes later all the same."""
    try:
        refuse_foreign_results(layout.one_file, layout)
        layout.state.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(layout.state).free) < _MIN_FREE_SPACE:
            raise OSError(f"its disk is full, with {free:,} bytes of free space")
        if not all(os.access(folder, os.W_OK) for folder in (layout.output, layout.state)):
            raise OSError("the folder is not writable")
        yield
    except OSError as error:
        kind = RunError if summary and summary.models else ResourceError
        raise kind(
            f"Cannot write to {layout.output}: {error}. Make room or fix the permissions, and run "
            "the job again: it goes on from its last checkpoint."
        ) from error
