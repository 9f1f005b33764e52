"""A run: render the inputs, subtract the log, compute the rest, publish the join."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from batchllm.disk import fenced
from batchllm.errors import BusyError, FileGoneError, ResourceError, RunError, SpecError
from batchllm.exported import Exported
from batchllm.job.inputs.files import find_files, refuse_missing_inboxes
from batchllm.job.tasks import Job, Task
from batchllm.layout import Layout
from batchllm.records import Shard
from batchllm.runner.answering import Answering
from batchllm.runner.changes import say_what_changed
from batchllm.runner.identity import Identity, identify
from batchllm.runner.journal import Journal
from batchllm.runner.modelfiles import with_modelfiles
from batchllm.runner.owner import refuse_another_owner, take_ownership
from batchllm.runner.progress import Observer, RunSummary
from batchllm.runner.stamp import Stamp
from batchllm.runner.standby import Standby
from batchllm.runner.status import count_cuts, count_states
from batchllm.runner.stopping import TIME_LIMIT, Interrupt, Stopper
from batchllm.runner.workspace import Workspace
from batchllm.sizing import MIB
from batchllm.store.claims import claiming
from batchllm.store.history import last_report
from batchllm.store.ledger import Mask, State
from batchllm.store.manifest import FORMAT, Manifest, read_manifest, updating_manifest
from batchllm.store.publishing import publish, refuse_foreign_results

ROWS_FAILED = 3
_MAX_ATTEMPTS = 10
_MIN_FREE_SPACE = MIB // 4
_PUBLISH_SECONDS_AFTER_TIME_LIMIT = 6


@dataclass(frozen=True)
class RunOptions:
    limit: int | None = None
    shard: Shard = field(default_factory=Shard)
    retry_failed: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.shard.index < self.shard.count:
            raise SpecError(f"There is no shard {self.shard}: in I/N, I counts from 0 to N - 1.")
        if self.limit is not None and self.limit < 0:
            raise SpecError(f"The limit must be 0 or more, not {self.limit}.")


def run_job(
    job: Job,
    options: RunOptions,
    stopper: Stopper,
    observer: Observer,
    summary: RunSummary,
    standby: Standby,
) -> None:
    """Fills in `summary` as it goes, so that the caller has it also after an error."""
    layout = Layout(job.output)
    refuse_missing_inboxes(job.spec)
    files = find_files(job.spec)
    summary.results = layout.results
    journal = Journal(layout, options.shard, summary, observer)
    with journal.recording(stopper), _using_output(layout, summary):
        with claiming(layout, options.shard) as scratch:
            job = with_modelfiles(job)
            manifest, identities = _pull(job, layout.worker_log(options.shard, "probe"))
            Exported(layout).migrate()
            for attempt in count():
                (folder := scratch / str(attempt)).mkdir()
                workspace = Workspace(job, files, manifest, identities, folder, may_write=True)
                if _run(workspace, options, stopper, journal, summary, standby):
                    break
                shutil.rmtree(folder)
                if attempt == _MAX_ATTEMPTS:
                    raise BusyError(f"The inputs or {layout.output} keep changing. Run it again.")
                manifest.format = FORMAT
                files = find_files(job.spec)
                if summary.rows:
                    limit = options.limit and 0
                    options = replace(options, limit=limit, retry_failed=False)
        if summary.failed_over(job.spec.max_failed):
            summary.exit_code = ROWS_FAILED


def pull_models(job: Job, refresh: bool = False) -> dict[Task, Identity]:
    layout = Layout(job.output)
    with _using_output(layout):
        return _pull(job, layout.worker_log(Shard(), "pull"), refresh)[1]


def _pull(job: Job, log_path: Path, refresh: bool = False) -> tuple[Manifest, dict[Task, Identity]]:
    """Fetch the models, and pin their hub commits in the manifest."""
    layout = Layout(job.output)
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


def _run(
    workspace: Workspace,
    options: RunOptions,
    stopper: Stopper,
    observer: Observer,
    summary: RunSummary,
    standby: Standby,
) -> bool:
    """Returns False if what it read has gone out of date, and must be read again."""
    stamp, shard, layout = Stamp(workspace), options.shard, workspace.layout
    counts = stamp.recorded_counts()
    if counts and not counts["pending"] and not counts["failed"]:
        return True
    reported = last_report(layout, shard)
    is_reported = counts and layout.published.stat().st_mtime <= reported
    if counts and not counts["pending"] and is_reported and not options.retry_failed:
        return True
    try:
        workspace.stage(for_shards=shard.count > 1)
    except FileGoneError:
        return False
    if workspace.kept and workspace.kept.are_outdated:
        return False
    log_path = partial(layout.worker_log, shard)
    answering = Answering(
        workspace, summary, stopper, observer, log_path, standby, options.retry_failed
    )
    own = _own_rows(workspace, shard)
    rows = own & answering.unfinished_rows()
    if options.limit is not None:
        rows[np.flatnonzero(rows)[options.limit :]] = False
    if not summary.rows:
        answering.count_earlier(own, reported)
    say_what_changed(workspace, answering)
    workspace.log.damaged.clear()
    try:
        answering.run(rows)
    except Interrupt:
        # A nightly job that always runs out of time should still show what it has.
        if stopper.reason == TIME_LIMIT and summary.answered:
            stopper.allow(_PUBLISH_SECONDS_AFTER_TIME_LIMIT)
            _publish(workspace, stamp, own, summary)
            stopper.reason = TIME_LIMIT
        raise
    standby.dismiss()  # publishing may need its memory
    return _publish(workspace, stamp, own, summary)


def _own_rows(workspace: Workspace, shard: Shard) -> Mask:
    if shard.count == 1:
        return np.ones(workspace.carried.rows, bool)
    with updating_manifest(workspace.layout) as manifest:
        common = {*manifest.spread_prefixes, *workspace.hashes.common_prefixes()}
        workspace.manifest.spread_prefixes = manifest.spread_prefixes = sorted(common)
    own: Mask = workspace.shards(shard.count) == shard.index
    return own


def _publish(workspace: Workspace, stamp: Stamp, own: Mask, summary: RunSummary) -> bool:
    layout = workspace.layout
    for setup in {ledger.setup for ledger in workspace.ledgers.values()}:
        workspace.log.merge_small_parts(setup)
    with fenced(layout.lock("publish")) as fence:
        of_the_log = stamp.of_the_log()
        if stamp.is_overtaken():
            return False
        # Other shards may have answered earlier steps in the meantime.
        for wave in range(1, workspace.waves):
            workspace.render_again(wave)
        states = workspace.states()
        counts = count_states(states.values()) | count_cuts(workspace)
        summary.pending = counts["pending"]
        if any((model[~own] == State.PENDING).any() for model in states.values()):
            return not workspace.log.damaged  # the last shard to finish publishes
        results = workspace.results()
        if workspace.log.damaged:
            return False
        summary.displaced += publish(results, layout, workspace.database, fence)
        summary.published = True
        stamp.record(of_the_log, counts, fence)
    return True


@contextmanager
def _using_output(layout: Layout, summary: RunSummary | None = None) -> Iterator[None]:
    """Check the output folder, and explain a disk error that comes later all the same."""
    try:
        refuse_foreign_results(layout)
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
