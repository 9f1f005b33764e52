"""Hands the products, attention, delta nets and GELU in a CPU worker's graphs to our kernels.

llama.cpp shows each node to a callback before it computes a graph, and the node can be turned
into a custom operation there. ggml's own threads then run the kernel. A graph that is used again
stays as it was changed, so Python sees a node that we take only once.
"""

import ctypes
import math
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, cycle
from typing import Any

import llama_cpp

from batchllm.engine.kernels.buffers import Buffers
from batchllm.engine.kernels.object_code import loaded
from batchllm.engine.kernels.structs import (
    BLOCK_ROWS,
    CACHED,
    CONVOLUTION_WEIGHTS,
    KEYS,
    MASK,
    MASK_CELLS,
    PARAMETERS,
    QUERIES,
    ROTATION,
    VALUES,
    Parameters,
    Tensor,
    Watch,
)
from batchllm.engine.llama.delta_net_nodes import LayerFinder
from batchllm.engine.llama.graph import F16, F32, is_contiguous, operation
from batchllm.engine.llama.packing import PackedWeights
from batchllm.instructions import INSTRUCTION_SETS
from batchllm.sizing import KernelChoice

MIN_TOKENS = 4  # with fewer, reading the weights takes the time, and the file's are no larger
_ALL_THREADS = _NO_OPERATION = -1


class Takeover:
    def __init__(self, code: bytes, choice: KernelChoice, threads: int) -> None:
        self._code, self._target = loaded(code), INSTRUCTION_SETS[choice.instructions]
        self._buffers = Buffers(threads)
        self._team = ctypes.addressof(self._buffers.team)
        self._weights = PackedWeights(self._code, choice, threads)
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self._look_at)
        self._watch = Watch(
            callback=ctypes.cast(self._callback, ctypes.c_void_p).value,
            attention=operation("FLASH_ATTN_EXT"),
            unary=operation("UNARY"),
            gelu=operation("GELU", unary=True),
            copy=operation("CPY"),
            product=operation("MUL_MAT") if choice.bits else _NO_OPERATION,
            expert_product=operation("MUL_MAT_ID") if choice.bits else _NO_OPERATION,
            min_tokens=MIN_TOKENS,
        )
        # A tensor gets a serial number when a node first reads it. That tells the next node whether
        # the buffers still hold what it needs, which an address could not: graphs share memory.
        self._serials = count(1)
        self._quantized: tuple[int, ...] = ()  # what the buffer for inputs holds
        self._listed: list[tuple[int, ...]] = [(), ()]  # and each of the two for cell lists
        self._older_lists = cycle((0, 1))
        self._delta_nets = LayerFinder()

    def attach(self, params: Any) -> None:
        """To the parameters of a context or a projector."""
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(self._code.watch)
        params.cb_eval_user_data = ctypes.addressof(self._watch)

    def set_threads(self, threads: int) -> None:
        self._buffers.set_threads(threads)

    @contextmanager
    def packing_everything(self) -> Iterator[None]:
        """For one small batch, so that packing counts as loading and not as a row's time."""
        self._watch.min_tokens = 0
        yield
        self._watch.min_tokens = MIN_TOKENS

    def _look_at(self, address: int) -> None:
        try:
            node = Tensor.from_address(address)
            if node.op == self._watch.attention:
                self._take_attention(node)
            elif node.op == self._watch.unary:
                self._take_gelu(node)
            elif node.op == self._watch.copy:
                self._take_delta_net(node)
            else:
                self._take_product(node)
        except BaseException as error:
            # ctypes would swallow the error, and the model would go on with wrong numbers.
            traceback.print_exc()
            if isinstance(error, MemoryError):
                print("out of memory", file=sys.stderr, flush=True)
            os.abort()

    def _serial(self, tensor: Tensor) -> int:
        tensor.extra = tensor.extra or next(self._serials)
        return int(tensor.extra)

    def _take(self, node: Tensor, kernel: int, operand: int = 0, prepares: bool = False) -> None:
        own = _parameters(node)
        own.function, own.tasks, own.team = kernel, _ALL_THREADS, self._team
        own.operand, own.prepares = operand, prepares
        node.op = operation("CUSTOM")

    def _take_delta_net(self, copy: Tensor) -> None:
        if not (layer := self._delta_nets.completed_by(copy)):
            return
        # The kernels write to the cache themselves, in place of the copies.
        layer.gather.src[CACHED] = layer.recurrence.src[CACHED] = layer.store_states.src[1]
        layer.concat.src[CACHED] = layer.store_inputs.src[1]
        layer.concat.src[CONVOLUTION_WEIGHTS] = layer.convolution.src[1]
        for each in (layer.store_idle, layer.store_states, layer.store_inputs):
            each.op = operation("NONE")
        moves = ctypes.addressof(self._buffers.state_moves)
        self._take(layer.gather, self._code.set_aside_states, moves)
        self._take(layer.recurrence, self._code.delta_net)
        self._take(layer.concat, self._code.convolve)
        self._take(layer.convolution, self._code.pass_on)

    def _take_gelu(self, node: Tensor) -> None:
        in_one_piece = is_contiguous(node.src[0]) and is_contiguous(ctypes.addressof(node))
        if node.type == F32 and node.ne[0] % ROTATION == 0 and in_one_piece:
            self._take(node, self._code.gelu)

    def _take_product(self, node: Tensor) -> None:
        inputs, is_mixture = node.source(1), node.op == self._watch.expert_product
        has_a_hint = node.op_params[1]  # at a shortcut, such as a Hadamard transform
        if has_a_hint or inputs.type != F32 or not is_contiguous(node.src[1]):
            return
        matrix = self._weights.matrix(node.src[0])
        if not matrix or (matrix.experts > 1 and not is_mixture):
            return
        rows = node.ne[1] * node.ne[2] * node.ne[3]
        if rows < matrix.min_inputs:
            return
        # Queries, keys and values have the same inputs, and so have a feed-forward's two halves.
        needed = (self._serial(inputs), node.src[2], matrix.group, matrix.bits)
        prepares, self._quantized = needed != self._quantized, needed
        if prepares:
            self._buffers.fit_product(matrix, rows, self._target)
        self._take(node, self._code.multiply, ctypes.addressof(matrix), prepares)

    def _take_attention(self, node: Tensor) -> None:
        scale, alibi, soft_cap = (ctypes.c_float * 3).from_buffer(node.op_params)
        if alibi or soft_cap or not _is_plain_attention(node):
            return
        queries, keys = node.source(QUERIES), node.source(KEYS)
        mask = node.source(MASK) if node.src[MASK] else None
        needed = (self._serial(mask or node), *queries.ne, *keys.ne)
        prepares = needed not in self._listed
        if prepares:
            replaced = next(self._older_lists)
            self._listed[replaced] = needed
            columns = mask.ne[0] if mask else keys.ne[1]
            self._buffers.fit_attention(queries, keys, columns, replaced)
        _parameters(node).scale = scale * math.log2(math.e)
        lists = self._buffers.cell_lists(self._listed.index(needed))
        self._take(node, self._code.attend, lists, prepares)


def _parameters(node: Tensor) -> Parameters:
    return Parameters.from_address(ctypes.addressof(node) + PARAMETERS)


def _is_plain_attention(node: Tensor) -> bool:
    """Over F16 cells that all tokens share, and under a mask that only hides some."""
    queries, keys, values = map(node.source, (QUERIES, KEYS, VALUES))
    width, slice_tokens, heads, slices = queries.ne
    if node.src[MASK]:
        mask = node.source(MASK)
        # A mask that an operation computes may also hold biases.
        if mask.op != operation("NONE") or mask.ne[1:] != [slice_tokens, 1, slices]:
            return False
    return bool(
        (queries.type, keys.type, values.type) == (F32, F16, F16)
        and keys.ne[:] == values.ne[:] == [width, keys.ne[1], keys.ne[2], 1]
        and width % 8 == 0
        and heads // keys.ne[2] < BLOCK_ROWS
        and (slices == 1 or node.src[MASK_CELLS])
    )
