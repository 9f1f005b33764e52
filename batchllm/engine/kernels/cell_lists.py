"""Turns a batch's mask into lists of cache cells, once for all the layers that use that mask.

The tokens are cut into blocks. A cell that many tokens of a block see, such as a shared prefix's,
is listed once for the block. Any other cell is listed for each token that sees it.
"""

import numpy as np

from batchllm.engine.kernels.extension import TARGET, Pointer, Record, kernel, pointer, reader
from batchllm.engine.kernels.simd import bit_count, lowest_bit
from batchllm.engine.kernels.structs import (
    BLOCK_ROWS,
    KEYS,
    MASK,
    MASK_CELLS,
    QUAD,
    QUERIES,
    CellLists,
)
from batchllm.engine.kernels.teamwork import fetch_and_add, tensor_at

lists_at = reader(CellLists)
REGISTER = TARGET.register
_QUADS_FOR_A_BLOCK = 8  # that many, one by one, cost as much for a cell as a whole block
_USED = CellLists.used.offset


@kernel
def sizes_of(node: Record) -> tuple[int, int, int]:
    """The batch's tokens, the queries of one token for each KV head, and a block's tokens."""
    queries = tensor_at(node.src[QUERIES])
    per_head = queries.ne[2] // tensor_at(node.src[KEYS]).ne[2]
    return queries.ne[1] * queries.ne[3], per_head, BLOCK_ROWS // per_head


@kernel
def _entry(lists: int, token: int) -> Pointer:
    """The address and length of a token's own list, and of its block's if it is the first."""
    return pointer(lists_at(lists).data, np.int64) + 4 * token


@kernel
def own_cells(lists: int, token: int) -> tuple[Pointer, int]:
    entry = _entry(lists, token)
    return pointer(entry[0], np.int32), entry[1]


@kernel
def shared_cells(lists: int, first_token: int) -> tuple[Pointer, int]:
    """Two words a cell: its number, and a bit for each of the block's queries that sees it."""
    entry = _entry(lists, first_token)
    return pointer(entry[2], np.int64), entry[3]


@kernel
def clear(lists: int, tokens: int) -> None:
    lists_at(lists).used = 32 * tokens


@kernel
def _allocate(lists: int, words: int) -> int:
    return int(lists_at(lists).data + fetch_and_add(pointer(lists + _USED, np.int64), 8 * words))


@kernel
def list_block(node: Record, lists: int, first: int, scratch: int) -> None:
    tokens, per_head, block = sizes_of(node)
    count, keys = min(block, tokens - first), tensor_at(node.src[KEYS])
    viewers = pointer(scratch, np.int64)  # a bit for each token, by cell
    for cell in range(keys.ne[1]):
        viewers[cell] = 0
    lengths = viewers + keys.ne[1]
    for token in range(count):
        lengths[token] = 0
        _mark(node, first + token, viewers, 1 << token)

    quads = -(-per_head // QUAD)
    many = max(2, _QUADS_FOR_A_BLOCK // quads)
    if keys.ne[0] % REGISTER:
        many = 1  # a token's own cells are read in whole registers
    shared = 0
    for cell in range(keys.ne[1]):
        left = viewers[cell]
        if bit_count(left) >= many:
            shared += 1
            continue
        while left:
            lengths[lowest_bit(left)] += 1
            left &= left - 1
    _entry(lists, first)[2] = _allocate(lists, 2 * shared)
    _entry(lists, first)[3] = shared
    for token in range(count):
        _entry(lists, first + token)[0] = _allocate(lists, (lengths[token] + 1) // 2)
        _entry(lists, first + token)[1] = 0

    listed, _ = shared_cells(lists, first)
    for cell in range(keys.ne[1]):
        left, rows = viewers[cell], 0
        is_shared = bit_count(left) >= many
        while left:
            token = lowest_bit(left)
            left &= left - 1
            if is_shared:
                rows |= ((1 << per_head) - 1) << (token * per_head)
            else:
                cells, length = own_cells(lists, first + token)
                cells[length] = cell
                _entry(lists, first + token)[1] = length + 1
        if is_shared:
            listed[0], listed[1] = cell, rows
            listed = listed + 2


@kernel
def _mark(node: Record, token: int, viewers: Pointer, bit: int) -> None:
    """Set the bit of each cell that a token sees."""
    if not node.src[MASK]:
        for cell in range(tensor_at(node.src[KEYS]).ne[1]):
            viewers[cell] |= bit
        return
    mask = tensor_at(node.src[MASK])
    hidden = pointer(mask.data, np.uint16) + token * mask.ne[0]
    if not node.src[MASK_CELLS]:
        for cell in range(mask.ne[0]):
            viewers[cell] |= 0 if hidden[cell] else bit
        return
    # Each slice of the batch has a list of the cells behind the mask's columns, padded with -1.
    behind = pointer(tensor_at(node.src[MASK_CELLS]).data, np.int32)
    behind = behind + token // mask.ne[1] * mask.ne[0]
    for column in range(mask.ne[0]):
        if not hidden[column] and behind[column] >= 0:
            viewers[behind[column]] |= bit
