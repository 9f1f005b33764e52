"""Check batchllm on one NVIDIA card, on models with random weights.

    python benchmarks/check_card.py WORKLOADS

doctor     runs `batchllm doctor`.
agreement  compares log probabilities with the CPU's, on a few layers of each architecture.
speed      times batchllm, with default settings, against llama-server. It also compares the
           planned VRAM with the card's peak, and shows how busy the card was.

It ends within ten minutes, and names the runs that did not fit. Build llama-server and write the
models first (60 GB with their widened copies), or that comes out of the time. Each run lasts only
seconds, so rates leave out start-up, which is shown beside them. For figures to publish, take
longer runs of fewer models:

    python benchmarks/check_card.py WORKLOADS --parts speed --models llama-8b --seconds 60

To rehearse without a card, add: --cpu --rows 2 --few-layers

The exit code is 1 if a part broke, disagreed with the CPU or found no time. A missed target for
speed or memory is only shown.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import card_agreement
import card_speed
import pynvml
import workloads
from card import Card
from card_agreement import ARCHITECTURES, few_layers
from card_runs import resized, time_limit
from card_speed import ANSWER_TOKENS, CASES, H100_TFLOPS
from llama_source import llama_server
from random_models import SHAPES, active_weights, random_gguf

PARTS = ["doctor", "agreement", "speed"]
PAIR_OVERHEAD_SECONDS = 22  # a plan, two start-ups, and runs that are longer to fill their slots
MIN_RUN_SECONDS, MAX_RUN_SECONDS = 4, 60
MIN_BUSY, MAX_VRAM_ERROR = 0.9, 0.05


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="WORKLOADS")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--architectures", nargs="+", choices=SHAPES, default=ARCHITECTURES, help="for agreement")
    add("--models", nargs="+", choices=CASES, default=list(CASES), help="for speed")
    add("--workloads", nargs="+", choices=ANSWER_TOKENS, default=list(ANSWER_TOKENS))
    add("--budget", type=float, default=590, help="seconds in all; what does not fit is skipped")
    add("--seconds", type=float, help="for each timed run; default: a share of the budget")
    add("--tflops", type=float, default=H100_TFLOPS, help="the card's limit, on 16-bit products")
    add("--card", type=int, default=0, help="its number in nvidia-smi")
    add("--server", type=Path, help="a llama-server built from the bindings' source")
    add("--vocabulary", type=Path, help="ggml-vocab-llama-bpe.gguf, on a host with no network")
    add("--out", type=Path, help="for figures.jsonl and the runs' logs; default: a new folder")
    add("--cpu", action="store_true", help="rehearse on a machine that has no card")
    add("--rows", type=int, help="in every run, in place of a size by time")
    add("--few-layers", action="store_true", help="time the models that agreement uses")
    return parser.parse_args()


class Check:
    def __init__(self, options, card: Card | None) -> None:
        self.options, self.card = options, card
        self.started = time.monotonic()
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="check-card-", dir=options.out))
        self.failures: list[str] = []
        self.ratios: dict[tuple[str, str], float] = {}

    @property
    def seconds_left(self) -> float:
        return self.options.budget - (time.monotonic() - self.started)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}", flush=True)

    def record(self, **figures) -> None:
        with (self.folder / "figures.jsonl").open("a") as file:
            print(json.dumps(figures), file=file)

    def fail(self, what: str, why: str) -> None:
        self.failures.append(what)
        self.say(f"FAILED {what}: {why}")

    @contextmanager
    def alone(self, what: str) -> Iterator[None]:
        """Time on a card is scarce, so one failure must not cost the other results."""
        try:
            yield
        except Exception as error:
            with (self.folder / "tracebacks.log").open("a") as file:
                traceback.print_exc(file=file)
            self.fail(what, f"{type(error).__name__}: {error}")

    def doctor(self) -> None:
        command = [sys.executable, "-m", "batchllm", "doctor"]
        subprocess.run(command, check=True, timeout=self.seconds_left)

    def agreement(self) -> None:
        options = self.options
        qa = workloads.load(options.folder, "qa")
        rows = options.rows or card_agreement.ROWS_TO_WIDEN
        # Nothing here is timed, so shapes run side by side, as far as there are cores.
        at_once = max(1, multiprocessing.cpu_count() // 3)
        with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as pool:
            names = {}
            for name in options.architectures:
                folder, seconds = self.folder / f"agreement-{name}", self.seconds_left / 3
                request = (name, qa, rows, options.vocabulary, folder, seconds)
                names[pool.submit(card_agreement.agreement, *request)] = name
            for future in as_completed(names):
                with self.alone(f"agreement of {names[future]}"):
                    self._judge(future.result())

    def _judge(self, found: card_agreement.Agreement) -> None:
        self.record(part="agreement", passed=found.passed, **asdict(found))
        if not found.passed:
            self.fail(f"agreement of {found.shape}", str(found))
        elif self.card and found.device == "cpu":
            self.fail(f"agreement of {found.shape}", "batchllm did not use the card")
        else:
            self.say(f"ok {found}")

    def speed(self) -> None:
        options = self.options
        server = options.server or llama_server(cuda=bool(self.card))
        # By workload, so that if time runs out every model still has some figures.
        pairs = [(name, workload) for workload in options.workloads for name in options.models]
        for done, (name, workload) in enumerate(pairs):
            what = f"{name}, {workload}"
            if self.seconds_left < PAIR_OVERHEAD_SECONDS:
                self.fail(what, "not run, as the budget is spent")
                continue
            share = (self.seconds_left / (len(pairs) - done) - PAIR_OVERHEAD_SECONDS) / 2
            seconds = options.seconds or min(max(share, MIN_RUN_SECONDS), MAX_RUN_SECONDS)
            free_gib = self.card and CASES[name].free_gib
            with (
                self.alone(what),
                time_limit(min(self.seconds_left, 120 + 8 * seconds)),
                self.card.leaving_free(free_gib << 30) if free_gib else nullcontext(),
            ):
                self._time_pair(name, workload, seconds, server)
        self._print_ratios()

    def _time_pair(self, name: str, workload: str, seconds: float, server: Path) -> None:
        options, case = self.options, CASES[name]
        shape = SHAPES[case.shape]
        if options.few_layers:
            shape = replace(shape, layers=few_layers(case.shape))
        model = random_gguf(case.shape, layers=shape.layers, vocabulary=options.vocabulary)
        whole = workloads.load(options.folder, workload).for_random_weights()
        whole = whole.with_setting("max_tokens", ANSWER_TOKENS[workload])
        our_rows, server_rows = card_speed.rows_for(case, workload, seconds, options.tflops)

        results = self.folder / f"{name}-{workload}"
        rows = options.rows or our_rows
        ours = card_speed.measure_batchllm(whole, rows, model, self.card, results)
        self.record(part="speed", model=name, workload=workload, contender="batchllm", **ours)
        limit = options.tflops * 1e12 / (2 * active_weights(shape))
        self.say(f"{name}, {workload}\n{self._describe_batchllm(ours, limit)}")

        flags = card_speed.server_flags(case, workload)
        part = resized(whole, options.rows or server_rows)
        tokens = ours["plan"]["tokens"]
        theirs = card_speed.measure_server(part, model, self.card, server, flags, tokens)
        self.record(part="speed", model=name, workload=workload, contender="server", **theirs)
        self.ratios[name, workload] = ratio = ours["rate"] / theirs["rate"]
        print(f"  llama-server {self._describe_run(theirs)}; {flags}\n  {ratio:.2f}x", flush=True)

    def _describe_run(self, run: dict) -> str:
        text = (
            f"{run['rate']:.1f} rows/s: {run['rows']:,} rows in {run['working_seconds']:.1f} s, "
            f"and {run['start_seconds']:.1f} s to start and end"
        )
        return f"{text}; card {run['busy']:.0%} busy" if self.card else text

    def _describe_batchllm(self, ours: dict, token_limit: float) -> str:
        workers, tokens = ours["run"]["plan"]["workers"], ours["computed_tokens_per_second"]
        lines = [
            f"  batchllm {self._describe_run(ours)}",
            f"{len(workers)} x {workers[0]['slots']} slots, {ours['weights']}, "
            f"{workers[0]['contexts']} contexts, "
            f"{sum(workers[0]['gpu_layers'])} layers on the card, "
            f"the experts of {len(workers[0]['experts_in_ram'])} in RAM",
            f"{tokens:,.0f} computed tokens/s ({tokens / token_limit:.0%} of the card's limit), "
            f"{ours['computed_tokens_per_row']:.0f} a row",
        ]
        if self.card:
            error = ours["planned_mib"] / max(1, ours["peak_mib"]) - 1
            lines.append(
                f"VRAM {ours['planned_mib']:,} MiB planned, {ours['peak_mib']:,} at the peak: "
                f"{error:+.1%}"
            )
            if abs(error) > MAX_VRAM_ERROR:
                lines.append(f"missed: the plan is not within {MAX_VRAM_ERROR:.0%} of the peak")
            if ours["busy"] < MIN_BUSY:
                lines.append(f"missed: the card was less than {MIN_BUSY:.0%} busy")
        if ours["grown_to_widen"]:
            lines.append("this job was enlarged to repay wider weights; its start-up makes them")
        return "\n    ".join(lines)

    def _print_ratios(self) -> None:
        print("\nbatchllm's rate over llama-server's, without start-up (and the target)")
        print(" " * 20 + "".join(f"{workload:>14}" for workload in ANSWER_TOKENS))
        for name in self.options.models:
            cells = []
            for workload, target in zip(ANSWER_TOKENS, CASES[name].targets, strict=True):
                ratio = self.ratios.get((name, workload))
                cells.append(f"{ratio:.2f} ({target})" if ratio else "not run")
            print(f"{name:20}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> None:
    options, card = arguments(), None
    if not options.cpu:
        try:
            card = Card(options.card)
        except pynvml.NVMLError as error:
            sys.exit(f"Cannot open card {options.card} ({error}). To rehearse, add --cpu.")
        card.hide_the_others()
    check = Check(options, card)
    check.say(str(card or "A rehearsal: these figures say nothing about a card."))
    for part in options.parts:
        with check.alone(part):
            getattr(check, part)()
    check.say(f"Figures and logs: {check.folder}")
    if check.failures:
        sys.exit(f"Failed: {'; '.join(check.failures)}")


if __name__ == "__main__":
    main()
