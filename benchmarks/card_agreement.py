"""Whether a card, under default settings, gives the log probabilities that the CPU gives."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow.parquet as pq
from card_runs import WIDENING_TOKENS, resized, run_and_keep, time_limit
from random_models import SHAPES, random_gguf
from workloads import Workload

ARCHITECTURES = ["llama-8b", "qwen35-9b", "gemma3-12b", "qwen3moe-30b-a3b", "gpt-oss-20b"]
COMPARED_ROWS = 12
ANSWER_TOKENS = 4  # all but the first come from the kernels for single tokens
ALTERNATIVES = 20
TOKENS_A_ROW = 150  # at least, for a question with its own passage
ROWS_TO_WIDEN = WIDENING_TOKENS // TOKENS_A_ROW
WORDS_A_TOKEN = 0.9  # at most
MAX_MEAN_DIFFERENCE = 0.1  # random logits have a deviation of 1
# After so few layers, different prompts can give similar logits. A mixed-up row must still fail.
MAX_SHARE_OF_MIX_UP = 1 / 3
MIN_SHARED = 0.75


@dataclass(frozen=True)
class Agreement:
    shape: str
    device: str
    weights: str
    workers: int
    rows: int
    positions: int
    mean_difference: float
    largest_difference: float
    mix_up_difference: float  # the mean, if each row got its neighbour's answer
    shared: float  # of the likeliest tokens, on average
    least_shared: float

    @property
    def passed(self) -> bool:
        allowed = min(MAX_MEAN_DIFFERENCE, MAX_SHARE_OF_MIX_UP * self.mix_up_difference)
        close = self.mean_difference <= allowed
        # One position may stray, as when a near tie picks another expert, but not wholly.
        return close and self.shared >= MIN_SHARED and self.least_shared >= MIN_SHARED / 3

    def __str__(self) -> str:
        return (
            f"{self.shape}: {self.workers} x {self.device}, {self.weights}, {self.rows} rows. "
            f"At {self.positions} positions, log probabilities differ from the CPU's by "
            f"{self.mean_difference:.3f} (at most {self.largest_difference:.3f}; "
            f"rows differ from each other by {self.mix_up_difference:.3f}), and "
            f"{self.shared:.0%} of the top {ALTERNATIVES} are the same "
            f"(at least {self.least_shared:.0%})"
        )


def few_layers(name: str) -> int:
    """The fewest in which each kind of layer appears, and one layer reads another."""
    return max(2, SHAPES[name].period)


def _jobs(qa: Workload, window: int, rows: int) -> tuple[Workload, Workload]:
    """The rows to compare, and a job of `rows` rows that begins with them."""
    settings = {**qa.settings, "max_tokens": ANSWER_TOKENS, "logprobs": ALTERNATIVES}
    compared = qa.part(min(rows, COMPARED_ROWS)).rows  # these share passages
    if window:
        words = " ".join(row["passage"] for row in qa.rows).split()
        beyond_the_window = " ".join(words[: round(window * WORDS_A_TOKEN)])
        compared = [{**compared[0], "passage": beyond_the_window}, *compared[1:]]
    padding = [
        {**row, "passage": f"{number}: {row['passage']}"}  # so that none shares its passage
        for number, row in enumerate(resized(qa, rows - len(compared)).rows)
    ]
    return Workload(qa.name, settings, compared), Workload(qa.name, settings, compared + padding)


def _logprobs(results: Path) -> list[list[dict]]:
    table = pq.read_table(results / "results.parquet", columns=["logprobs"])
    return table["logprobs"][:COMPARED_ROWS].to_pylist()


def _likeliest(position: dict) -> dict[str, float]:
    # Tokens that are parts of a character all print alike, so they cannot be paired.
    whole = [each for each in position["top"] if "\N{REPLACEMENT CHARACTER}" not in each["token"]]
    return {each["token"]: each["logprob"] for each in whole}


def _comparable(expected: list, found: list) -> Iterator[tuple[dict, dict]]:
    """Two answers can be compared up to the first token in which they differ."""
    for expected_answer, found_answer in zip(expected, found, strict=True):
        for one, other in zip(expected_answer, found_answer, strict=True):
            yield _likeliest(one), _likeliest(other)
            if one["token"] != other["token"] or one["token"] not in _likeliest(one):
                break


def _compare(expected: list, found: list) -> tuple[list[float], list[float]]:
    """The difference for each token that both list, and the share of those at each position."""
    differences, shares = [], []
    for one, other in _comparable(expected, found):
        both = one.keys() & other.keys()
        differences += [abs(one[token] - other[token]) for token in both]
        shares.append(len(both) / len(one))
    return differences or [float("inf")], shares


def agreement(
    name: str, qa: Workload, rows: int, vocabulary: Path | None, folder: Path, seconds: float
) -> Agreement:
    with time_limit(seconds):
        model = random_gguf(name, layers=few_layers(name), vocabulary=vocabulary)
        compared, job = _jobs(qa, SHAPES[name].window, rows)
        _, run = run_and_keep(job, model, folder / "default")
        threads = max(1, len(os.sched_getaffinity(0)) // 4)  # the other shapes run meanwhile
        resources = {"device": "cpu", "weights": "file", "threads": threads}
        on_cpu = replace(compared, settings={**compared.settings, "resources": resources})
        run_and_keep(on_cpu, model, folder / "cpu")
    expected = _logprobs(folder / "cpu")
    differences, shares = _compare(expected, _logprobs(folder / "default"))
    mix_up_differences, _ = _compare(expected, expected[1:] + expected[:1])
    workers = run["plan"]["workers"]
    return Agreement(
        shape=name,
        device=workers[0]["device"],
        weights=run["weight_format"],
        workers=len(workers),
        rows=len(job.rows),
        positions=len(shares),
        mean_difference=statistics.fmean(differences),
        largest_difference=max(differences),
        mix_up_difference=statistics.fmean(mix_up_differences),
        shared=statistics.fmean(shares),
        least_shared=min(shares),
    )
