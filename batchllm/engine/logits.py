"""Arithmetic on one row of logits."""

import numpy as np

from batchllm.engine.llama.context import Floats


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result


def likeliest(logits: Floats, count: int) -> list[int]:
    """The best tokens, best first, without partitioning the whole vocabulary."""
    if not count:
        return []
    # The worst of the winners of `count` blocks is a bar that at least that many tokens reach.
    winners = np.maximum.reduceat(logits, np.arange(count) * len(logits) // count)
    contenders = np.flatnonzero(logits >= winners.min())
    best: list[int] = contenders[np.argsort(-logits[contenders])[:count]].tolist()
    return best
