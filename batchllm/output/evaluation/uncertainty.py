"""Intervals and paired tests. The unit is the input row, as one row's answers are not independent.

Rows with the same numbers of right and of scored answers are alike here. So drawing rows is a
multinomial draw over those few kinds, which costs the same for a hundred rows as for millions.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLES, SEED, LEVEL = 10_000, 0, 0.95
_TAIL = (1 - LEVEL) / 2
_NUMBERS_AT_ONCE = 1 << 20

Floats = NDArray[np.float64]
# How many rows there are of each kind: (right, scored), or those of both sides of a comparison.
Kinds = Counter[tuple[int, ...]]


def kinds_of(*columns: NDArray[np.int64]) -> Kinds:
    return Counter(zip(*(column.tolist() for column in columns), strict=True))


def accuracy_interval(kinds: Kinds) -> list[float] | None:
    if not kinds:
        return None
    rows, (right, scored) = _arrays(kinds)
    # Where every row is right, or none, so is every resample. Clopper and Pearson's bound holds.
    bound = _TAIL ** (1 / kinds.total())
    if (right == scored).all():
        return [bound, 1.0]
    if not right.any():
        return [0.0, 1 - bound]
    return _bootstrap(rows, right, scored)


def paired_test(kinds: Kinds) -> dict[str, Any]:
    """Whether the first side's accuracy differs from the second's, on rows that both have."""
    rows, (first_right, first_scored, second_right, second_scored) = _arrays(kinds)
    # A row weighs the same on both sides, also if one has more samples.
    weights = first_scored + second_scored
    first, second = weights * (first_right / first_scored), weights * (second_right / second_scored)
    gaps, whole = first - second, rows @ weights
    first_better, second_better = int(rows[gaps > 0].sum()), int(rows[gaps < 0].sum())
    sizes = np.abs(gaps[gaps != 0])
    if np.allclose(sizes, sizes[:1]):  # then the permutations can be counted
        p_value = _sign_test(first_better, second_better)
    else:
        p_value = _permutation_test(rows, gaps)
    return {
        "rows": kinds.total(),
        "first_accuracy": float(rows @ first / whole),
        "second_accuracy": float(rows @ second / whole),
        "first_better": first_better,
        "second_better": second_better,
        "difference": float(rows @ gaps / whole),
        "difference_interval": _bootstrap(rows, gaps, weights) if gaps.std() else None,
        "test": "exact McNemar" if (weights == 2).all() else "permutation",
        "p_value": p_value,
    }


def holm(p_values: list[float]) -> list[float]:
    """Among many comparisons, some would look real by chance."""
    adjusted, highest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        adjusted[index] = min(1.0, highest)
    return adjusted


def _arrays(kinds: Kinds) -> tuple[NDArray[np.int64], Floats]:
    """Sorted, so that the order of the input's rows does not change a figure."""
    ordered = sorted(kinds)
    return np.array([kinds[kind] for kind in ordered]), np.array(ordered, np.float64).T


def _portions(width: int) -> Iterator[int]:
    at_once = max(1, _NUMBERS_AT_ONCE // width)
    return (min(at_once, RESAMPLES - done) for done in range(0, RESAMPLES, at_once))


def _bootstrap(rows: NDArray[np.int64], part: Floats, whole: Floats) -> list[float]:
    """The percentile interval of sum(part) / sum(whole)."""
    chance, count = np.random.default_rng(SEED), int(rows.sum())
    draws = (chance.multinomial(count, rows / count, size) for size in _portions(len(rows)))
    ratios = np.concatenate([(drawn @ part) / (drawn @ whole) for drawn in draws])
    return [float(end) for end in np.quantile(ratios, [_TAIL, 1 - _TAIL])]


def _sign_test(wins: int, losses: int) -> float:
    count, fewer = wins + losses, min(wins, losses)
    # The chance of exactly `fewer`, and from it that of each smaller number.
    log_ways = math.lgamma(count + 1) - math.lgamma(fewer + 1) - math.lgamma(count - fewer + 1)
    term = tail = math.exp(log_ways - count * math.log(2))
    for number in range(fewer, 0, -1):
        term *= number / (count - number + 1)
        tail += term
    return 1.0 if abs(wins - losses) <= 1 else min(1.0, 2 * tail)


def _permutation_test(rows: NDArray[np.int64], gaps: Floats) -> float:
    """If the sides are alike, each row's gap could as well have had the other sign."""
    chance, observed, as_large = np.random.default_rng(SEED), abs(rows @ gaps), 0
    for size in _portions(len(rows)):
        kept = chance.binomial(rows, 0.5, (size, len(rows)))
        as_large += int((np.abs((2 * kept - rows) @ gaps) >= observed - 1e-9).sum())
    return (as_large + 1) / (RESAMPLES + 1)
