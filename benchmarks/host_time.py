"""How long a GPU would wait for Python, measured without one.

    python benchmarks/host_time.py WORKLOADS classify:1024 qa:512 --threads 1 2

The engine runs on the CPU with a GPU's slots and batches. A card works from the call that starts
a batch until its outputs are fetched, and waits from then until the next batch starts.
"""

import argparse
import json
import os
import tempfile
import time
from datetime import datetime
from pathlib import Path

from batchllm.workers.child import brief_spin

os.environ |= {"OPENBLAS_NUM_THREADS": "1", **brief_spin()}  # as in a worker, before the imports

import workloads

import batchllm
from batchllm.job.loading import load_job
from batchllm.planning.layouts import GPU_BATCH
from batchllm.records import Key, ModelFiles, Request
from batchllm.sizing import MAX_SLOTS, WorkerPlan
from batchllm.workers.loading import load_engines
from batchllm.workers.protocol import Assignment


class Stopwatch:
    """Adds up the time before each of a context's two calls."""

    def __init__(self, context) -> None:
        self.before = {"compute": 0.0, "outputs": 0.0}
        self._returned = time.perf_counter()
        for name in self.before:
            setattr(context, name, self._timed(name, getattr(context, name)))

    def _timed(self, name: str, call):
        def timed(batch):
            self.before[name] += time.perf_counter() - self._returned
            result = call(batch)
            self._returned = time.perf_counter()
            return result

        return timed


def measure(workload: workloads.Workload, model: str, keys: dict, threads: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        job = workload.write_job(
            Path(folder), models=model, resources={"slots": MAX_SLOTS, "workers": 1}, **keys
        )
        plan, settings = batchllm.plan(job)["models"][0], load_job(job).tasks[0].settings
    assignment = Assignment(ModelFiles(plan["path"]), [settings], datetime.now())
    cells = plan["workers"][0]["kv_tokens"]
    (engine,) = load_engines(assignment, WorkerPlan(threads, MAX_SLOTS, cells, GPU_BATCH))
    for ticket, messages in enumerate(sorted(map(json.dumps, workload.messages()))):
        engine.requests.append(Request(ticket, Key("", b"", ticket, 0), 0, messages))
    watch = Stopwatch(engine.context)
    while engine.busy:
        engine.step()
    engine.context.close()
    waits, hidden = (1e6 * seconds / len(workload.rows) for seconds in watch.before.values())
    return (
        f"{workload.name}, {threads} threads, {engine.counters.output_tokens} output tokens: "
        f"a card would wait {waits:.0f} µs a row, and hide {hidden:.0f} µs"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="+", metavar="NAME[:ROWS]")
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    parser.add_argument("--keys", type=json.loads, default={}, help="more job settings, as JSON")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    for request in options.workloads:
        for threads in options.threads:
            workload = workloads.load(options.folder, request)
            print(measure(workload, options.model, options.keys, threads), flush=True)


if __name__ == "__main__":
    main()
