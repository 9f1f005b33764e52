"""One model and workload on a card: batchllm's speed and memory, then llama-server's speed."""

import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import contenders
from card import Card, Trace
from card_runs import WIDENING_TOKENS, resized, run_and_keep
from random_models import SHAPES
from workloads import Workload

import batchllm

ANSWER_TOKENS = {"classify": 1, "qa": 16, "generate": 32}
H100_TFLOPS = 800  # measured, on dense 16-bit products


@dataclass(frozen=True)
class Case:
    """The tuples follow the order of ANSWER_TOKENS. The rates serve only to size the runs."""

    shape: str
    targets: tuple[float, ...]  # batchllm's rate over llama-server's
    our_rates: tuple[float, ...]  # estimated rows a second on an H100
    server_rates: tuple[float, ...]
    free_gib: int | None = None  # the rest of the card is held


CASES = {
    "llama-8b": Case("llama-8b", (8, 7, 3.5), (1100, 220, 100), (120, 30, 24)),
    "qwen35-9b": Case("qwen35-9b", (4, 3, 2), (150, 50, 40), (40, 15, 15)),
    "gemma3-12b": Case("gemma3-12b", (4, 3, 2), (450, 100, 50), (70, 18, 15)),
    "qwen3moe-30b-a3b": Case("qwen3moe-30b-a3b", (4, 3, 2), (700, 150, 70), (90, 25, 20)),
    "qwen3moe-in-12-gib": Case("qwen3moe-30b-a3b", (2, 2, 1.5), (40, 6, 3), (18, 4, 3), 12),
}


def server_slots(case: Case, workload: str) -> int:
    if workload != "generate":
        return 16
    return 64 if case.free_gib else 256  # on a small card, the cache takes the weights' room


def server_flags(case: Case, workload: str) -> str:
    """The best of a sweep on llama-8b, and what the other architectures need to match it."""
    shape = SHAPES[case.shape]
    flags = f"-np {server_slots(case, workload)} -ub 2048 -bs -cram 0"
    if shape.window:
        flags += " --swa-full"  # or it cannot go back to a shared prefix
    if workload == "generate":
        flags += " -kvu -ctxcp 0"  # nothing is shared, so checkpoints would only cost time
    return flags + (" sorted" if workload == "qa" else "")


def rows_for(case: Case, workload: str, seconds: float, tflops: float) -> tuple[int, int]:
    """batchllm's rows and llama-server's, for runs of about `seconds` that fill their slots."""
    column, speed = list(ANSWER_TOKENS).index(workload), tflops / H100_TFLOPS
    # With fewer rows batchllm would plan fewer slots, or one worker, unlike on a long job.
    our_least = 64 if case.free_gib else 512
    server_least = max(32, server_slots(case, workload))
    ours = max(our_least, seconds * speed * case.our_rates[column])
    theirs = max(server_least, seconds * speed * case.server_rates[column])
    return ceil(ours), ceil(theirs)


def _plan(workload: Workload, model: Path) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return batchllm.plan(workload.write_job(Path(folder), models=[str(model)]))["models"][0]


def measure_batchllm(
    whole: Workload, rows: int, model: Path, card: Card | None, results: Path
) -> dict:
    workload = resized(whole, rows)
    plan = _plan(workload, model)
    # A long job would widen the weights. This one grows until it does, and the copy stays cached.
    widens = bool(card) and any("to repay" in reason for reason in plan["reasons"])
    if widens:
        tokens = plan["tokens"]["prompt_to_compute"] + plan["tokens"]["output_at_most"]
        workload = resized(whole, max(rows, ceil(rows * WIDENING_TOKENS / tokens)))
        plan = _plan(workload, model)
    with card.traced() if card else nullcontext(Trace()) as trace:
        outcome, run = run_and_keep(workload, model, results)
    # The engine's own count, which includes the tokens that it had to compute twice.
    seconds, _, computed_tokens, _ = run["timeline"][-1]
    token_rate = computed_tokens / max(seconds, 0.01)
    on_cards = [part["total"] for part in plan["memory"] if part["device"] != "RAM"]
    return {
        **_timing(outcome, trace),
        "weights": run["weight_format"],
        "grown_to_widen": widens,
        "computed_tokens_per_second": token_rate,
        "computed_tokens_per_row": token_rate * run["seconds"] / run["rows"],
        "planned_mib": sum(on_cards) >> 20,
        "outside_llama": outcome.notes["outside_llama"],
        "plan": plan,
        "run": run,
    }


def measure_server(
    workload: Workload, model: Path, card: Card | None, binary: Path, flags: str, tokens: dict
) -> dict:
    """`tokens` is from batchllm's plan for the same kind of rows."""
    context = ceil(tokens["longest_row"] / 256 + 1) * 256
    if "-kvu" in flags:  # the slots share one cache, so each needs room only for a usual row
        usual_row = (tokens["prompt"] + tokens["output_at_most"]) / tokens["requests"]
        context = ceil(1.5 * usual_row)
    with card.traced() if card else nullcontext(Trace()) as trace:
        outcome = contenders.run_server(workload, {"source": str(model)}, binary, flags, context)
    return {**_timing(outcome, trace), "flags": flags}


def _timing(outcome: contenders.Outcome, trace: Trace) -> dict:
    working_seconds = outcome.seconds - outcome.loading_seconds
    return {
        "rows": len(outcome.answers),
        "working_seconds": working_seconds,
        "start_seconds": outcome.loading_seconds,
        "rate": len(outcome.answers) / working_seconds,
        "output_tokens": outcome.output_tokens,
        "busy": trace.busy_share(working_seconds),
        "peak_mib": trace.peak_bytes >> 20,
        "load": trace.load,
    }
