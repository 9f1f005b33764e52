"""Compare batchllm, with default settings, to llama-server at the best of a sweep.

    python benchmarks/compare.py WORKLOADS classify:500 qa:255 extract:128 generate:256

WORKLOADS is a folder with tasks.json and NAME.jsonl for each task. Run it on an idle machine.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import contenders
import jsonschema
import numpy as np
import workloads
from contenders import Outcome
from llama_source import llama_server

import batchllm

MIN_SWEEP_ROWS = 48  # with fewer, settings with many slots could not show their worth
SWEEPS = {
    "cpu": [
        "-np 4 -ub 128",
        "-np 16 -ub 128",
        "-np 16 -kvu -ub 512",
        "-np 32 -ub 512",
        "-np 32 -kvu -ub 128",
        "-np 64 -kvu -ub 128",
        "-np 128 -kvu -ub 128",
        "-np 1 -ub 128 sorted",
    ],
    "gpu": [
        "-np 16 -ub 2048 -bs -cram 0",
        "-np 16 -ub 2048 -bs -cram 0 sorted",
        "-np 64 -kvu -ub 2048 -cram 0",
        "-np 128 -kvu -ub 2048 -bs -cram 0",
        "-np 256 -kvu -ub 2048 -bs -cram 0",
    ],
    "embed": [
        "-np 4 -ub 512",
        "-np 16 -kvu -ub 512",
        "-np 64 -kvu -ub 2048",
        "-np 4 -ub 256 -b 256",
    ],
}


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("workloads", nargs="*", metavar="NAME[:ROWS]")
    add("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    add("--mmproj")
    add("--repeats", type=int, default=3, help="the median of this many runs counts")
    add("--flags", action="append", help="llama-server settings to try, in place of the sweep")
    add("--sweep-share", type=float, default=0.25, help="of the rows, for the sweep")
    add("--server", type=Path, help="a llama-server built from the bindings' source")
    add("--ollama", type=Path, help="also time this Ollama binary")
    add("--api", action="store_true", help="time batchllm.run() and not the command")
    add("--cache-is-warm", action="store_true", help="skip the run that widens the weights")
    add("--loop", action="store_true", help="also time a loop over llama_cpp.Llama")
    add("--widened", metavar="GGUF", help="also time llama-server on these wider weights")
    add("--json", type=Path, help="append each workload's figures to this file")
    return parser.parse_args()


def agreement(ours: list, theirs: list) -> str:
    if isinstance(ours[0], list):
        cosines = (np.array(ours) * np.array(theirs)).sum(axis=1)
        return f"cosine at least {cosines.min():.4f}"

    def plain(text: str):
        try:
            return json.loads(text)
        except ValueError:
            return text.strip()

    pairs = list(zip(ours, theirs, strict=False))
    same = statistics.fmean(plain(a) == plain(b) for a, b in pairs)
    start = statistics.fmean("".join(a.split())[:24] == "".join(b.split())[:24] for a, b in pairs)
    return f"{same:.0%} the same, {start:.0%} start alike"


def validate(settings: dict, answers: list) -> None:
    for answer in answers:
        if "choices" in settings and answer not in settings["choices"]:
            raise ValueError(f"not a choice: {answer!r}")
        if "json_schema" in settings:
            jsonschema.validate(json.loads(answer), settings["json_schema"])


def median(outcomes: list[Outcome]) -> Outcome:
    return sorted(outcomes, key=lambda outcome: outcome.seconds)[len(outcomes) // 2]


def compare(workload: workloads.Workload, options) -> dict:
    model = {
        "source": options.model if ":" in options.model else str(Path(options.model).absolute())
    }
    model |= {"mmproj": str(Path(options.mmproj).absolute())} if options.mmproj else {}
    with tempfile.TemporaryDirectory() as folder:
        plan = batchllm.plan(workload.write_job(Path(folder), models=[model]))["models"][0]
    model["source"] = plan["path"]
    on_gpu = plan["workers"][0]["device"] != "cpu"
    context = -(-plan["tokens"]["longest_row"] // 256) * 256 + 256 * (
        "max_tokens" in workload.settings
    )
    server = options.server or llama_server(cuda=on_gpu)
    if plan["widened"] and not options.cache_is_warm:
        contenders.run_batchllm(workload, model)  # warms the model cache

    def serve(rows: workloads.Workload, flags: str, weights: dict = model) -> Outcome:
        return contenders.run_server(rows, weights, server, flags, context)

    kind = "embed" if workload.settings.get("task") == "embed" else "gpu" if on_gpu else "cpu"
    part = workload.part(max(MIN_SWEEP_ROWS, round(len(workload.rows) * options.sweep_share)))
    candidates, swept = options.flags or SWEEPS[kind], {}
    for flags in candidates if len(candidates) > 1 else ():
        swept[flags] = serve(part, flags).rate
        print(f"  {workload.name}: {flags}: {swept[flags]:.2f} rows/s", file=sys.stderr)
    best = max(swept, key=swept.get) if swept else candidates[0]

    # In turns, so that a slow minute of the machine does not fall on one side.
    runs = [
        (contenders.run_batchllm(workload, model, options.api), serve(workload, best))
        for _ in range(options.repeats)
    ]
    ours, theirs = map(median, zip(*runs, strict=True))
    validate(workload.settings, ours.answers)
    others, part = {}, workload.part(MIN_SWEEP_ROWS)
    if options.ollama:
        others["Ollama"] = contenders.run_ollama(part, model, options.ollama, context).rate
    if options.loop:
        others["Llama loop"] = contenders.run_llama_loop(part, model, context).rate
    if options.widened:
        wide = {**model, "source": options.widened}
        others["llama-server, widened"] = serve(part, best, wide).rate
    return {
        "workload": workload.name,
        "model": Path(model["source"]).name,
        "rows": len(workload.rows),
        "batchllm": ours.rate,
        "llama-server": theirs.rate,
        "ratio": ours.rate / theirs.rate,
        "flags": best,
        "seconds": [[round(outcome.seconds, 1) for outcome in pair] for pair in runs],
        "output_tokens": [ours.output_tokens, theirs.output_tokens],
        "agreement": agreement(ours.answers, theirs.answers),
        "others": others,
        **ours.notes,
    }


def main() -> None:
    options = arguments()
    ratios = []
    for request in options.workloads or json.loads((options.folder / "tasks.json").read_text()):
        found = compare(workloads.load(options.folder, request), options)
        ratios.append(found["ratio"])
        print(
            f"{found['workload']}, {found['rows']} rows: batchllm {found['batchllm']:.2f} rows/s, "
            f"llama-server {found['llama-server']:.2f} ({found['flags']}): {found['ratio']:.2f}x\n"
            f"  output tokens {found['output_tokens']}; answers: {found['agreement']}\n"
            f"  seconds {found['seconds']}; {found['weights']} weights; "
            f"{found['outside_llama']:.1%} of the workers' time outside llama.cpp",
            *(f"\n  {name}: {rate:.2f} rows/s" for name, rate in found["others"].items()),
            flush=True,
        )
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps(found), file=file)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
