"""A job's progress, from what is on disk."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchllm.records import CUTS
from batchllm.runner.stamp import Stamp
from batchllm.runner.workspace import Workspace
from batchllm.store.history import live_runs, read_history
from batchllm.store.ledger import State

_ROWS_AT_ONCE = 65_536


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


def count_states(states: Iterable[NDArray[np.uint8]]) -> dict[str, int]:
    arrays = list(states)
    counts = {state.name.lower(): sum(int((a == state).sum()) for a in arrays) for state in State}
    return {"total": sum(counts.values()), **counts}


def count_cuts(workspace: Workspace) -> dict[str, int]:
    """As of the last `workspace.states()`."""
    return {name: sum(ledger.cuts[name] for ledger in workspace.ledgers.values()) for name in CUTS}


def read_status(workspace: Workspace, shard_count: int | None = None) -> Status:
    history, live = read_history(workspace.layout), live_runs(workspace.layout)
    if not shard_count:
        latest = (live or history)[-1:]
        shard_count = int(latest[0]["shard"].partition("/")[2]) if latest else 1
    counts = Stamp(workspace).recorded_counts()
    if counts and not counts["failed"] and shard_count == 1:
        status = Status(**counts)
    else:
        workspace.stage(for_shards=shard_count > 1)
        status = staged_status(workspace, shard_count)
    status.running = bool(live)
    for shard in status.shards:
        ended = [entry["exit_code"] for entry in history if entry["shard"] == shard["shard"]]
        shard["running"] = any(note["shard"] == shard["shard"] for note in live)
        shard["last_exit_code"] = ended[-1] if ended else None

    rate = sum(note["rows_per_second"] for note in live)
    worked = [entry["models"] for entry in history if entry["models"] and entry["rows"]]
    if not rate and worked:
        seconds = sum(model["seconds"] for model in worked[-1])
        rate = sum(model["rows"] for model in worked[-1]) / seconds if seconds else 0
    if rate:
        status.rows_per_second = rate / len(workspace.job.steps)
        status.seconds_left = status.pending / status.rows_per_second
    return status


def staged_status(workspace: Workspace, shard_count: int = 1) -> Status:
    states = workspace.states().values()
    counts: dict[str, Any] = count_states(states) | count_cuts(workspace)
    status = Status(**counts)
    status.failures = _failures(workspace)
    if shard_count > 1:
        owners = workspace.shards(shard_count)
        status.shards = [
            {"shard": f"{n}/{shard_count}", **count_states(model[owners == n] for model in states)}
            for n in range(shard_count)
        ]
    return status


def _failures(workspace: Workspace) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for ledger in workspace.ledgers.values():
        answers = ledger.answers(["cause", "error"], only_failed=True)
        if answers.first("cause") is None:
            continue
        failed = ledger.states() == State.FAILED
        for start in range(0, ledger.size, _ROWS_AT_ONCE):
            part = failed[start : start + _ROWS_AT_ONCE]
            for row in answers.take(len(part)).filter(part).drop_null().to_pylist():
                entry = {"cause": row["cause"], "count": 0, "example": row["error"]}
                found.setdefault(row["cause"], entry)["count"] += 1
    return sorted(found.values(), key=lambda entry: -entry["count"])
