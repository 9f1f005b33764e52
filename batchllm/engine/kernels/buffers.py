"""The kernels allocate nothing. This keeps their buffers large enough for each node."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from batchllm.engine.kernels.structs import (
    BLOCK_ROWS,
    CHUNK_CELLS,
    QUAD,
    CellLists,
    Matrix,
    Team,
    Tensor,
)
from batchllm.instructions import InstructionSet
from batchllm.sizing import MAX_SLOTS

_ALIGNMENT = 64


def aligned(array: NDArray[np.uint8]) -> int:
    """The first address in it at which a cache line starts."""
    return int(array.ctypes.data + -array.ctypes.data % _ALIGNMENT)


class _Buffer:
    """Sized for the worst case. Only the pages that are written to take memory."""

    def __init__(self) -> None:
        self._size = self._address = 0

    def at_least(self, size: int) -> int:
        """Its address. It loses its contents if it has to grow."""
        if size > self._size:
            self._size = size + size // 4
            self._array = np.empty(self._size + _ALIGNMENT, np.uint8)
            self._address = aligned(self._array)
        return self._address


class Buffers:
    def __init__(self, threads: int) -> None:
        self.team, self._threads = Team(), threads
        self._inputs, self._softmax, self._scratch = _Buffer(), _Buffer(), _Buffer()
        self.state_moves = (ctypes.c_int32 * MAX_SLOTS)()
        # A model with a sliding window has two masks, whose layers take turns.
        self._lists = [(CellLists(), _Buffer()) for _ in range(2)]

    def set_threads(self, threads: int) -> None:
        self._threads = max(self._threads, threads)
        self._fit_scratch(0)

    def _fit_scratch(self, size: int) -> None:
        each = self.team.scratch_each = max(self.team.scratch_each, size + -size % _ALIGNMENT)
        self.team.scratch = self._scratch.at_least(each * self._threads)

    def fit_product(self, matrix: Matrix, rows: int, target: InstructionSet) -> None:
        """As products.py lays them out."""
        padded_rows = rows + matrix.experts * target.tile
        scales_and_sums = 8 * matrix.width // matrix.group
        each_row = matrix.width * matrix.bits // 8 + scales_and_sums
        self.team.inputs = self._inputs.at_least(padded_rows * each_row)
        results, by_expert = target.tile * target.panel, 2 * (matrix.experts + 1)
        self._fit_scratch(4 * (results + by_expert + padded_rows))

    def fit_attention(self, queries: Tensor, keys: Tensor, columns: int, which: int) -> None:
        """`columns` is the most cells that a token can see."""
        width, tokens, heads = queries.ne[0], queries.ne[1] * queries.ne[3], queries.ne[2]
        cells, kv_heads = keys.ne[1:3]
        blocks = -(-tokens // (BLOCK_ROWS // (heads // kv_heads)))
        lists, buffer = self._lists[which]
        entries, own, shared = 32 * tokens, 4 * tokens * (columns + 1), 16 * blocks * cells
        lists.data = buffer.at_least(entries + own + shared)
        self.team.softmax = self._softmax.at_least(8 * tokens * heads)
        # The scratch space of list_block, attend_to_shared and attend_to_own.
        for_listing = 8 * (cells + BLOCK_ROWS)
        for_a_block = 4 * ((2 * width + CHUNK_CELLS + 2) * BLOCK_ROWS + CHUNK_CELLS * width)
        for_a_token = 4 * (heads + kv_heads * (QUAD - 1)) * (2 * width + columns + QUAD)
        self._fit_scratch(max(for_listing, for_a_block, for_a_token))

    def cell_lists(self, which: int) -> int:
        return ctypes.addressof(self._lists[which][0])
