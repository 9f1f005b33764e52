"""Kill and suspend real runs and damage their files, and check that nothing is lost or wrong.

    python benchmarks/chaos.py [--faults 1000] [--seed 0]

Two shards at a time work on a job with two steps, whose inbox is emptied under `accumulate`.
The first step has `each`. Jobs take turns: with `publish: per_file` or one file, and sharded
by files, as large jobs are, or by prefix.
Commits, merges and publishing take milliseconds, so most faults are aimed: a run kills or suspends
itself at its Nth file operation, just before or just after it. A suspension lasts until its leases
have run out and other runs have come and gone.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from tiny import tiny_model

import batchllm

LEASE_SECONDS = 1.5
AIMED_RUN = f"""
import os, re, sys
import batchllm.disk
batchllm.disk.LEASE_SECONDS = {LEASE_SECONDS}
import batchllm.store.answer_log as answer_log
from batchllm.cli.main import main

word, (countdown, after, signal) = sys.argv[1], map(int, sys.argv[2:5])
answer_log.MAX_SMALL_PARTS = 3
if os.path.basename(os.path.dirname(sys.argv[7])).startswith("large"):
    import batchllm.pipeline.shards, batchllm.store.kept_files
    batchllm.pipeline.shards.SMALL_JOB_BYTES = batchllm.store.kept_files._SMALL_FILE_ROWS = 0

def aim_at(name):
    operation = getattr(os, name)
    def wrapped(*arguments, **options):
        global countdown
        path = str(arguments[1] if name == "replace" else arguments[0])
        file = re.sub(r"^\\d+\\.jsonl-.*parquet$", "results.parquet", os.path.basename(path))
        is_due = word in name + " " + file and (countdown := countdown - 1) == 0
        if is_due and not after:
            os.kill(os.getpid(), signal)
        operation(*arguments, **options)
        if is_due and after:
            os.kill(os.getpid(), signal)
    setattr(os, name, wrapped)

aim_at("replace"), aim_at("unlink")
main(sys.argv[5:])
"""
# The operation that each aimed fault hits, and how many of them may go by first.
TARGETS = {
    "a commit": ("replace part-", 3),
    "a merge": ("unlink part-", 2),
    "storing rows": ("replace rows-", 1),
    "previous/": ("replace results-", 1),
    "publishing": ("replace results.parquet", 1),
    "the cache": ("replace t", 12),  # a task's requests, or a tally
}
DAMAGEABLE = {
    "a part": "_batchllm/answers/*/*.parquet",
    "kept rows": "_batchllm/rows/*",
    "the results": "results.parquet",
    "a file's results": "results/*",
    "the cache": "_batchllm/staged/*/*",
    "bookkeeping": "_batchllm/*.json*",
}
# One row at a time and no narrow numbers, so that an answer is the same whenever it is computed.
RESOURCES = {"slots": 1, "threads": 1, "kv_type": "f32"}
WAYS = [("large", "per_file"), ("small", "one_file"), ("large", "one_file"), ("small", "per_file")]
ROUNDS_A_JOB = 25  # then a new one starts, so that every phase of a job's life is hit often


class Chaos:
    def __init__(self, folder: Path, model: Path, chance: random.Random, publish: str) -> None:
        self.chance, self.landed = chance, Counter()
        self.job, self.inbox, self.output = (
            folder / "job.yaml",
            folder / "inbox",
            folder / "results",
        )
        self.inbox.mkdir(parents=True)
        steps = [
            {"name": "first", "each": "[text, text | upper]", "max_tokens": 6},
            {"name": "second", "prompt": "{{ text }} {{ first }}", "max_tokens": 3},
        ]
        spec = {"models": str(model), "inputs": "inbox/*", "output": "results", "steps": steps}
        spec |= {"accumulate": True, "checkpoint_seconds": 0.05, "resources": RESOURCES}
        spec["publish"] = publish
        self.job.write_text(json.dumps(spec))
        self.rows, self.logged, self.are_results_damaged = 0, {}, False

    def start(self, shard: int, aim: str = "never 1 0 0") -> psutil.Popen:
        word, *numbers = aim.rsplit(" ", 3)
        command = [sys.executable, "-c", AIMED_RUN, word, *numbers, "run", "-q", self.job]
        return psutil.Popen([*command, "--shard", f"{shard}/2"], stderr=subprocess.PIPE, text=True)

    def finish(self, process: psutil.Popen) -> int:
        message = process.communicate(timeout=120)[1]
        assert process.returncode in (0, 75, -9) and "Traceback" not in message, message
        return process.returncode

    def deliver(self) -> None:
        rows = [{"id": n, "text": text_of(n)} for n in range(self.rows, self.rows + 8)]
        unfinished = self.inbox / ".unfinished"
        unfinished.write_text("".join(json.dumps(row) + "\n" for row in rows))
        unfinished.rename(self.inbox / f"{self.rows:06}.jsonl")
        self.rows += len(rows)

    def empty_the_inbox(self) -> None:
        """Once a run has come to its end, it has kept all that was there."""
        for file in self.inbox.iterdir():
            file.unlink()

    def round(self) -> None:
        self.deliver()
        kinds = [
            self.chance.choice([*TARGETS, *TARGETS, "any moment", "a worker"]) for _ in range(2)
        ]
        signals = [self.chance.choice([signal.SIGKILL, signal.SIGSTOP]) for _ in range(2)]
        runs = []
        for shard, (kind, number) in enumerate(zip(kinds, signals, strict=True)):
            word, most = TARGETS.get(kind, ("never", 1))
            aim = f"{word} {self.chance.randint(1, most)} {self.chance.randrange(2)} {number:d}"
            runs.append(self.start(shard, aim))
        time.sleep(self.chance.uniform(0.3, 1.8))
        for process, kind, number in zip(runs, kinds, signals, strict=True):
            with suppress(psutil.NoSuchProcess, IndexError):
                if kind == "any moment":
                    process.send_signal(number)
                elif kind == "a worker":
                    process.children()[0].kill()
                    self.landed["kill: a worker"] += 1
        self.damage_a_part()
        while any(p.poll() is None and p.status() != psutil.STATUS_STOPPED for p in runs):
            time.sleep(0.02)

        suspended = [process for process in runs if process.poll() is None]
        if suspended:
            self.deliver()
            time.sleep(LEASE_SECONDS)
            others = [self.start(shard) for shard in self.chance.choice([[0], [1], [0, 1]])]
            if 0 in [self.finish(other) for other in others]:
                self.empty_the_inbox()
        for process, kind in zip(runs, kinds, strict=True):
            if process in suspended:
                process.resume()
                self.landed[f"suspension: {kind}"] += 1
        for process, kind in zip(runs, kinds, strict=True):
            self.landed[f"kill: {kind}"] += self.finish(process) == -9
        self.check()
        self.damage()

    def spoil(self, path: Path) -> None:
        with path.open("r+b") as file:  # never creates one that a merge has just removed
            size = file.seek(0, 2)
            file.seek(at := self.chance.randrange(size))
            if self.chance.random() < 0.25:
                file.truncate()
            else:
                byte = file.read(1)[0]
                file.seek(at)
                file.write(bytes([byte ^ 1 << self.chance.randrange(8)]))

    def damage_a_part(self) -> None:
        """While the runs go on."""
        with suppress(IndexError, FileNotFoundError, ValueError):
            if self.chance.random() < 0.5:
                self.spoil(self.chance.choice(sorted(self.output.glob(DAMAGEABLE["a part"]))))
                self.landed["damage: a part, during a run"] += 1
                self.logged.clear()

    def damage(self) -> None:
        kind = self.chance.choice(list(DAMAGEABLE))
        paths = [path for path in sorted(self.output.glob(DAMAGEABLE[kind])) if path.stat().st_size]
        if not paths:
            return
        path = self.chance.choice(paths)
        sound = path.read_bytes()
        self.spoil(path)
        self.landed[f"damage: {kind}"] += 1
        if kind == "a part":
            self.logged.clear()
        if kind.endswith("results"):
            self.are_results_damaged = True
        try:
            self.check()
        except batchllm.ResourceError as error:  # what cannot be computed again must be restored
            assert str(path) in str(error) or "newer batchllm" in str(error), error
        if kind == "kept rows" or path.name == "manifest.json":
            path.write_bytes(sound)

    def check(self) -> None:
        rows = batchllm.results(self.job).to_pylist()
        check_rows(rows)
        answers = {row["id"]: (row["first"], row["second"]) for row in rows}
        assert self.logged.items() <= answers.items(), "an answer has left the log, or changed"
        self.logged = answers
        results = [] if self.are_results_damaged else self.published()
        for path in [*results, *self.output.glob("previous/*")]:
            check_rows(pq.read_table(path).to_pylist())

    def published(self) -> list[Path]:
        return sorted([*self.output.glob("results.parquet"), *self.output.glob("results/*")])

    def conclude(self) -> None:
        batchllm.run(self.job, progress=False)
        table = pa.concat_tables(map(pq.read_table, self.published()))
        rows = table.to_pylist()
        assert sorted(row["id"] for row in rows) == list(range(self.rows)), "a row is lost"
        clean = json.loads(self.job.read_text()) | {"output": self.output.with_name("clean")}
        clean |= {"inputs": table.select(["id", "text"])}
        batchllm.run(clean, progress=False)
        for row, expected in zip(rows, batchllm.results(clean).to_pylist(), strict=True):
            assert (row["first"], row["second"]) == (expected["first"], expected["second"]), row


def text_of(number: int) -> str:
    return f"row {number}" + "." * (number % 7)


def check_rows(rows: list[dict]) -> None:
    assert len({row["id"] for row in rows}) == len(rows), "a row is there twice"
    for row in rows:
        assert row["text"] == text_of(row["id"]) and not row["first_error"], row
        assert len(row["first"]) == 2 and all(row["first"]) and not row["second_error"], row


def run(folder: Path, model: Path, faults: int, seed: int, rounds: int = ROUNDS_A_JOB) -> Counter:
    chance, landed, ways = random.Random(seed), Counter(), cycle(WAYS)
    while landed.total() < faults:
        size, publish = next(ways)
        chaos = Chaos(folder / f"{size}-{landed.total()}", model, chance, publish)
        for _ in range(rounds):
            if (landed + chaos.landed).total() < faults:
                chaos.round()
        chaos.conclude()
        landed += chaos.landed
        print(f"{landed.total()} faults", file=sys.stderr)
    return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=ROUNDS_A_JOB, help="of each job")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = run(
            Path(scratch), tiny_model(Path(scratch)), options.faults, options.seed, options.rounds
        )
    print("Nothing lost, doubled or wrong after:")
    print(*(f"{count:6} x {kind}" for kind, count in sorted(found.items())), sep="\n")
