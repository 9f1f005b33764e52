"""The parent's time and memory on large jobs, whose files have 100,000 rows each.

    python benchmarks/scale.py growing 10000000     a finished job gets 100 new rows
    python benchmarks/scale.py sharded 100000000    one shard of as many as there are files
    python benchmarks/scale.py documents 10000 --pdfs FOLDER    a finished archive gets ten PDFs

Computing millions of answers would take days, so a finished job's log is written directly.
100 million rows take 25 GB in TMPDIR, and twenty minutes to stage, which `--skip-status` saves.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from tiny import tiny_model

from batchllm.inputs.documents.formats import UnreadableError, extract
from batchllm.job.loading import load_job
from batchllm.pipeline.workspace import reading
from batchllm.store.answer_log import SCHEMA
from batchllm.store.checksums import write_with_checksum
from batchllm.store.parquet import read_parquet

FILE_ROWS, PART_ROWS = 100_000, 1_250_000  # merging makes parts of 32 to 64 MB


def write_rows(path: Path, start: int, count: int) -> None:
    ids = np.arange(start, start + count)
    order, customer = (pa.array(n).cast(pa.string()) for n in (ids, ids * 2654435761 % 2**32))
    pieces = ['{"id": ', order, ', "channel": "email", "text": "Customer ', customer]
    pieces += [" wrote to ask why order ", order, ' has not arrived yet."}\n']
    lines = pc.binary_join_element_wise(*pieces, "")
    path.write_bytes(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])


def measure(label: str, *arguments, until=lambda: False) -> None:
    started, peak, seconds = time.perf_counter(), 0, None
    process = psutil.Popen(
        [sys.executable, *arguments], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        if seconds is None and until():
            seconds = time.perf_counter() - started
            process.send_signal(signal.SIGTERM)
        time.sleep(0.05)
    assert process.returncode in (0, 75), process.stderr.read().decode()
    seconds = seconds or time.perf_counter() - started
    print(f"  {label}: {seconds:.1f} s, parent's peak {peak / 1e6:.0f} MB", flush=True)


class LargeJob:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows, self.files = folder, rows, rows // FILE_ROWS
        self.path = folder / "job.yaml"
        spec = {"models": str(tiny_model(folder)), "inputs": "rows/*.jsonl", "output": "results"}
        spec |= {"system": "You route support messages.", "prompt": "Message: {{ text }}"}
        self.path.write_text(json.dumps({**spec, "max_tokens": 4, "checkpoint_seconds": 0.1}))
        (folder / "rows").mkdir()
        for number in range(self.files):
            write_rows(folder / f"rows/{number:05}.jsonl", number * FILE_ROWS, FILE_ROWS)

    def command(self, label: str, name: str, *options: str, until=lambda: False) -> None:
        measure(label, "-m", "batchllm", name, self.path, *options, until=until)

    def first_answer(self, label: str, *options: str) -> None:
        def parts() -> set[Path]:
            return set(self.folder.glob("results/_batchllm/answers/*/*"))

        before = parts()
        self.command(
            f"{label}, to its first stored answer", "run", *options, until=lambda: parts() - before
        )

    def add_100_rows(self) -> None:
        write_rows(self.folder / f"rows/new-{self.rows}.jsonl", self.rows, 100)
        self.rows += 100

    def answer_everything(self) -> None:
        """In random order, as a run sorts its prompts."""
        with reading(load_job(self.path), keeps_staged=True) as workspace:
            table = workspace.select_all().table(workspace.job.tasks[0])
            tables = (
                t for file in table.files for t in read_parquet(file.path, FILE_ROWS, ["request"])
            )
            requests = pa.concat_tables(tables)["request"].combine_chunks()
            order = np.random.default_rng(0).permutation(len(requests))
            for start in range(0, len(order), PART_ROWS):
                self._log(table.setup, requests.take(order[start : start + PART_ROWS]))

    def answer_other_rows(self, count: int) -> None:
        """A log as large as that of the other shards. No shard is run on their rows."""
        (setup,) = self.folder.glob("results/_batchllm/answers/*")
        for number in range(count // PART_ROWS):
            keys = pa.py_buffer(np.random.default_rng(number).bytes(16 * PART_ROWS))
            self._log(setup.name, pa.Array.from_buffers(pa.binary(16), PART_ROWS, [None, keys]))

    def _log(self, setup: str, requests: pa.Array) -> None:
        count = len(requests)
        same = dict.fromkeys(("repeat", "sample", "cached_tokens"), 0)
        same |= {"finish_reason": "stop", "prompt_tokens": 120, "output_tokens": 4}
        same |= {"max_tokens": 4, "context_tokens": 512, "truncated": False}
        columns = {f.name: pa.repeat(pa.scalar(same.get(f.name), f.type), count) for f in SCHEMA}
        hashes = np.frombuffer(requests.buffers()[1], np.uint64)[: 2 * count : 2]
        columns |= {"request": requests, "output": pa.array(hashes).cast(pa.string())}
        columns["output"] = pc.binary_join_element_wise(columns["output"], columns["output"], " ")
        columns["finished_at"] = pa.array(time.time_ns() // 1000 + np.arange(count))
        stem = self.folder / f"results/_batchllm/answers/{setup}/part-{time.time_ns()}"
        write_with_checksum(stem, SCHEMA, [pa.table(columns).cast(SCHEMA)], self.folder, stem)


class Archive(LargeJob):
    """Copies of a folder's PDFs that have text, each with other bytes."""

    def __init__(self, folder: Path, count: int, pdfs: Path) -> None:
        super().__init__(folder, 0)
        spec = json.loads(self.path.read_text()) | {"inputs": "rows", "keep": "path"}
        spec |= {"each": "text | chunks(4000)", "prompt": "{{ path }} {{ item[:100] }}"}
        self.path.write_text(json.dumps(spec))
        self._originals = list(filter(_has_text, map(Path.read_bytes, sorted(pdfs.rglob("*.pdf")))))
        self.add_pdfs(count)

    def add_pdfs(self, count: int) -> None:
        for number in range(self.rows, self.rows + count):
            name = f"{number * 2654435761 % 2**32}.pdf"  # new ones fall among the old
            content = self._originals[number % len(self._originals)] + b"\n%% %d\n" % number
            (self.folder / "rows" / name).write_bytes(content)
        self.rows += count


def _has_text(pdf: bytes) -> bool:
    with suppress(UnreadableError):
        return bool(extract(pdf, ".pdf", "utf-8").text)
    return False


def documents(job: Archive) -> None:
    size = sum(path.stat().st_size for path in job.folder.glob("rows/*"))
    job.first_answer(f"a fresh job on {size / 1e9:.1f} GB")
    job.answer_everything()
    job.command("publishing everything", "run")
    job.add_pdfs(10)
    job.first_answer("ten new PDFs")
    job.command("the rest of that run", "run")
    job.add_pdfs(10)
    job.command("ten more, to the published results", "run")
    job.command("nothing to do", "run")
    job.add_pdfs(10)
    measure("ten more, through Python", "-c", f"import batchllm; batchllm.run({str(job.path)!r})")


def growing(job: LargeJob) -> None:
    job.first_answer("a fresh job")
    job.first_answer("the same again")
    job.answer_everything()
    for way in ("one_file", "per_file"):
        options = ("--set", f"publish={way}")
        job.command(f"{way}: publishing everything", "run", *options)
        job.add_100_rows()
        job.command(f"{way}: a new file of 100 rows", "run", *options)
        job.command(f"{way}: nothing to do", "run", *options)
        job.command(f"{way}: status", "status", *options)
    code = f"import batchllm; batchllm.status({str(job.path)!r})"
    measure("status, through Python", "-c", code)


def sharded(job: LargeJob, with_status: bool) -> None:
    last, other = (("--shard", f"{n}/{job.files}") for n in (job.files - 1, job.files // 2))
    job.first_answer("a fresh shard", *last)
    job.first_answer("requeued", *last)
    if with_status:
        job.command("status, which stages every file", "status")
        job.command("status, once staged", "status")
    job.answer_other_rows(job.rows)
    job.first_answer(f"a fresh shard beside {job.rows:,} answers", *other)
    job.first_answer("requeued beside them", *last)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["growing", "sharded", "documents"])
    parser.add_argument("rows", type=int)
    parser.add_argument("--skip-status", action="store_true")
    parser.add_argument("--pdfs", type=Path, help="for `documents`: a folder with some")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{options.case}, {options.rows:,} rows")
        if options.case == "documents":
            documents(Archive(Path(scratch), options.rows, options.pdfs))
        elif options.case == "growing":
            growing(LargeJob(Path(scratch), options.rows))
        else:
            sharded(LargeJob(Path(scratch), options.rows), not options.skip_status)
