"""One shard's work on the inputs as they were listed. Units that are finished are not opened."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from batchllm.errors import SpecError
from batchllm.pipeline.request_table import Mask, State
from batchllm.pipeline.selection import Selection
from batchllm.pipeline.shards import Sharding
from batchllm.pipeline.tallies import Tallies, Tally
from batchllm.pipeline.units import Unit
from batchllm.pipeline.workspace import Workspace
from batchllm.records import Shard
from batchllm.runner.answering import Answering
from batchllm.runner.changes import Changes
from batchllm.runner.journal import Journal
from batchllm.runner.model_runs import ModelRuns
from batchllm.runner.publication import EarlyPublication, OutdatedError, Publication
from batchllm.runner.stopping import TIME_LIMIT, Interrupt, Stopper
from batchllm.store.history import last_report
from batchllm.workers.progress import RunSummary
from batchllm.workers.spare_child import SpareChild

_PUBLISH_SECONDS_AFTER_TIME_LIMIT = 6


@dataclass(frozen=True)
class RunOptions:
    limit: int | None = None
    shard: Shard = field(default_factory=Shard)
    retry_failed: bool = False
    publishes: bool = True
    # Called at the end, while the rows are still staged.
    take_results: Callable[[Workspace], None] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.shard.index < self.shard.count:
            raise SpecError(f"There is no shard {self.shard}: in I/N, I counts from 0 to N - 1.")
        if self.limit is not None and self.limit < 0:
            raise SpecError(f"The limit must be 0 or more, not {self.limit}.")


@dataclass
class ShardRun:
    workspace: Workspace
    options: RunOptions
    stopper: Stopper
    journal: Journal
    summary: RunSummary
    spare: SpareChild

    def __post_init__(self) -> None:
        workspace, shard = self.workspace, self.options.shard
        self._sharding, self._tallies = Sharding(workspace, shard.count), Tallies(workspace)
        self._publication = Publication(workspace, self._tallies, self.summary)
        self._units = self._sharding.units_of(shard.index)
        self._reported = last_report(workspace.layout, shard)
        self._is_per_file = workspace.job.spec.publish == "per_file" and self.options.publishes

    def run(self) -> None:
        settled = {unit: tally for unit in self._units if (tally := self._settled(unit))}
        if self.options.shard.count == 1:
            self.workspace.cache.drop_unused()
        if not (units := [unit for unit in self._units if unit not in settled]):
            return self._publish(others_are_pending=False)
        if self.options.retry_failed:
            self._read_failed_documents_again(units)
        selection = self.workspace.select(units)
        self.workspace.refuse_if_unreadable(units)
        own = self._sharding.owners(units) == self.options.shard.index
        self._tallies.mark_busy(units)
        try:
            self._answer(selection, own, list(settled.values()))
        except Interrupt:
            # A nightly job that always runs out of time should still show what it has.
            if self.stopper.reason == TIME_LIMIT and self.summary.answered:
                self.stopper.allow(_PUBLISH_SECONDS_AFTER_TIME_LIMIT)
                with suppress(OutdatedError):
                    self._conclude(selection, own)
                self.stopper.reason = TIME_LIMIT
            raise
        self.spare.dismiss()  # publishing may need its memory
        return self._conclude(selection, own)

    def _read_failed_documents_again(self, units: list[Unit]) -> None:
        for unit in units:
            if any(file.format == "documents" for file in unit.files):
                self.workspace.staging.forget(unit)

    def _settled(self, unit: Unit) -> Tally | None:
        """Its tally, if it is finished and any failures have been reported."""
        tally = self._tallies.current(unit)
        if not tally or not tally.is_finished:
            return None
        is_reported = tally.counted_at <= self._reported and not self.options.retry_failed
        return tally if is_reported or not tally.failures else None

    def _answer(self, selection: Selection, own: Mask, settled: list[Tally]) -> None:
        workspace, options = self.workspace, self.options
        log_path = partial(workspace.layout.worker_log, options.shard)
        runs = ModelRuns(workspace, self.summary, self.stopper, self.journal, log_path, self.spare)
        answering = Answering(selection, runs, options.retry_failed)
        answering.announce = Changes(workspace, settled, options.retry_failed).say
        if self._is_per_file:
            answering.early = EarlyPublication(self._publication, self._tallies)
        if options.limit is not None:
            own = own & answering.unfinished_rows()
            own[np.flatnonzero(own)[options.limit :]] = False
        answering.run(own)

    def _conclude(self, selection: Selection, own: Mask) -> None:
        for setup in {identity.setup for identity in self.workspace.identities.values()}:
            self.workspace.log.merge_small_parts(setup)
        selection.refresh()
        for unit, tally in self._tallies.count(selection).items():
            if tally.is_finished or not self._sharding.divides_units:
                self._tallies.keep(unit)
        if self.workspace.log.damaged:
            raise OutdatedError
        self._count_earlier_failures(selection, own)
        others = 0 if own.all() else selection.counts(own.astype(np.uint32), 2)[0, State.PENDING]
        self._publish(others_are_pending=bool(others))

    def _count_earlier_failures(self, selection: Selection, own: Mask) -> None:
        """Those of runs that were stopped before they could report them."""
        summary, tables = self.summary, list(map(selection.table, selection.job.tasks))
        failed = [(table.states == State.FAILED) & table.for_entries(own) for table in tables]
        summary.earlier_rows = summary.earlier_failed = 0
        if self.options.retry_failed or not any(mask.any() for mask in failed):
            return
        period = (self._reported, self.journal.started_at.timestamp())
        for table, has_failed in zip(tables, failed, strict=True):
            earlier = table.answered_between(*period) & table.for_entries(own)
            summary.earlier_rows += int(earlier.sum())
            summary.earlier_failed += int((earlier & has_failed).sum())

    def _publish(self, others_are_pending: bool) -> None:
        """The last shard to finish writes the one file, and tidies up."""
        workspace, own = self.workspace, set(self._units)
        if self.options.take_results:
            self.options.take_results(workspace)
        if not self.options.publishes:
            return
        tallies = {unit: self._tallies.last(unit) for unit in workspace.units}
        self.summary.pending = _pending(tallies)
        elsewhere = (tally for unit, tally in tallies.items() if unit not in own)
        is_last = not others_are_pending and all(t and t.is_finished for t in elsewhere)
        if self._is_per_file:
            self._publication.per_file(self._units, not self._sharding.divides_units)
            if is_last:
                self._publication.retire_other_files()
        elif is_last:
            self._publication.one_file()
        if is_last:
            workspace.cache.drop_unused()


def _pending(tallies: dict[Unit, Tally | None]) -> int:
    """Units that nobody has counted yet are taken to have as many rows a byte as the others."""
    known = {unit: tally for unit, tally in tallies.items() if tally}
    rows = sum(tally.answered + tally.counts["pending"] for tally in known.values())
    rows_a_byte = rows / max(1, sum(unit.size for unit in known))
    guessed = sum(max(1, round(u.size * rows_a_byte)) for u in tallies if u not in known)
    return guessed + sum(tally.counts["pending"] for tally in known.values())
