"""A run on the screen: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Any

from batchllm.cli.text import counted, cut_lines, duration, printable
from batchllm.workers.progress import Observer, Progress, RunSummary

_LINE_SECONDS = 30


class ProgressView(Observer):
    def __init__(self) -> None:
        self._bar: Any = None
        self._next_line = 0.0

    def started(self, progress: Progress) -> None:
        lines = [f"{progress.label}: {counted(progress.total, 'row')} to answer"]
        print(*lines, *progress.plan.reasons, sep="\n  ", file=sys.stderr)
        self._next_line = time.monotonic() + _LINE_SECONDS / 6
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} rows, {desc}"
            self._bar = tqdm(
                total=progress.total, bar_format=layout, miniters=0, dynamic_ncols=True
            )

    def advanced(self, progress: Progress) -> None:
        if self._bar is not None:
            self._bar.set_description_str(_pace(progress), refresh=False)
            self._bar.update(progress.done - self._bar.n)
        elif time.monotonic() >= self._next_line:
            self._next_line += _LINE_SECONDS
            done = f"{progress.done:,}/{progress.total:,} rows"
            print(f"{time.strftime('%H:%M:%S')} {done}, {_pace(progress)}", file=sys.stderr)

    def ended(self, progress: Progress) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def observer_for(quiet: bool) -> Observer:
    return Observer() if quiet else ProgressView()


def _pace(progress: Progress) -> str:
    if progress.loading is not None:
        return f"loading the model ({progress.loading:.0%})"
    rate = progress.per_second(progress.done)
    left = duration((progress.total - progress.done) / rate) if rate else "?"
    return (
        f"{progress.per_second(progress.tokens):,.0f} tokens/s, "
        f"{progress.busy_slots}/{progress.slots} slots, {left} left"
    )


def failure_lines(summary: RunSummary) -> list[str]:
    lines = [f"{counted(summary.failed, 'row')} failed:"] if summary.failed else []
    for cause, count in summary.failures.most_common():
        lines.append(f"  {count:,} x {cause}: {printable(summary.examples[cause])}")
    if summary.earlier_failed:
        failed = counted(summary.earlier_failed, "row")
        lines.append(f"{failed} failed in a run that was stopped. See `batchllm status`.")
    return lines


def summary_lines(summary: RunSummary) -> list[str]:
    lines = []
    for progress in (progress for progress in summary.models if progress.done):
        counters = progress.counters
        lines.append(
            f"{progress.label}: {counted(progress.done, 'row')} in {duration(progress.seconds)} "
            f"({progress.per_second(progress.done):,.1f} rows/s, "
            f"{progress.per_second(progress.tokens):,.0f} tokens/s), "
            f"a mean of {progress.mean_concurrency:.1f} concurrent sequences, "
            f"{counters.cached_tokens / max(1, counters.prompt_tokens):.0%} of prompt tokens reused"
        )
    lines += [*cut_lines(summary), *failure_lines(summary)]
    if summary.exit_code in (0, 3) and not summary.rows and not summary.pending:
        lines.append("Nothing to compute.")
    if summary.displaced:
        previous = summary.results.with_name("previous")
        lines.append(f"{counted(summary.displaced, 'earlier result')} moved to {previous}.")
    if summary.pending:
        lines.append(f"{counted(summary.pending, 'row')} still pending.")
    return lines
