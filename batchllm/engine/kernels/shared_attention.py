"""A block of queries attends to its shared cells, as two matrix products with a query a lane."""

import numpy as np

from batchllm.engine.kernels.cell_lists import shared_cells, sizes_of
from batchllm.engine.kernels.extension import LINE, TARGET, Pointer, Record, kernel, pointer, stack
from batchllm.engine.kernels.simd import (
    larger,
    largest_magnitude,
    load,
    load_halves,
    power_of_two,
    prefetch,
    splat,
    store,
    where,
)
from batchllm.engine.kernels.structs import (
    BLOCK_ROWS,
    CHUNK_CELLS,
    KEYS,
    QUERIES,
    VALUES,
)
from batchllm.engine.kernels.teamwork import tensor_at

LANES = TARGET.panel
NO_SCORE = np.float32(-1e30)  # finite, so that it can be subtracted from itself
_TILE = 4  # cells, or dimensions of the values
_SUMS = _TILE * LANES
_STEP = 8  # every head's width is a multiple of this
_LINE_HALVES = LINE // 2


@kernel
def query_at(node: Record, token: int, head: int) -> Pointer:
    queries = tensor_at(node.src[QUERIES])
    outer, inner = divmod(token, queries.ne[1])
    offset = outer * queries.nb[3] + head * queries.nb[2] + inner * queries.nb[1]
    return pointer(queries.data + offset, np.float32)


@kernel
def cell_at(cache: Record, cell: int, head: int) -> Pointer:
    return pointer(cache.data + cell * cache.nb[1] + head * cache.nb[2], np.uint16)


@kernel
def attend_to_shared(
    node: Record, parameters: Record, first: int, head: int, softmax: int, scratch: int
) -> None:
    cells, count = shared_cells(parameters.operand, first)
    if not count:
        return
    keys, values = tensor_at(node.src[KEYS]), tensor_at(node.src[VALUES])
    tokens, per_head, block = sizes_of(node)
    width, rows = keys.ne[0], min(block, tokens - first) * per_head
    # Each of these has a line of BLOCK_ROWS numbers for each dimension or cell.
    queries = pointer(scratch, np.float32)
    mixed = queries + width * BLOCK_ROWS
    scores = mixed + width * BLOCK_ROWS
    largest = scores + CHUNK_CELLS * BLOCK_ROWS
    total = largest + BLOCK_ROWS
    fetched = total + BLOCK_ROWS  # by cell and dimension

    for at in range(2 * width * BLOCK_ROWS):
        queries[at] = 0
    for row in range(BLOCK_ROWS):
        largest[row], total[row] = NO_SCORE, 0
    for row in range(rows):
        query = query_at(node, first + row // per_head, head * per_head + row % per_head)
        for dimension in range(width):
            queries[dimension * BLOCK_ROWS + row] = query[dimension] * parameters.scale

    for start in range(0, count, CHUNK_CELLS):
        chunk, length = cells + 2 * start, min(CHUNK_CELLS, count - start)
        for cell in range(0, length, _TILE):
            for place in range(_TILE):
                at = min(cell + place, length - 1)
                _fetch(keys, chunk[2 * at], head, fetched + place * width)
                _prefetch(values, chunk[2 * at], head)
                _prefetch(keys, chunk[2 * min(at + CHUNK_CELLS, count - start - 1)], head)
            for lane in range(0, rows, LANES):
                target = scores + (cell * BLOCK_ROWS + lane)
                _multiply(target, False, fetched, width, 1, queries + lane, width)
        _fetch_values(values, chunk, length, head, fetched, total)
        for lane in range(0, rows, LANES):
            kept = _weigh(scores, chunk, length, lane, largest, total)
            for at in range(0, width, _TILE):
                target = mixed + (at * BLOCK_ROWS + lane)
                for line in range(0, _TILE * BLOCK_ROWS, BLOCK_ROWS):
                    store(target + line, load(target + line, LANES) * kept)
                _multiply(target, True, fetched + at, 1, width, scores + lane, length)

    for row in range(rows):
        place = (first + row // per_head) * node.ne[1] + head * per_head + row % per_head
        output = pointer(node.data, np.float32) + place * width
        for dimension in range(width):
            output[dimension] = mixed[dimension * BLOCK_ROWS + row]
        state = pointer(softmax, np.float32) + 2 * place
        state[0], state[1] = largest[row], total[row]


@kernel
def _fetch(cache: Record, cell: int, head: int, target: Pointer) -> None:
    source = cell_at(cache, cell, head)
    for at in range(0, cache.ne[0], _STEP):
        store(target + at, load_halves(source + at, _STEP))


@kernel
def _prefetch(cache: Record, cell: int, head: int) -> None:
    for at in range(0, cache.ne[0], _LINE_HALVES):
        prefetch(cell_at(cache, cell, head) + at)


@kernel
def _fetch_values(
    values: Record, chunk: Pointer, length: int, head: int, fetched: Pointer, total: Pointer
) -> None:
    """A NaN would get through a weight of 0, so it goes only to the queries that see its cell."""
    width, sums = values.ne[0], splat(np.float32(0), _STEP)
    for cell in range(length):
        source, sums_of_cell = cell_at(values, chunk[2 * cell], head), splat(np.float32(0), _STEP)
        for at in range(0, width, _STEP):
            floats = load_halves(source + at, _STEP)
            store(fetched + (cell * width + at), floats)
            sums_of_cell += floats
        sums += sums_of_cell  # once a cell, as each addition waits for the one before
    if largest_magnitude(sums) < np.inf:
        return
    for at in range(length * width):
        if not abs(fetched[at]) < np.inf:
            fetched[at] = 0
            for row in range(BLOCK_ROWS):
                if chunk[2 * (at // width) + 1] >> row & 1:
                    total[row] = np.nan


@kernel
def _weigh(
    scores: Pointer, chunk: Pointer, length: int, lane: int, largest: Pointer, total: Pointer
) -> Pointer:
    """Turn a chunk's scores into weights. Returns the factor for the sums of the earlier chunks."""
    before = load(largest + lane, LANES)
    best, hidden = before, splat(np.float32(-np.inf), LANES)
    for cell in range(length):
        at = scores + (cell * BLOCK_ROWS + lane)
        score = where(chunk[2 * cell + 1] >> lane, load(at, LANES), hidden)
        store(at, score)
        best = larger(score, best)
    kept = power_of_two(before - best)
    weights = load(total + lane, LANES) * kept
    for cell in range(length):
        at = scores + (cell * BLOCK_ROWS + lane)
        weight = power_of_two(load(at, LANES) - best)
        store(at, weight)
        weights += weight
    store(largest + lane, best)
    store(total + lane, weights)
    return kept


@kernel
def _multiply(
    target: Pointer, adds: bool, left: Pointer, across: int, along: int, right: Pointer, steps: int
) -> None:
    """_TILE lines of a matrix product. `left` is read with these two strides."""
    sums = stack(np.float32, _SUMS)
    for line in range(_TILE):
        start = load(target + line * BLOCK_ROWS, LANES) if adds else splat(np.float32(0), LANES)
        store(sums + line * LANES, start)
    for step in range(steps):
        lanes = load(right + step * BLOCK_ROWS, LANES)
        for line in range(_TILE):
            factor = splat(left[line * across + step * along], LANES)
            store(sums + line * LANES, load(sums + line * LANES, LANES) + factor * lanes)
    for line in range(_TILE):
        store(target + line * BLOCK_ROWS, load(sums + line * LANES, LANES))
