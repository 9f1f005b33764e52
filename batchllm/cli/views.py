"""Plans, statuses and trials as text."""

import textwrap
from collections.abc import Iterator
from typing import Any

from batchllm.cli.text import counted, cut_lines, duration, printable, table
from batchllm.runner.preview import ENOUGH_TO_TIME, Trial
from batchllm.runner.status import Status
from batchllm.sizing import size_text
from batchllm.texts import as_text

_MEMORY = ("weights", "cache", "compute", "overhead", "total", "free")
_COUNTS = ("total", "done", "failed", "pending")
_SHOWN_RESULTS = _SHOWN_SHARDS = 20


def plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    for model in plan["models"]:
        tokens = model["tokens"]
        yield " / ".join([model["name"], *model["steps"]]) + f": {model['pending']:,} pending"
        yield f"  {model['path']}\n"
        yield from (f"  {reason}" for reason in model["reasons"])
        yield from (f"  {_thinks(each)}" for each in model["thinking"])
        yield from (f"  Warning: {warning}" for warning in model["warnings"])
        yield ""
        workers = [
            (w["device"], w["threads"], w["slots"], f"{w['kv_tokens']:,}", _placement(w))
            for w in model["workers"]
        ]
        yield from table([("worker", "threads", "slots", "KV cells", "placement"), *workers])
        yield ""
        memory = [(m["device"], *(size_text(m[key]) for key in _MEMORY)) for m in model["memory"]]
        yield from table([("memory", *_MEMORY), *memory])
        yield ""
        if tokens["longest_row"] <= 1:
            later = "The sizes are settled when this step starts, and its prompts are known."
            never = "No row gets as far as the model. `batchllm try` shows why."
            yield f"  {later if model['steps'] else never}\n"
            continue
        yield (
            f"  About {tokens['prompt']:,} prompt tokens, {tokens['prompt_to_compute']:,} "
            f"of them to compute: {tokens['prefix_reuse']:.0%} prefix reuse expected."
        )
        yield f"  At most {tokens['output_at_most']:,} output tokens.\n"
    if len(shards := plan["shards"]) > 1:
        balance = max(shards) * len(shards) / max(1, sum(shards))
        yield (
            f"{len(shards)} shards of {min(shards):,} to {max(shards):,} rows; "
            f"the largest has {balance:.2f} times the mean."
        )


def _thinks(thinking: dict[str, Any]) -> str:
    step = f" in the step '{thinking['step']}'" if thinking["step"] else ""
    thinks = "thinks" if thinking["certain"] else "may think"
    return (
        f"{thinking['model']} {thinks} before it answers{step}, for up to {thinking['tokens']:,} "
        "tokens a row. `thinking: false` is much faster."
    )


def _placement(worker: dict[str, Any]) -> str:
    if layers := worker["gpu_layers"]:
        moved = len(worker["experts_in_ram"])
        experts = f", the experts of {moved} in RAM" if moved else ""
        return " + ".join(map(str, layers)) + " layers" + experts
    cpus = worker["cpus"]
    listed = ",".join(map(str, cpus)) if len(cpus) <= 8 else f"{cpus[0]}..{cpus[-1]} ({len(cpus)})"
    return f"CPU {listed}" if cpus else "not pinned"


def status_lines(status: Status) -> Iterator[str]:
    share = (status.done + status.failed) / status.total if status.total else 1
    yield (
        f"{counted(status.total, 'row')}: {status.done:,} done, {status.failed:,} failed, "
        f"{status.pending:,} pending ({share:.0%} finished)"
    )
    if status.rows_per_second and status.seconds_left is not None:
        speed = "Running at" if status.running else "The last run did"
        left = f"; about {duration(status.seconds_left)} left" if status.pending else ""
        yield f"{speed} {status.rows_per_second:,.1f} rows/s{left}."
    yield from cut_lines(status)
    for failure in status.failures:
        yield f"  {failure['count']:,} x {failure['cause']}: {printable(failure['example'])}"
    if status.shards:
        yield f"Slurm job {status.slurm_job}:" if status.slurm_job else "Shards:"
        yield from _shard_lines(status.shards)


def _shard_lines(shards: list[dict[str, Any]]) -> list[str]:
    """Many shards are summed up by their state, with the first few of each by name."""
    if len(shards) <= _SHOWN_SHARDS:
        rows = [(s["shard"], *(f"{s[n]:,}" for n in _COUNTS), _state(s)) for s in shards]
        return table([("shard", *_COUNTS, "state"), *rows])
    by_state: dict[str, list[dict[str, Any]]] = {}
    for shard in shards:
        by_state.setdefault(_state(shard), []).append(shard)
    summed = [
        (
            state,
            f"{len(own):,}",
            *(f"{sum(shard[name] for shard in own):,}" for name in _COUNTS),
            ", ".join(shard["shard"] for shard in own[:3]) + (", ..." if own[3:] else ""),
        )
        for state, own in sorted(by_state.items())
    ]
    return table([("state", "shards", *_COUNTS, "which"), *summed])


def _state(shard: dict[str, Any]) -> str:
    if state := shard.get("slurm_state") or ("running" if shard.get("running") else None):
        return str(state)
    code = shard.get("last_exit_code")
    return "-" if code is None else f"exit {code}"


def trial_lines(trial: Trial) -> Iterator[str]:
    def entry(label: str, value: Any) -> str:
        text = as_text(value)
        if label == "embedding":
            text = f"{len(value)} numbers, from {value[0]:.4f}, {value[1]:.4f}"
        return f"  {label}:\n{textwrap.indent(printable(text), '    ')}"

    for row, asked in list(zip(trial.rows, trial.asked, strict=True))[:_SHOWN_RESULTS]:
        item = (
            f", item {row['item_index']}"
            if trial.has_items and row["item_index"] is not None
            else ""
        )
        yield printable(f"{row['source_file']}:{row['source_row']}{item}  {row['model']}")
        for step in trial.steps:
            prefix = f"{step}_" if step else ""
            messages, doubt = asked.get(step, ([], None))
            yield from (entry(prefix + m["role"], m["content"]) for m in messages)
            answers = ("",) if step else ("output", "embedding", "score")
            for name in ("reasoning", *answers, "confidence", "error"):
                column = prefix + name if name else str(step)
                if row.get(column) is not None:
                    yield entry("answer" if name == "output" else column, row[column])
            if (reason := row[f"{prefix}finish_reason"]) in ("length", "skipped"):
                yield "  (cut off by max_tokens)" if reason == "length" else "  (skipped by `when`)"
            if row.get(f"{prefix}reasoning_cut"):
                yield "  (its thoughts were closed early)"
            if row.get(f"{prefix}truncated"):
                yield "  (its text was cut by `truncate`)"
            if doubt:
                yield f"  (the choices hold at most {doubt.share:.1%} of the probability)"
            if doubt and doubt.wanted:
                yield entry("the model wanted to write", doubt.wanted)
        yield ""
    if len(trial.rows) > _SHOWN_RESULTS:
        yield f"... and {len(trial.rows) - _SHOWN_RESULTS:,} more.\n"
    doubts = [doubt for asked in trial.asked for _, doubt in asked.values() if doubt]
    if doubts:
        wanted = next((doubt.wanted for doubt in doubts if doubt.wanted), "")
        yield (
            f"In {counted(len(doubts), 'answer')}, the choices hold little of the probability: the "
            f"model wanted to write, for one, {wanted!r}. Ask for the label alone in the prompt, "
            "and spell the choices as the model does.\n"
        )
    yield from map(_thinks, trial.thinking)
    rough = trial.tried_rows < min(ENOUGH_TO_TIME, trial.total_rows)
    yield (
        f"Estimated time for {'about' if trial.total_is_a_guess else 'all'} "
        f"{counted(trial.total_rows, 'row')} on this machine: "
        f"{duration(trial.estimated_seconds)}."
        + " So few rows overestimate it; use -n 200 for a close figure."
        * rough
    )
