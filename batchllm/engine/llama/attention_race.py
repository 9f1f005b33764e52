"""Decides whose attention runs: now and then, ours and ggml's are timed on a layer each.

Who wins depends on the CPU, the threads, and how much a batch's sequences share.
"""

import ctypes
import time
from collections import defaultdict
from dataclasses import dataclass, field

from batchllm.engine.llama.attention import MASK, Attention, Shape, plan_attention, shape_of
from batchllm.engine.llama.custom import WORTH_IT, CustomOperation
from batchllm.engine.llama.graph import Tensor, operation

_BATCHES_BETWEEN_RACES = 8  # so the turn goes round among a model's two masks


@dataclass
class _Standing:
    """For batches of one kind and about one size."""

    ours_won: bool | None = None
    batches_left: int = 0


@dataclass
class _Batch:
    attention: Attention | None
    standing: _Standing
    racing: bool
    seconds: dict[bool, float] = field(default_factory=dict)  # by whether it was ours


class AttentionRace:
    def __init__(self) -> None:
        self.needs_single_steps = False  # only a node that is computed alone can be timed
        self._standings: dict[tuple[int, ...], _Standing] = defaultdict(_Standing)
        self._batches: dict[int | None, _Batch] = {}  # by the address of the mask
        self._taken: dict[int, Attention] = {}  # by the address of the node
        self._timing: tuple[_Batch, bool, float] | None = None
        self._operation = CustomOperation(self._compute_share)

    def consider(self, node: Tensor, threads: int) -> None:
        if node.op == operation("CUSTOM"):
            self._operation.hand_back(node)  # llama.cpp uses a graph again for the next batch
        if node.op != operation("FLASH_ATTN_EXT") or not (shape := shape_of(node)):
            return
        batch = self._batch_of(node, shape, threads)
        if not batch.attention or batch.attention.shape != shape:
            return
        ours = bool(batch.standing.ours_won)
        if batch.racing:
            ours = True not in batch.seconds
            if self.needs_single_steps:  # so the first layer is ours, untimed, and warms up
                self._timing = (batch, ours, time.perf_counter())
            self.needs_single_steps = True
        if ours:
            self._taken[ctypes.addressof(node)] = batch.attention
            self._operation.take_over(node)

    def _batch_of(self, node: Tensor, shape: Shape, threads: int) -> _Batch:
        mask = node.src[MASK]
        batch = self._batches.get(mask)
        if mask:
            is_new = _is_first_with_its_mask(node)
        else:  # an image encoder's layer, which counts as a batch unless a race is under way
            is_new = not (
                batch and batch.racing and batch.attention and batch.attention.shape == shape
            )
        if batch and not is_new:
            return batch
        # ggml's time grows with the mask's width, and ours with the cells that are really seen.
        width = node.source(MASK).ne[0] if mask else 0
        sizes = (shape.tokens.bit_length(), width.bit_length())
        standing = self._standings[node.ne[3] > 1, *sizes, threads]
        racing = not standing.batches_left
        standing.batches_left = _BATCHES_BETWEEN_RACES if racing else standing.batches_left - 1
        self.needs_single_steps &= racing  # a model with few layers may not finish its race
        attention = plan_attention(node, shape, threads) if racing or standing.ours_won else None
        batch = self._batches[mask] = _Batch(attention, standing, racing)
        return batch

    def computed(self) -> None:
        if not self._timing:
            return
        (batch, ours, started), self._timing = self._timing, None
        batch.seconds[ours] = time.perf_counter() - started
        if len(batch.seconds) == 2:
            ours_won = batch.seconds[True] < batch.seconds[False] * WORTH_IT
            if ours_won != batch.standing.ours_won:  # that may be a hiccup, so race again
                batch.standing.ours_won, batch.standing.batches_left = ours_won, 0
            batch.racing = self.needs_single_steps = False

    def _compute_share(self, node: Tensor, thread: int, threads: int) -> None:
        self._taken[ctypes.addressof(node)].compute_share(node, thread, threads)


def _is_first_with_its_mask(node: Tensor) -> bool:
    """Nothing says where a batch starts, so the mask's unused parameters keep its first node.

    They are zero in a new graph, and a graph that is used again comes back to that node.
    """
    first = ctypes.c_size_t.from_buffer(node.source(MASK).op_params)
    first.value = first.value or ctypes.addressof(node)
    return first.value == ctypes.addressof(node)
