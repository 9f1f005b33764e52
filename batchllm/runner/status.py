"""A job's progress, from what is on disk."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchllm.pipeline.request_table import State
from batchllm.pipeline.shards import Sharding
from batchllm.pipeline.tallies import Tallies, Tally, summed_failures
from batchllm.pipeline.units import Unit
from batchllm.pipeline.workspace import Workspace
from batchllm.records import CUTS
from batchllm.store.history import live_runs, read_history

_BYTES_AT_ONCE = 512 << 20
# A unit can gain answers through equal rows in another. Up to here, looking for them is quick.
_BYTES_TO_COUNT_AGAIN = 16 << 20


@dataclass
class Status:
    """Counts result rows, one for each input row, model and sample."""

    total: int
    done: int
    failed: int
    pending: int  # these three add up to `total`
    # Answers that were shortened, counted for each step.
    cut_off: int = 0
    truncated: int = 0
    reasoning_cut: int = 0
    failures: list[dict[str, Any]] = field(default_factory=list)  # cause, count, example
    running: bool = False
    rows_per_second: float | None = None
    seconds_left: float | None = None
    slurm_job: str | None = None
    shards: list[dict[str, Any]] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        """So that code can treat this and `status --json` alike."""
        return vars(self)[key]


def read_status(workspace: Workspace, shard_count: int | None = None) -> Status:
    history, live = read_history(workspace.layout), live_runs(workspace.layout)
    if not shard_count:
        latest = (live or history)[-1:]
        shard_count = int(latest[0]["shard"].partition("/")[2]) if latest else 1
    status = count_rows(workspace, shard_count)
    status.running = bool(live)
    exit_codes = {record["shard"]: record["exit_code"] for record in history}
    running = {note["shard"] for note in live}
    for shard in status.shards:
        shard["running"] = shard["shard"] in running
        shard["last_exit_code"] = exit_codes.get(shard["shard"])

    rate = sum(note["rows_per_second"] for note in live)
    worked = [record["models"] for record in history if record["models"] and record["rows"]]
    if not rate and worked:
        seconds = sum(model["seconds"] for model in worked[-1])
        rate = sum(model["rows"] for model in worked[-1]) / seconds if seconds else 0
    if rate:
        status.rows_per_second = rate / len(workspace.job.steps)
        status.seconds_left = status.pending / status.rows_per_second
    return status


def count_rows(workspace: Workspace, shard_count: int = 1) -> Status:
    sharding = Sharding(workspace, shard_count)
    tallies = _tallies(workspace)
    summed: Counter[str] = Counter()
    for tally in tallies.values():
        summed.update(tally.counts)
    counts: dict[str, Any] = _named([summed[state.name.lower()] for state in State])
    counts |= {name: summed[name] for name in CUTS}
    status = Status(**counts)
    status.failures = summed_failures([f for tally in tallies.values() for f in tally.failures])
    if shard_count > 1:
        by_shard = enumerate(_by_shard(workspace, sharding, tallies))
        status.shards = [{"shard": f"{n}/{shard_count}", **_named(own)} for n, own in by_shard]
    return status


def _named(by_state: list[int]) -> dict[str, int]:
    return {"total": sum(by_state), **{state.name.lower(): by_state[state] for state in State}}


def _tallies(workspace: Workspace) -> dict[Unit, Tally]:
    tallies = Tallies(workspace)
    found = {unit: tally for unit in workspace.units if (tally := tallies.current(unit))}
    unfinished = [unit for unit, tally in found.items() if not tally.is_finished]
    if sum(unit.size for unit in unfinished) <= _BYTES_TO_COUNT_AGAIN:
        found = {unit: tally for unit, tally in found.items() if tally.is_finished}
    uncounted = [unit for unit in workspace.units if unit not in found]
    for units in _in_portions(uncounted):
        found |= tallies.recount(units)
        for unit in units if len(units) < len(uncounted) else ():
            workspace.staging.free_scratch(unit)
    if not any(tally.counts["done"] for tally in found.values()):
        workspace.refuse_if_unreadable(uncounted)
    return {unit: found[unit] for unit in workspace.units}


def _in_portions(units: list[Unit]) -> Iterator[list[Unit]]:
    portion, size = [], 0
    for unit in units:
        portion.append(unit)
        if (size := size + unit.size) >= _BYTES_AT_ONCE or unit is units[-1]:
            yield portion
            portion, size = [], 0


def _by_shard(workspace: Workspace, sharding: Sharding, tallies: dict[Unit, Tally]) -> Any:
    counts = np.zeros((sharding.count, len(State)), np.int64)
    if not sharding.divides_units:
        for unit, tally in tallies.items():
            counts[sharding.lane_of[unit]] += [tally.counts[state.name.lower()] for state in State]
        return counts.tolist()
    for units in map(sharding.units_of, range(sharding.lanes)):
        counts += workspace.select(units).counts(sharding.owners(units), sharding.count)
    return counts.tolist()


def unfinished_shards(workspace: Workspace, count: int, retry_failed: bool) -> list[int]:
    """Of a large job, it reads no input: a unit with no tally is unfinished."""
    sharding, tallies = Sharding(workspace, count), Tallies(workspace)
    if sharding.lanes == 1:
        status = count_rows(workspace, count)
        shards = enumerate(status.shards or [vars(status)])
        return [n for n, shard in shards if shard["pending"] or (retry_failed and shard["failed"])]
    tallies.recount(
        [u for u in workspace.units if tallies.was_finished(u) and not tallies.current(u)]
    )
    lanes = {
        sharding.lane_of[unit]
        for unit in workspace.units
        if not (tally := tallies.last(unit))
        or not tally.is_finished
        or (retry_failed and tally.failures)
    }
    return [n for n in range(count) if n % sharding.lanes in lanes]
