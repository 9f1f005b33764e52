"""How far each unit has come. Kept in the cache, this spares later runs and `status` the join."""

import time
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from batchllm.disk import digest_of
from batchllm.pipeline.request_table import State
from batchllm.pipeline.selection import Selection
from batchllm.pipeline.snapshot import Signature, signature_of
from batchllm.pipeline.units import Unit
from batchllm.pipeline.workspace import Workspace
from batchllm.records import CUTS

_NOTE = "tally"
_BUSY: dict[str, Any] = {}
_ENTRIES_AT_ONCE = 65_536


@dataclass
class Tally:
    counts: dict[str, int]  # of result rows by State, and of answers by their cut
    failures: list[dict[str, Any]]  # cause, count, example
    entries: list[int]  # for each task
    version: str  # differs whenever the unit's results do
    counted_at: float
    # It holds while these stay as they are.
    setups: str
    resources: str  # if it has failures, which other resources may cure
    earlier_units: str | None  # if it counts repeats
    parts: dict[str, Signature]  # of the log

    @property
    def is_finished(self) -> bool:
        return not self.counts["pending"]

    @property
    def answered(self) -> int:
        return self.counts["done"] + self.counts["failed"]


class Tallies:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._cache, self._key = workspace, workspace.cache, workspace.staging.key
        setups = [each.setup + each.projector for each in workspace.identities.values()]
        self._setups = digest_of(setups, workspace.job.spec.resources.kv_type)
        self._counted: dict[Unit, Tally] = {}  # by this process
        self._signature = cache(lambda part: signature_of(workspace.layout.answers / part))

    def last(self, unit: Unit) -> Tally | None:
        """Also if the log's parts have changed since. None while a run is working on it."""
        if unit in self._counted:
            return self._counted[unit]
        if not (note := self._note(unit)):
            return None
        tally = Tally(**note)
        holds = (
            tally.setups == self._setups
            and (not tally.failures or tally.resources == self._workspace.log.resources)
            and (not tally.earlier_units or tally.earlier_units == self._earlier_units[unit])
        )
        return tally if holds else None

    def current(self, unit: Unit) -> Tally | None:
        if not (tally := self.last(unit)) or unit in self._counted:
            return tally
        parts = {}
        for name, then in tally.parts.items():
            if not self._signature(name):
                setup, _, part = name.partition("/")
                if not (holder := self._workspace.log.merged_into(setup, part)):
                    return None
                name = f"{setup}/{holder.name}"
            elif self._signature(name) != then:
                return None
            parts[name] = self._signature(name)
        if parts != tally.parts and tally.is_finished:  # so that none need follow the merges again
            self._counted[unit] = replace(tally, parts=parts)
            self.keep(unit)
        return tally

    def was_finished(self, unit: Unit) -> bool:
        return bool((tally := self.last(unit)) and tally.is_finished)

    def _note(self, unit: Unit) -> Any:
        return self._cache.read_note(key, _NOTE) if (key := self._key(unit)) else None

    def mark_busy(self, units: list[Unit]) -> None:
        for unit in units:
            self._counted.pop(unit, None)
            if key := self._key(unit):
                self._cache.write_note(key, _NOTE, _BUSY)

    def count(self, selection: Selection) -> dict[Unit, Tally]:
        units, tasks = selection.units, selection.job.tasks
        numbers = np.repeat(np.arange(len(units), dtype=np.uint32), selection.unit_rows)
        counts, failures = selection.counts(numbers, len(units)), _failures(selection)
        tables = [table for task in tasks for table in selection.tables_behind(task)]
        for n, unit in enumerate(units):
            cuts = sum((Counter(selection.table(task).cuts(n)) for task in tasks), Counter[str]())
            counts_repeats = any(table.files[n].any_random for table in tables)
            self._counted[unit] = Tally(
                counts={state.name.lower(): int(counts[n, state]) for state in State}
                | {name: cuts[name] for name in CUTS},
                failures=failures[n],
                entries=[selection.table(task).files[n].size for task in tasks],
                version=digest_of(self._setups, [selection.version(task, n) for task in tasks]),
                counted_at=time.time(),
                setups=self._setups,
                resources=self._workspace.log.resources,
                earlier_units=self._earlier_units[unit] if counts_repeats else None,
                parts={name: s for table in tables for name, s in table.standing.parts[n].items()},
            )
        return {unit: self._counted[unit] for unit in units}

    def keep(self, unit: Unit) -> None:
        """Its pending rows are right only while no other process answers them."""
        tally = self._counted[unit]
        if key := self._key(unit):
            self._cache.write_note(key, _NOTE, asdict(tally))
        if tally.is_finished:
            self._workspace.staging.drop_prompts(unit)

    def recount(self, units: list[Unit]) -> dict[Unit, Tally]:
        """For units that no run of this process works on."""
        before = {unit: self._note(unit) for unit in units}
        counted = self.count(self._workspace.select(units)) if units else {}
        for unit, tally in counted.items():
            is_left_alone = before[unit] != _BUSY and self._note(unit) == before[unit]
            if tally.is_finished or is_left_alone:
                self.keep(unit)
        return counted

    @cached_property
    def _earlier_units(self) -> dict[Unit, str]:
        units = self._workspace.units
        keys = (self._key(unit) or str(time.time()) for unit in units)
        return dict(zip(units, accumulate(keys, digest_of, initial="none"), strict=False))


def _failures(selection: Selection) -> list[list[dict[str, Any]]]:
    """For each unit."""
    found: list[list[dict[str, Any]]] = [[] for _ in selection.units]
    for table in map(selection.table, selection.job.tasks):
        failed = table.states == State.FAILED
        if not (units := table.units_with(failed)):
            continue
        answers = table.answers(["cause", "error"], units, only_failed=True)
        for n in units:
            for start in range(table.starts[n], table.starts[n + 1], _ENTRIES_AT_ONCE):
                part = failed[start : min(start + _ENTRIES_AT_ONCE, table.starts[n + 1])]
                rows = answers.take(len(part), start).filter(part).drop_null().to_pylist()
                more = ({"cause": r["cause"], "count": 1, "example": r["error"]} for r in rows)
                found[n] = summed_failures([*found[n], *more])
    return found


def summed_failures(failures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One for each cause, the most common first."""
    by_cause: dict[str, dict[str, Any]] = {}
    for failure in failures:
        by_cause.setdefault(failure["cause"], failure | {"count": 0})["count"] += failure["count"]
    return sorted(by_cause.values(), key=lambda failure: -failure["count"])
