"""Brings the results up to date with the tallies: one file, or one for each input file."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.disk import digest_of, fenced, read_note, write_note
from batchllm.layout import ResultsFile
from batchllm.output.by_source import write_by_source
from batchllm.output.publishing import is_sound, publish, retire, write_results
from batchllm.output.results import Results
from batchllm.output.splicing import Stretch, old_starts, spliced
from batchllm.pipeline import shards
from batchllm.pipeline.snapshot import signature_of
from batchllm.pipeline.tallies import Tallies, Tally
from batchllm.pipeline.units import Unit
from batchllm.pipeline.workspace import Workspace
from batchllm.store.kept_files import kept_files
from batchllm.workers.progress import RunSummary

_SHARE_OF_THE_RUN = 1 / 10  # that publishing early may take


class OutdatedError(Exception):
    """What the run has read no longer holds, and must be read again."""


class Publication:
    def __init__(self, workspace: Workspace, tallies: Tallies, summary: RunSummary) -> None:
        self._workspace, self._tallies, self._summary = workspace, tallies, summary
        self._layout = workspace.layout
        self._results_at_first = signature_of(self._layout.results)

    def _current(self, units: list[Unit]) -> dict[Unit, Tally]:
        """Those whose parts of the log have changed are counted again."""
        found = {unit: self._tallies.current(unit) for unit in units}
        counted = self._tallies.recount([unit for unit, tally in found.items() if not tally])
        if not all(tally.is_finished for tally in counted.values()):
            raise OutdatedError
        return {unit: tally or counted[unit] for unit, tally in found.items()}

    def _digest(self, tallies: dict[Unit, Tally], units: list[Unit]) -> str | None:
        """Units with no rows, such as an emptied inbox, make no difference."""
        units = [unit for unit in units if any(tallies[unit].entries)] or units
        keys = list(map(self._workspace.staging.key, units))
        return digest_of(keys, [tallies[unit].version for unit in units]) if all(keys) else None

    def _check(self, written: int, tallies: dict[Unit, Tally]) -> None:
        if self._workspace.log.damaged or written < sum(t.answered for t in tallies.values()):
            self._tallies.mark_busy(list(tallies))
            raise OutdatedError

    def _check_kept_rows(self) -> None:
        """Another shard may have stored more."""
        workspace = self._workspace
        if workspace.job.spec.accumulate and workspace.kept_files != kept_files(self._layout):
            raise OutdatedError

    def one_file(self) -> None:
        workspace, file = self._workspace, self._layout.one_file
        tallies = self._current(workspace.units)
        digest = self._digest(tallies, workspace.units)
        if _holds(file, digest):
            return
        with fenced(self._layout.lock("publish")) as fence:
            self._check_kept_rows()
            is_overtaken = self._results_at_first != signature_of(file.path)
            if is_overtaken and workspace.snapshot.is_outdated():
                raise OutdatedError
            stretches = [
                Stretch(
                    self._digest(tallies, [unit]) if tally.is_finished else None, tally.answered
                )
                for unit, tally in tallies.items()
            ]
            schema, tables = self._spliced(stretches, tallies) or self._joined(tallies)
            fresh = fence / file.path.name
            rows = write_results(fresh, file, schema, tables)
            self._check(rows, tallies)
            is_as_counted = rows == sum(stretch.rows for stretch in stretches)
            self._publish(fresh, file, digest, fence, stretches=stretches if is_as_counted else [])
            self._retire(self._layout.files_by_source())

    def _joined(self, tallies: dict[Unit, Tally]) -> tuple[pa.Schema, Iterator[pa.Table]]:
        selection = self._workspace.select_all()
        if not all(tally.is_finished for tally in tallies.values()):
            selection.refresh()  # another shard may have published more of them
        results = Results(selection)
        return results.schema, iter(results)

    def _spliced(
        self, stretches: list[Stretch], tallies: dict[Unit, Tally]
    ) -> tuple[pa.Schema, Iterator[pa.Table]] | None:
        """If the job is large and finished, and its last file is sound and has the same columns."""
        file, units = self._layout.one_file, list(tallies)
        is_large = sum(unit.size for unit in units) >= shards.SMALL_JOB_BYTES
        if not (is_large and all(tally.is_finished for tally in tallies.values())):
            return None
        note = read_note(file.published) or {}
        starts = old_starts([Stretch(*pair) for pair in note.get("stretches", [])], stretches)
        changed = [unit for unit, start in zip(units, starts, strict=True) if start is None]
        is_as_written = note.get("signature") == signature_of(file.path)
        if not (0 < len(changed) < len(units) and is_as_written and is_sound(file)):
            return None
        results = Results(self._workspace.select(changed))
        if not results.schema.equals(pq.read_schema(file.path)):
            return None
        return results.schema, spliced(file.path, iter(results), stretches, starts, results.schema)

    def _publish(
        self, fresh: Path, file: ResultsFile, digest: str | None, fence: Path, **facts: Any
    ) -> None:
        database = self._workspace.database
        self._summary.displaced += publish(fresh, file, self._layout, database, fence)
        self._summary.published = True
        if digest:
            note = {"digest": digest, "signature": signature_of(file.path), **facts}
            write_note(file.published, note, fence)

    def _retire(self, files: Iterable[ResultsFile]) -> None:
        self._summary.displaced += sum(retire(file, self._layout) for file in files)

    @cached_property
    def _units_of(self) -> dict[str, list[Unit]]:
        """By `source_file`."""
        found, staging = defaultdict(list), self._workspace.staging
        for unit in self._workspace.units:
            for source in staging.facts(unit).sources if unit.sources is None else unit.sources:
                found[source].append(unit)
        return found

    def per_file(self, units: list[Unit], are_ours_alone: bool = False) -> None:
        """Each finished input file that has rows in these units.

        An unfinished one's old file would be stale, so it is written too if no shard shares it.
        """
        workspace, ours = self._workspace, set(units)

        def is_ready(source: str, own: list[Unit]) -> bool:
            if ours.isdisjoint(own):
                return False
            is_ours_alone = are_ours_alone and ours.issuperset(own)
            is_finished = all(map(self._tallies.was_finished, own))
            return is_finished or (is_ours_alone and self._layout.file_for(source).path.exists())

        ready = {source: own for source, own in self._units_of.items() if is_ready(source, own)}
        tallies = self._current(self._in_order(ready.values()))
        digests = {source: self._digest(tallies, own) for source, own in ready.items()}
        files = {source: self._layout.file_for(source) for source in ready}
        due = [source for source in ready if not _holds(files[source], digests[source])]
        if not due:
            return
        selection = workspace.select(self._in_order(ready[source] for source in due))
        workspace.refuse_if_unreadable(selection.units)
        # Before the lock is taken, as many shards may be at this point.
        fresh, rows = write_by_source(Results(selection), due, workspace.database)
        self._check(rows, {unit: tallies[unit] for unit in selection.units})
        snapshot = workspace.snapshot
        changed_at = {file.name: snapshot.changed_at(file) for file in snapshot.files}
        with fenced(self._layout.lock("publish")) as fence:
            self._check_kept_rows()
            for source in due:
                file, own_time = files[source], changed_at.get(source, 0)
                other_time = (read_note(file.published) or {}).get("input_changed_at", 0)
                if other_time > own_time and any(unit.has_changed() for unit in ready[source]):
                    continue  # another run has published a later state of this input
                moved = fresh[source].rename(fence / file.path.name)
                self._publish(moved, file, digests[source], fence, input_changed_at=own_time)

    def _in_order(self, lists: Iterable[list[Unit]]) -> list[Unit]:
        wanted = {unit for units in lists for unit in units}
        return [unit for unit in self._workspace.units if unit in wanted]

    def retire_other_files(self) -> None:
        """Under `per_file`: those of inputs that have gone, and the one file of other times."""
        layout = self._layout
        is_replaced = layout.results.exists() and not self._summary.pending
        others = {layout.one_file} if is_replaced else set()
        others |= set(layout.files_by_source()) - set(map(layout.file_for, self._units_of))
        if others:
            self._workspace.refuse_if_unreadable([])
            with fenced(layout.lock("publish")):
                self._check_kept_rows()
                if not self._workspace.snapshot.is_outdated():
                    self._retire(others)


def _holds(file: ResultsFile, digest: str | None) -> bool:
    note = read_note(file.published) or {}
    is_as_written = note.get("signature") == signature_of(file.path)
    return digest is not None and note.get("digest") == digest and is_as_written


class EarlyPublication:
    """Under `per_file`, publishes finished files while the workers go on with the others."""

    def __init__(self, publication: Publication, tallies: Tallies) -> None:
        self._publication, self._tallies = publication, tallies
        self._published, self._next_time = 0, 0.0

    def restart(self) -> None:
        """For another attempt, which goes through the units again."""
        self._published = 0

    def is_due(self, units: int) -> bool:
        return units > self._published and time.monotonic() >= self._next_time

    def publish(self, first_units: list[Unit]) -> None:
        """Their requests are all answered, though a check may yet ask for more."""
        started, units = time.monotonic(), first_units[self._published :]
        self._tallies.recount(units)
        with suppress(OutdatedError):  # the end of the run will find that too
            self._publication.per_file(units)
        self._published = len(first_units)
        self._next_time = started + (time.monotonic() - started) / _SHARE_OF_THE_RUN
