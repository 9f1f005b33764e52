"""ggml's flash attention node, computed as matrix products over groups of tokens.

ggml's kernel goes cell by cell when sequences have few tokens in the batch, and otherwise scans
the cells of all of them. A group reads a shared prefix once, and few cells that are not its own.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchllm.engine.attention_groups import Group, group_tokens
from batchllm.engine.llama.custom import MIN_INPUTS, scratch, to_float
from batchllm.engine.llama.graph import F16, F32, Tensor, operation
from batchllm.sizing import BLAS_PANEL

QUERIES, KEYS, VALUES, MASK, _SINKS, _CELL_LISTS = range(6)
_HIDDEN = np.float16(-np.inf).view(np.uint16)
_MAX_GROUP_TOKENS = 64
_CACHED_FLOATS = 1 << 17  # about what stays in a core's own cache


class Shape(NamedTuple):
    tokens: int
    cells: int
    kv_heads: int
    queries_per_head: int
    width: int
    scale: float

    def floats(self, tokens: int, cells: int) -> int:
        """The scratch space for one KV head: the cells in F16 and F32, and the scores."""
        return cells * (self.width * 3 // 2 + tokens * self.queries_per_head)


def shape_of(node: Tensor) -> Shape | None:
    """None unless it is plain attention over F16 cells: no ALiBi, soft cap, sinks or MLA."""
    queries, keys, values = map(node.source, (QUERIES, KEYS, VALUES))
    width, slice_tokens, heads, slices = queries.ne
    scale, alibi, soft_cap = np.frombuffer(node.op_params, np.float32, 3).tolist()
    mask = node.source(MASK) if node.src[MASK] else None
    plain = (
        slice_tokens * slices >= MIN_INPUTS
        and not (alibi or soft_cap or node.src[_SINKS] or width % 2)
        and queries.type == F32
        and (slices == 1 or queries.nb[3] == queries.nb[1] * slice_tokens)
        and all(
            cells.type == F16
            and cells.ne[:] == [width, keys.ne[1], keys.ne[2], 1]
            and not (cells.nb[1] % (2 * width) or cells.nb[2] % (2 * width))
            for cells in (keys, values)
        )
        # A mask that no operation computes is an input, and so already filled in.
        and (
            not mask or (mask.op == operation("NONE") and mask.ne[1:] == [slice_tokens, 1, slices])
        )
        and (slices == 1 or node.src[_CELL_LISTS])
    )
    if not plain:
        return None
    _, cells, kv_heads, _ = keys.ne
    return Shape(slice_tokens * slices, cells, kv_heads, heads // kv_heads, width, scale)


class _Task(NamedTuple):
    group: Group
    heads: slice


class Attention:
    """One batch's tasks. They hold for every layer with the same mask and shape."""

    def __init__(self, shape: Shape, groups: list[Group], threads: int) -> None:
        self.shape = shape
        self._tasks: list[_Task] = []
        for group in sorted(groups, key=lambda group: -group.cost):
            cached = _CACHED_FLOATS // shape.floats(len(group.bias), len(group.cells))
            step = max(1, min(cached, shape.kv_heads * len(groups) // threads))
            firsts = range(0, shape.kv_heads, step)
            self._tasks += (_Task(group, slice(first, first + step)) for first in firsts)

    def compute_share(self, node: Tensor, thread: int, threads: int) -> None:
        tokens, _, kv_heads, per_head, width, scale = self.shape
        source, space = node.source(QUERIES), scratch(thread)
        strides = (per_head * source.nb[2], source.nb[2], source.nb[1], source.nb[0])
        queries = source.array(np.float32, (kv_heads, per_head, tokens, width), strides)
        outputs = node.array(np.float32, (tokens, kv_heads, per_head, width)).transpose(1, 2, 0, 3)
        keys, values = (_Cells(node.source(n), space) for n in (KEYS, VALUES))

        def attend(group: Group, heads: slice) -> bool:
            """Says whether all results are numbers."""
            asked = np.multiply(queries[heads, :, group.tokens], scale, order="C")
            fetched = keys.fetch(group.cells, heads)
            count, cells = fetched.shape[:2]
            scores = space[len(space) - asked.size // width * cells :].reshape(count, -1, cells)
            np.matmul(asked.reshape(count, -1, width), fetched.transpose(0, 2, 1), out=scores)
            by_token = scores.reshape(count, per_head, -1, cells)
            by_token[..., cells - group.bias.shape[1] :] += group.bias
            scores -= np.maximum.reduce(scores, axis=2, keepdims=True)
            np.exp(scores, out=scores)
            mixed = (scores @ values.fetch(group.cells, heads)).reshape(asked.shape)
            totals = np.add.reduce(by_token, axis=3, keepdims=True)
            np.divide(mixed, totals, out=outputs[heads, :, group.tokens])
            return math.isfinite(np.vdot(mixed, mixed))

        with np.errstate(all="ignore"):
            for group, heads in self._tasks[thread::threads]:
                # A hidden cell's NaN gets through a weight of 0, and would fail other rows.
                if not attend(group, heads):
                    for single in group.singles():
                        attend(single, heads)


class _Cells:
    """A layer's keys or values."""

    def __init__(self, tensor: Tensor, space: NDArray[np.float32]) -> None:
        width, cells, heads, _ = tensor.ne
        self._cell_step, head_step = (stride // (2 * width) for stride in tensor.nb[1:3])
        self._head_starts = np.arange(heads)[:, None] * head_step
        rows = (cells - 1) * self._cell_step + (heads - 1) * head_step + 1
        self._rows = tensor.array(np.uint16, (rows, width))
        self._space, self._address, self._widen = space, space.ctypes.data, to_float(F16)

    def fetch(self, cells: NDArray[np.intp], heads: slice) -> NDArray[np.float32]:
        """By head, cell and dimension, at the start of the scratch space."""
        rows = self._head_starts[heads] + cells * self._cell_step
        shape = (*rows.shape, self._rows.shape[1])
        size = rows.size * shape[2]
        halves = np.ndarray(shape, np.uint16, self._space, 4 * size)
        self._rows.take(rows, axis=0, out=halves, mode="clip")  # "raise" would copy twice
        self._widen(self._address + 4 * size, self._address, size)
        return np.ndarray(shape, np.float32, self._space)


def plan_attention(node: Tensor, shape: Shape, threads: int) -> Attention | None:
    """None if the mask does more than hide cells, or if a token sees too many of them."""

    def fits(tokens: int, cells: int) -> bool:
        return tokens <= _MAX_GROUP_TOKENS and 4 * shape.floats(tokens, cells) <= BLAS_PANEL

    if (visible := _visible(node, shape)) is None:
        return None
    seen = visible.sum(axis=1, dtype=np.int32)
    if not seen.all() or not fits(MIN_INPUTS, int(seen.max())):
        return None
    visible, cells = _by_cell(node, visible)
    groups = [group._replace(cells=cells[group.cells]) for group in group_tokens(visible, fits)]
    return Attention(shape, groups, threads)


def _visible(node: Tensor, shape: Shape) -> NDArray[np.bool_] | None:
    """By token and the mask's column."""
    if not node.src[MASK]:
        return np.broadcast_to(True, (shape.tokens, shape.cells))
    entries = node.source(MASK).array(np.uint16, (shape.tokens, node.source(MASK).ne[0]))
    hidden = np.count_nonzero(entries == _HIDDEN)
    visible: NDArray[np.bool_] = entries == 0
    if np.count_nonzero(visible) + hidden < entries.size:
        return None
    if node.src[_CELL_LISTS]:
        lists = _cell_lists(node)
        visible.reshape(len(lists), -1, visible.shape[1])[:] &= lists[:, None] >= 0
    return visible


def _by_cell(
    node: Tensor, visible: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """The same with columns that mean one cell for all tokens, and those cells."""
    if not node.src[_CELL_LISTS]:
        return visible, np.arange(visible.shape[1])
    lists = _cell_lists(node)
    if len(lists) == 1:
        return visible, lists[0].astype(np.intp)
    # The padding of a list is -1, which lands in one spare column.
    by_cell = np.zeros((len(visible), lists.max() + 2), bool)
    slices = zip(np.split(by_cell, len(lists)), np.split(visible, len(lists)), lists, strict=True)
    for target, source, cells in slices:
        target[:, cells] = source
    return by_cell, np.arange(by_cell.shape[1])


def _cell_lists(node: Tensor) -> NDArray[np.int32]:
    """For each slice of the batch, the cell behind each column of the mask."""
    lists = node.source(_CELL_LISTS)
    return lists.array(np.int32, (lists.ne[1], lists.ne[0]))
