"""One token attends to the cells that few others see. Memory sets the pace here.

So each cell is read whole, for all heads, and the cells to come are prefetched. A register of
scores holds a few cells for a quad: up to four queries of one KV head.
"""

import numpy as np

from batchllm.engine.kernels.cell_lists import (
    own_cells,
    shared_cells,
    sizes_of,
)
from batchllm.engine.kernels.extension import TARGET, Pointer, Record, kernel, pointer, stack
from batchllm.engine.kernels.shared_attention import NO_SCORE, query_at
from batchllm.engine.kernels.simd import (
    larger,
    load,
    load_halves,
    power_of_two,
    prefetch,
    splat,
    store,
    sums_of_runs,
    where,
)
from batchllm.engine.kernels.structs import (
    KEYS,
    QUAD,
    SINKS,
    VALUES,
)
from batchllm.engine.kernels.teamwork import tensor_at

LANES = TARGET.register
_CELLS = LANES // QUAD
_SUMS = LANES * LANES
_AHEAD = 8  # cells
_LOG2_E = np.float32(np.log2(np.e))


@kernel
def attend_to_own(node: Record, parameters: Record, token: int, softmax: int, scratch: int) -> None:
    """Adds to what the shared cells gave, and finishes the token's output."""
    _, per_head, block = sizes_of(node)
    width, heads = node.ne[0], node.ne[1]
    output = pointer(node.data, np.float32) + token * heads * width
    states = pointer(softmax, np.float32) + 2 * token * heads
    if not shared_cells(parameters.operand, token - token % block)[1]:
        for at in range(heads * width):
            output[at] = 0
        for head in range(heads):
            states[2 * head], states[2 * head + 1] = NO_SCORE, 0
    if own_cells(parameters.operand, token)[1]:
        _attend(node, parameters, token, per_head, output, states, scratch)
    for head in range(heads):
        total = states[2 * head + 1]
        if node.src[SINKS]:  # a score that takes its share of the weight, and has no value
            sink = pointer(tensor_at(node.src[SINKS]).data, np.float32)[head]
            total += np.exp2(sink * _LOG2_E - states[2 * head])
        factor = np.float32(1) / total if total != 0 else np.float32(0)
        for at in range(width):
            output[head * width + at] *= factor


@kernel
def _attend(
    node: Record,
    parameters: Record,
    token: int,
    per_head: int,
    output: Pointer,
    states: Pointer,
    scratch: int,
) -> None:
    keys, values = tensor_at(node.src[KEYS]), tensor_at(node.src[VALUES])
    cells, count = own_cells(parameters.operand, token)
    width, kv_heads, quads_per_head = keys.ne[0], keys.ne[2], -(-per_head // QUAD)
    quads, rounds = kv_heads * quads_per_head, -(-count // _CELLS)
    queries = pointer(scratch, np.float32)
    mixed = queries + quads * QUAD * width
    scores = mixed + quads * QUAD * width  # by round, quad, cell and query
    for at in range(2 * quads * QUAD * width):
        queries[at] = 0
    for head in range(node.ne[1]):
        query = query_at(node, token, head)
        row = _row_of(head, per_head)
        for at in range(width):
            queries[row * width + at] = query[at] * parameters.scale

    here, coming = stack(np.int64, _CELLS), stack(np.int64, _CELLS)
    for number in range(rounds):
        _locate(keys, values, cells, count, number, here, coming)
        for kv_head in range(kv_heads):
            for quad in range(kv_head * quads_per_head, (kv_head + 1) * quads_per_head):
                found = _score(
                    queries + quad * QUAD * width, here, coming, kv_head * keys.nb[2], width
                )
                store(scores + (number * quads + quad) * LANES, found)

    for quad in range(quads):
        head = quad // quads_per_head * per_head + quad % quads_per_head * QUAD
        used = min(QUAD, per_head - quad % quads_per_head * QUAD)
        own_states, own_output = states + 2 * head, output + head * width
        _weigh(scores + quad * LANES, quads * LANES, count, used, own_states, own_output, width)

    for number in range(rounds):
        _locate(values, values, cells, count, number, here, coming)
        for kv_head in range(kv_heads):
            for quad in range(kv_head * quads_per_head, (kv_head + 1) * quads_per_head):
                weights = scores + (number * quads + quad) * LANES
                _mix(
                    mixed + quad * QUAD * width,
                    weights,
                    here,
                    coming,
                    kv_head * values.nb[2],
                    width,
                )

    for head in range(node.ne[1]):
        row = _row_of(head, per_head)
        for at in range(width):
            output[head * width + at] += mixed[row * width + at]


@kernel
def _row_of(head: int, per_head: int) -> int:
    """A query's place, once each KV head's are padded to whole quads."""
    kv_head, rank = divmod(head, per_head)
    return kv_head * (per_head + -per_head % QUAD) + rank


@kernel
def _locate(
    cache: Record,
    next_cache: Record,
    cells: Pointer,
    count: int,
    number: int,
    here: Pointer,
    coming: Pointer,
) -> None:
    """The addresses of a round's cells, padded with the last one, and of those to prefetch.

    Near the end of the list, these are the first cells of the cache that is read next.
    """
    for place in range(_CELLS):
        index = number * _CELLS + place
        here[place] = cache.data + cells[min(index, count - 1)] * cache.nb[1]
        if index + _AHEAD < count:
            coming[place] = cache.data + cells[index + _AHEAD] * cache.nb[1]
        else:
            first = min(index + _AHEAD - count, count - 1)
            coming[place] = next_cache.data + cells[first] * next_cache.nb[1]


@kernel
def _score(queries: Pointer, here: Pointer, coming: Pointer, offset: int, width: int) -> Pointer:
    sums = stack(np.float32, _SUMS)
    for at in range(0, _SUMS, LANES):
        store(sums + at, splat(np.float32(0), LANES))
    for at in range(0, width, LANES):
        for place in range(_CELLS):
            prefetch(pointer(coming[place] + offset, np.uint16) + at)
            key = load_halves(pointer(here[place] + offset, np.uint16) + at, LANES)
            for row in range(QUAD):
                target = sums + (place * QUAD + row) * LANES
                store(target, load(target, LANES) + key * load(queries + (row * width + at), LANES))
    return sums_of_runs(load(sums, _SUMS), LANES)


@kernel
def _weigh(
    scores: Pointer,
    stride: int,
    count: int,
    used: int,
    states: Pointer,
    output: Pointer,
    width: int,
) -> None:
    """Turn a quad's scores into weights, and bring its earlier sums to the same largest score."""
    rounds = -(-count // _CELLS)
    last, real = scores + (rounds - 1) * stride, (count - (rounds - 1) * _CELLS) * QUAD
    store(last, where((1 << real) - 1, load(last, LANES), splat(np.float32(-np.inf), LANES)))
    best = splat(NO_SCORE, LANES)
    for number in range(rounds):
        best = larger(load(scores + number * stride, LANES), best)
    lanes = stack(np.float32, LANES)
    store(lanes, best)
    for row in range(QUAD):
        largest = states[2 * row] if row < used else NO_SCORE
        for place in range(_CELLS):
            largest = max(largest, lanes[place * QUAD + row])
        for place in range(_CELLS):
            lanes[place * QUAD + row] = largest
        if row < used:
            kept = np.exp2(states[2 * row] - largest)
            states[2 * row], states[2 * row + 1] = largest, states[2 * row + 1] * kept
            for at in range(width):
                output[row * width + at] *= kept

    best, total = load(lanes, LANES), splat(np.float32(0), LANES)
    for number in range(rounds):
        weights = power_of_two(load(scores + number * stride, LANES) - best)
        store(scores + number * stride, weights)
        total += weights
    store(lanes, total)
    for row in range(used):
        for place in range(_CELLS):
            states[2 * row + 1] += lanes[place * QUAD + row]


@kernel
def _mix(
    mixed: Pointer, weights: Pointer, here: Pointer, coming: Pointer, offset: int, width: int
) -> None:
    factors, sums = stack(np.float32, LANES), stack(np.float32, _SUMS)
    store(factors, load(weights, LANES))
    for at in range(0, width, LANES):
        for row in range(QUAD):
            store(sums + row * LANES, load(mixed + (row * width + at), LANES))
        for place in range(_CELLS):
            prefetch(pointer(coming[place] + offset, np.uint16) + at)
            value = load_halves(pointer(here[place] + offset, np.uint16) + at, LANES)
            for row in range(QUAD):
                weight = splat(factors[place * QUAD + row], LANES)
                store(sums + row * LANES, load(sums + row * LANES, LANES) + weight * value)
        for row in range(QUAD):
            store(mixed + (row * width + at), load(sums + row * LANES, LANES))
