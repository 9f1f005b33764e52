"""Runs for check_card.py: of any length, stopped if they hang, and with their files kept."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import ceil
from pathlib import Path

import contenders
from contenders import Outcome
from workloads import Workload

FIRST_COLUMN = {"classify": "text", "qa": "passage", "generate": "question"}
WIDENING_TOKENS = 450_000  # a job with this many to compute repays wider weights on a GPU


def resized(workload: Workload, rows: int) -> Workload:
    """Any number of rows that share as much as the workload's own do."""
    column, found = FIRST_COLUMN[workload.name], []
    for lap in count():
        # Unless each lap's texts begin differently, they would be answered from the first lap.
        mark = f"({lap}) " if lap else ""
        part = workload.part(rows - len(found))
        found += [{**row, column: mark + row[column]} for row in part.rows]
        if len(found) >= rows:
            break
    return replace(workload, rows=found)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """The contenders end their own processes when an exception passes through them."""

    def give_up(*_) -> None:
        # Not TimeoutError: it is an OSError, which code that waits may catch and ignore.
        raise RuntimeError(f"stopped after {seconds:.0f} s")

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(max(1, ceil(seconds)))
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


@dataclass(frozen=True)
class _KeptWorkload(Workload):
    """run_batchllm works in a temporary folder. A link leads the results and logs out of it."""

    results: Path

    def write_job(self, folder: Path, **keys) -> Path:
        (folder / "results").symlink_to(self.results.absolute())
        return super().write_job(folder, **keys)


def run_and_keep(workload: Workload, model: Path, results: Path) -> tuple[Outcome, dict]:
    """batchllm's outcome, and its own record of the run. `results` is a new folder."""
    results.mkdir(parents=True)
    kept = _KeptWorkload(workload.name, workload.settings, workload.rows, results)
    outcome = contenders.run_batchllm(kept, {"source": str(model)})
    history = json.loads((results / "_batchllm" / "history.jsonl").read_text())
    return outcome, history["models"][0]
