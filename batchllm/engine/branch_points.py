"""Where to keep snapshots for later prompts, if the model cannot go back to an earlier token.

Prompts arrive in sorted order. So what a later one shares with the current one is the least that
any two neighbours between them share, and the snapshots all lie on the current prompt.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise

_MAX_SNAPSHOTS = 8
_TOKENS_WORTH_ALL_SLOTS = 64  # a snapshot takes one of them, and must save its share of these
# The few prompts in sight may share the first words after an instruction by chance.
_LONG_PREFIX, _CHANCE_TOKENS = 128, 16


def snapshots_for(slots: int) -> int:
    return min(_MAX_SNAPSHOTS, max(1, slots // 4), slots - 1)


def worth_a_snapshot(
    ahead: list[int], earlier: set[int], is_possible: Callable[[int], bool], slots: int
) -> list[int]:
    """Lengths of the current prompt, shortest first.

    `ahead` is what each waiting prompt shares with the one before it. `earlier` are the points at
    which prompts have parted so far, which those that are not yet in sight may need.
    """
    points = set(accumulate(ahead, min))
    shared_by_all = min(ahead, default=None)
    points |= {point for point in earlier if shared_by_all is None or point <= shared_by_all}
    if shared_by_all and shared_by_all >= _LONG_PREFIX and snapshots_for(slots) > 1:
        points.add(shared_by_all - _CHANCE_TOKENS)
    kept = sorted(filter(is_possible, points - {0}))
    while kept:
        saved, point = min((end - start, end) for start, end in pairwise([0, *kept]))
        if len(kept) <= snapshots_for(slots) and saved * slots >= _TOKENS_WORTH_ALL_SLOTS:
            break
        kept.remove(point)
    return kept
