"""Compare batchllm, with default settings, to each peer at the best of a sweep.

    python benchmarks/compare.py WORKLOADS classify:500 qa:255 extract:128 generate:256
    python benchmarks/compare.py WORKLOADS classify:200 --model random:llama-8b:4

WORKLOADS is a folder with tasks.json and NAME.jsonl for each task. Run it on an idle machine.
A peer's best setting is remembered for the machine, model and workload, so it is swept only once.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import contenders
import jsonschema
import numpy as np
import sweeps
import workloads
import yaml
from contenders import Outcome
from peers import ALL_PEERS, DEFAULT_PEERS, Model, Peer, able_peers, device_of, find_model
from workloads import Workload

import batchllm

MIN_SWEEP_ROWS = 48  # with fewer, settings with many slots could not show their worth


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return key, value


def peer_assignment(text: str) -> tuple[str, str]:
    key, value = assignment(text)
    if key.rpartition(":")[2] not in ALL_PEERS:
        raise argparse.ArgumentTypeError(f"{key!r} names none of {', '.join(ALL_PEERS)}")
    return key, value


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("workloads", nargs="*", metavar="NAME[:ROWS]")
    add(
        "--model",
        default="hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
        help="a GGUF file, hf:REPO:QUANT, or random:SHAPE[:LAYERS] for random Q4_K weights",
    )
    add("--mmproj", type=Path)
    add("--repeats", type=int, default=3, help="the median of this many runs counts")
    add(
        "--peers",
        nargs="*",
        choices=ALL_PEERS,
        default=DEFAULT_PEERS,
        help="each runs the workloads that it can; with no name, batchllm runs alone",
    )
    for_peer = {"type": peer_assignment, "action": "append", "default": []}
    add(
        "--pin",
        **for_peer,
        metavar="[WORKLOAD:]PEER=SETTING",
        help="use this setting, written as in sweeps.py; several are swept",
    )
    add(
        "--peer-rows",
        **for_peer,
        metavar="[WORKLOAD:]PEER=ROWS",
        help="time a slow peer on fewer rows, and scale its time, except for loading",
    )
    add("--sweep", action="store_true", help="sweep again, though a best setting is remembered")
    add("--sweep-share", type=float, default=0.25, help="of the rows, for the sweep")
    add(
        "--set",
        type=assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a job setting for batchllm alone, as in resources.slots=8",
    )
    add("--server", type=Path, help="a llama-server built from the bindings' source")
    add("--ollama", type=Path, help="the binary for `--peers ollama`")
    add("--api", action="store_true", help="time batchllm.run() and not the command")
    add("--cache-is-warm", action="store_true", help="skip the run that widens weights for a GPU")
    add("--json", type=Path, help="append each workload's figures to this file")
    options = parser.parse_args()
    if "ollama" in options.peers and not options.ollama:
        parser.error("--peers ollama needs --ollama BINARY")
    return options


def values_for(peer: str, workload: Workload, assignments: list[tuple[str, str]]) -> list[str]:
    """What was given for the peer on this workload, or else for the peer on all workloads."""
    specific = [value for key, value in assignments if key == f"{workload.name}:{peer}"]
    return specific or [value for key, value in assignments if key == peer]


def choose_setting(name: str, peer: Peer, workload: Workload, case: str, options) -> str:
    pinned = values_for(name, workload, options.pin)
    settings = pinned or peer.settings
    if len(settings) == 1:
        return settings[0]
    if not pinned and not options.sweep and (best := sweeps.remembered(case)):
        return best
    part = workload.part(max(MIN_SWEEP_ROWS, round(len(workload.rows) * options.sweep_share)))
    best = sweeps.fastest(case, settings, lambda setting: peer.run(part, setting).loaded_rate)
    if len(part.rows) >= MIN_SWEEP_ROWS:
        sweeps.remember(case, best)
    return best


def agreement(ours: list, theirs: list) -> str:
    if isinstance(ours[0], list):
        a, b = np.array(ours), np.array(theirs)
        cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return f"cosine at least {cosines.min():.4f}"

    if isinstance(ours[0], float):
        return f"scores within {np.abs(np.subtract(ours, theirs)).max():.3f}"

    def plain(text: str):
        try:
            return json.loads(text)
        except ValueError:
            return text.strip()

    pairs = list(zip(ours, theirs, strict=True))
    same = statistics.fmean(plain(a) == plain(b) for a, b in pairs)
    start = statistics.fmean("".join(a.split())[:24] == "".join(b.split())[:24] for a, b in pairs)
    return f"{same:.0%} the same, {start:.0%} start alike"


def is_valid(settings: dict, answer) -> bool:
    if "json_schema" in settings:
        try:
            jsonschema.validate(json.loads(answer), settings["json_schema"])
        except (ValueError, jsonschema.ValidationError):
            return False
    return "choices" not in settings or answer in settings["choices"]


def median(outcomes: list[Outcome]) -> Outcome:
    return sorted(outcomes, key=lambda outcome: outcome.seconds)[len(outcomes) // 2]


def figures(runs: list[Outcome], setting: str, workload: Workload) -> dict:
    """One contender's median run. If that had fewer rows, its rate is for the whole workload."""
    outcome, rows = median(runs), len(workload.rows)
    return {
        "rate": rows / (outcome.loading_seconds + rows / outcome.loaded_rate),
        "loaded_rate": outcome.loaded_rate,
        "setting": setting,
        "rows": len(outcome.answers),
        "seconds": [round(run.seconds, 2) for run in runs],
        "loading_seconds": round(outcome.loading_seconds, 2),
        "prompt_tokens": outcome.prompt_tokens,
        "output_tokens": outcome.output_tokens,
        "invalid": sum(not is_valid(workload.settings, answer) for answer in outcome.answers),
        **outcome.notes,
    }


def compare(workload: Workload, model: Model, options) -> dict:
    job = workload
    for key, value in options.set:
        job = job.with_setting(key, yaml.safe_load(value))
    with tempfile.TemporaryDirectory() as folder:
        plan = batchllm.plan(job.write_job(Path(folder), models=[model.entry]))["models"][0]
    gguf = {**model.entry, "source": plan["path"]}
    if plan["widened"] and not options.cache_is_warm:
        contenders.run_batchllm(job, gguf)  # warms the model cache

    able = able_peers(workload, model, plan, options.server, options.ollama)
    peers = {name: peer for name, peer in able.items() if name in options.peers}
    settings, parts = {}, {}
    for name, peer in peers.items():
        case = f"{name}, {model.name}, {device_of(plan)}, {workload.name}"
        settings[name] = choose_setting(name, peer, workload, case, options)
        limits = values_for(name, workload, options.peer_rows)
        parts[name] = workload.part(int(limits[-1])) if limits else workload

    # In turns, so that a slow minute of the machine does not fall on one side.
    our_runs, their_runs = [], {name: [] for name in peers}
    for _ in range(options.repeats):
        contenders.read_into_page_cache(Path(plan["path"]))
        our_runs.append(contenders.run_batchllm(job, gguf, options.api))
        for name, peer in peers.items():
            their_runs[name].append(peer.run(parts[name], settings[name]))

    our_setting = " ".join(f"{key}={value}" for key, value in options.set) or "defaults"
    ours = figures(our_runs, our_setting, workload)
    if ours["invalid"]:
        raise ValueError(f"{ours['invalid']} of batchllm's answers break the constraint")
    found = {"batchllm": ours}
    for name, runs in their_runs.items():
        theirs = found[name] = figures(runs, settings[name], workload)
        theirs["ratio"] = ours["rate"] / theirs["rate"]
        theirs["loaded_ratio"] = ours["loaded_rate"] / theirs["loaded_rate"]
        if not model.is_random:
            our_answers = [our_runs[0].answers[i] for i in workload.part_indexes(theirs["rows"])]
            theirs["agreement"] = agreement(our_answers, runs[0].answers)
    return {
        "machine": sweeps.machine(),
        "model": model.name,
        "workload": workload.name,
        "rows": len(workload.rows),
        "contenders": found,
    }


def token_counts_differ(ours: dict, theirs: dict) -> bool:
    if ours["output_tokens"] * theirs["rows"] != theirs["output_tokens"] * ours["rows"]:
        return True
    comparable = theirs["prompt_tokens"] and theirs["rows"] == ours["rows"]
    return bool(comparable) and ours["prompt_tokens"] != theirs["prompt_tokens"]


def report(result: dict, model: Model) -> None:
    print(f"{result['model']}, {result['workload']}, {result['rows']} rows")
    ours = result["contenders"]["batchllm"]
    for name, found in result["contenders"].items():
        rates = f"{found['rate']:.2f} rows/s, {found['loaded_rate']:.2f} without loading"
        lines = [
            f"  {name} ({found['setting']}): {rates}",
            f"{found['rows']} rows in {found['seconds']} s, {found['loading_seconds']} s loading; "
            f"{found['prompt_tokens']} prompt and {found['output_tokens']} output tokens",
        ]
        if found is ours:
            lines.append(
                f"{found['computed_tokens_per_second']:.0f} computed tokens/s; {found['weights']} "
                f"weights; {found['outside_llama']:.1%} of the workers' time outside llama.cpp"
            )
        else:
            ratios = f"{found['ratio']:.2f}x, {found['loaded_ratio']:.2f}x without loading"
            lines.append(f"batchllm's ratio: {ratios}")
        if "agreement" in found:
            lines.append(f"answers: {found['agreement']}; {found['invalid']} invalid")
        if model.is_random and token_counts_differ(ours, found):
            lines.append("WARNING: its token counts differ from batchllm's")
        print(*lines, sep="\n    ", flush=True)


def report_means(results: list[dict]) -> None:
    for name in ALL_PEERS:
        found = [result["contenders"][name] for result in results if name in result["contenders"]]
        if len(found) > 1:
            whole = statistics.geometric_mean(one["ratio"] for one in found)
            loaded = statistics.geometric_mean(one["loaded_ratio"] for one in found)
            print(f"geometric mean over {name}: {whole:.2f}x, {loaded:.2f}x without loading")


def main() -> None:
    options = arguments()
    model = find_model(options.model, options.mmproj)
    results = []
    for request in options.workloads or json.loads((options.folder / "tasks.json").read_text()):
        workload = workloads.load(options.folder, request)
        if model.is_random:
            workload = workload.for_random_weights()
        results.append(compare(workload, model, options))
        report(results[-1], model)
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    report_means(results)


if __name__ == "__main__":
    main()
