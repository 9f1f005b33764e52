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

_ALIGNMENT = _WIDEST_PANEL = 64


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
        # A model with a sliding window has two masks, whose layers take turns.
        self._lists = [(CellLists(), _Buffer()) for _ in range(2)]

    def set_threads(self, threads: int) -> None:
        self._threads = max(self._threads, threads)
        self._fit_scratch(0)

    def _fit_scratch(self, size: int) -> None:
        each = self.team.scratch_each = max(self.team.scratch_each, size + -size % _ALIGNMENT)
        self.team.scratch = self._scratch.at_least(each * self._threads)

    def fit_product(self, matrix: Matrix, rows: int, tile: int) -> None:
        padded = rows + matrix.experts * tile
        groups = matrix.width // matrix.group
        self.team.inputs = self._inputs.at_least(
            padded * (matrix.width * matrix.bits // 8 + 8 * groups)
        )
        self._fit_scratch(4 * (tile * _WIDEST_PANEL + 2 * matrix.experts + 2 + padded))

    def fit_attention(self, queries: Tensor, keys: Tensor, columns: int, turn: int) -> None:
        """`columns` is the most cells that a token can see."""
        width, tokens, heads = queries.ne[0], queries.ne[1] * queries.ne[3], queries.ne[2]
        cells, kv_heads = keys.ne[1:3]
        blocks = -(-tokens // (BLOCK_ROWS // (heads // kv_heads)))
        lists, buffer = self._lists[turn]
        lists.data = buffer.at_least(tokens * (40 + 4 * columns) + blocks * 16 * cells)
        self.team.softmax = self._softmax.at_least(8 * tokens * heads)
        padded_heads = heads + kv_heads * (QUAD - 1)
        for_listing = 8 * (cells + BLOCK_ROWS)
        for_a_block = 4 * ((2 * width + CHUNK_CELLS + 2) * BLOCK_ROWS + CHUNK_CELLS * width)
        for_a_token = 4 * padded_heads * (2 * width + columns + QUAD)
        self._fit_scratch(max(for_listing, for_a_block, for_a_token))

    def cell_lists(self, turn: int) -> int:
        return ctypes.addressof(self._lists[turn][0])
