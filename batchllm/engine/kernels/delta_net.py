"""A gated delta net's recurrence and its short convolution, on the states where the cache has them.

ggml copies every state three times for each batch. Here only those that change places are copied.
"""

from typing import Any

import numpy as np

from batchllm.engine.kernels.extension import kernel, pointer
from batchllm.engine.kernels.simd import every, interleaved, load, splat, store, total
from batchllm.engine.kernels.structs import (
    CACHED,
    CHANNELS,
    CONVOLUTION_WEIGHTS,
    DECAYS,
    KEYS,
    PARAMETERS,
    QUERIES,
    RATES,
    STATE_SIZE,
    STATES,
    VALUES,
)
from batchllm.engine.kernels.teamwork import parameters_at, tensor_at

_ROWS = 32  # of a head's state; they stay in the first-level cache for all of a run's tokens
_BLOCKS = STATE_SIZE // _ROWS
_SCALE = np.float32(STATE_SIZE**-0.5)
_LAST_THREE, _FOUR_TAPS = 3 * CHANNELS, 4 * CHANNELS


@kernel
def _copy_share(source: int, target: int, count: int, thread: int, threads: int) -> None:
    """This thread's part of `count` numbers."""
    steps = count // CHANNELS
    for step in range(steps * thread // threads, steps * (thread + 1) // threads):
        numbers = load(pointer(source, np.float32) + step * CHANNELS, CHANNELS)
        store(pointer(target, np.float32) + step * CHANNELS, numbers)


@kernel
def _moves(address: int) -> Any:
    """For each state, whether it moves. ggml may reuse the indices' memory after GET_ROWS."""
    return pointer(parameters_at(address + PARAMETERS).operand, np.int32)


def set_aside_states(address: int, thread: int, threads: int, _team: int) -> None:
    """In place of GET_ROWS. A state that moves could be overwritten before it is read."""
    node = tensor_at(address)
    cache, rows = tensor_at(node.src[0]), pointer(tensor_at(node.src[1]).data, np.int32)
    for number in range(node.ne[1]):
        origin, offset = cache.data + rows[number] * cache.nb[1], number * node.nb[1]
        moves = origin != tensor_at(node.src[CACHED]).data + offset
        if moves:
            _copy_share(origin, node.data + offset, node.ne[0], thread, threads)
        if thread == 0:
            _moves(address)[number] = moves


@kernel
def _vector_at(tensor: int, head: int, token: int, sequence: int) -> int:
    at = tensor_at(tensor)
    return int(at.data + head % at.ne[1] * at.nb[1] + token * at.nb[2] + sequence * at.nb[3])


@kernel
def _update_rows(address: int, old: int, new: int, sequence: int, head: int, first: int) -> None:
    node = tensor_at(address)
    heads, tokens = tensor_at(node.src[VALUES]).ne[1], tensor_at(node.src[VALUES]).ne[2]
    source, target = pointer(old, np.float32), pointer(new, np.float32)
    for token in range(tokens):
        query = pointer(_vector_at(node.src[QUERIES], head, token, sequence), np.float32)
        key = pointer(_vector_at(node.src[KEYS], head, token, sequence), np.float32)
        value = pointer(_vector_at(node.src[VALUES], head, token, sequence), np.float32) + first
        decay = np.exp(pointer(_vector_at(node.src[DECAYS], head, token, sequence), np.float32)[0])
        rate = pointer(_vector_at(node.src[RATES], head, token, sequence), np.float32)[0]
        output = pointer(node.data, np.float32) + first
        output = output + ((sequence * tokens + token) * heads + head) * STATE_SIZE
        queries, keys = load(query, STATE_SIZE), load(key, STATE_SIZE)
        for row in range(_ROWS):
            state = load(source + row * STATE_SIZE, STATE_SIZE) * splat(decay, STATE_SIZE)
            delta = (value[row] - total(state * keys)) * rate
            state = state + keys * splat(delta, STATE_SIZE)
            store(target + row * STATE_SIZE, state)
            output[row] = total(state * queries) * _SCALE
        source = target


def delta_net(address: int, thread: int, threads: int, _team: int) -> None:
    node = tensor_at(address)
    gather, cached = tensor_at(node.src[STATES]).view_src, tensor_at(node.src[CACHED]).data
    aside, values = tensor_at(gather), tensor_at(node.src[VALUES])
    heads, sequences = values.ne[1], values.ne[3]
    # Idle sequences whose states had to make way for those of the batch.
    for number in range(sequences, aside.ne[1]):
        if _moves(gather)[number]:
            offset = number * aside.nb[1]
            _copy_share(aside.data + offset, cached + offset, aside.ne[0], thread, threads)
    tasks = sequences * heads * _BLOCKS
    for task in range(tasks * thread // threads, tasks * (thread + 1) // threads):
        sequence, head = task // (heads * _BLOCKS), task // _BLOCKS % heads
        offset = task * _ROWS * STATE_SIZE * 4
        old = (aside.data if _moves(gather)[sequence] else cached) + offset
        _update_rows(address, old, cached + offset, sequence, head, task % _BLOCKS * _ROWS)


def convolve(address: int, thread: int, threads: int, _team: int) -> None:
    """In place of CONCAT, whose sources do not last until SSM_CONV. That only copies the result."""
    node = tensor_at(address)
    before, inputs, after = (
        tensor_at(node.src[0]),
        tensor_at(node.src[1]),
        tensor_at(node.src[CACHED]),
    )
    weights = pointer(tensor_at(node.src[CONVOLUTION_WEIGHTS]).data, np.float32)
    tokens, channels = inputs.ne[0], inputs.ne[1]
    blocks = channels // CHANNELS
    tasks = inputs.ne[2] * blocks
    for task in range(tasks * thread // threads, tasks * (thread + 1) // threads):
        sequence, first = task // blocks, task % blocks * CHANNELS
        taps = load(weights + 4 * first, _FOUR_TAPS)
        past = load(
            pointer(before.data + sequence * before.nb[2], np.float32) + 3 * first, _LAST_THREE
        )
        oldest, older, old = every(past, 0, 3), every(past, 1, 3), every(past, 2, 3)
        output = pointer(node.data, np.float32) + sequence * tokens * channels + first
        for token in range(tokens):
            at = inputs.data + sequence * inputs.nb[2] + token * inputs.nb[0]
            new = load(pointer(at, np.float32) + first, CHANNELS)
            result = oldest * every(taps, 0, 4) + older * every(taps, 1, 4)
            result = result + old * every(taps, 2, 4) + new * every(taps, 3, 4)
            store(output + token * channels, result)
            oldest, older, old = older, old, new
        kept = pointer(after.data + sequence * after.nb[1], np.float32) + 3 * first
        store(kept, interleaved(oldest, older, old))


def pass_on(address: int, thread: int, threads: int, _team: int) -> None:
    node = tensor_at(address)
    count = node.ne[0] * node.ne[1] * node.ne[2]
    _copy_share(tensor_at(node.src[0]).data, node.data, count, thread, threads)
