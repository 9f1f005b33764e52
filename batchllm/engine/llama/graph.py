"""ggml's tensors, and a stopwatch for one operation on the CPU."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchllm.engine.llama.library import DEVICE_CPU, ggml

F32, F16 = 0, 1
_GRAPH_BYTES = 1 << 20
_MEMORY = ctypes.c_char * (1 << 40)  # one type for all sizes, as ctypes keeps each that it makes


class Tensor(ctypes.Structure):
    """The start of `struct ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),  # lengths, innermost first
        ("nb", c_size_t * 4),  # strides in bytes
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )

    def source(self, index: int) -> Tensor:
        return Tensor.from_address(self.src[index])

    @property
    def rows(self) -> int:
        return int(self.ne[1] * self.ne[2] * self.ne[3])

    @property
    def is_contiguous(self) -> bool:
        return bool(ggml("ggml_is_contiguous", c_bool, c_void_p)(ctypes.addressof(self)))

    @property
    def is_in_plain_ram(self) -> bool:
        """Not on a card, and not rearranged for one of ggml's kernels."""
        return bool(ggml("ggml_backend_buffer_is_host", c_bool, c_void_p)(self.buffer))

    def floats(self) -> NDArray[np.float32]:
        """The values of a contiguous F32 tensor, in place."""
        return self.array(np.float32, (self.rows, self.ne[0]))

    def array(
        self, kind: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> NDArray[Any]:
        memory: Any = _MEMORY.from_address(self.data)
        return np.ndarray(shape, kind, memory, strides=strides)


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@cache
def operation(name: str) -> int:
    name_of = ggml("ggml_op_name", c_char_p, c_int)
    return next(number for number in count() if name_of(number) == name.encode())


@cache
def _cpu() -> tuple[int, Any]:
    """A back end of our own, and the function that sets its threads."""
    device = ggml("ggml_backend_dev_by_type", c_void_p, c_int)(DEVICE_CPU)
    registry = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
    find = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    setter = ctypes.CFUNCTYPE(None, c_void_p, c_int)(find(registry, b"ggml_backend_set_n_threads"))
    return ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device, None), setter


class Product:
    """A graph that multiplies the first rows of some weights with made-up inputs."""

    def __init__(self, context: int, weights: Tensor, weight_rows: int, inputs: int) -> None:
        matrix = ggml("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
        multiply = ggml("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
        width = weights.ne[0]
        left, right = (
            matrix(context, weights.type, width, weight_rows),
            matrix(context, F32, width, inputs),
        )
        self.node = Tensor.from_address(multiply(context, left, right))
        self._inputs = np.ones((inputs, width), np.float32)
        self._outputs = np.ones((inputs, weight_rows), np.float32)
        self.node.source(0).data = weights.data
        self.node.source(1).data = self._inputs.ctypes.data
        self.node.data = self._outputs.ctypes.data
        self._graph = ggml("ggml_new_graph", c_void_p, c_void_p)(context)
        expand = ggml("ggml_build_forward_expand", None, c_void_p, c_void_p)
        expand(self._graph, ctypes.addressof(self.node))

    def seconds(self, threads: int) -> float:
        backend, set_threads = _cpu()
        set_threads(backend, threads)
        compute = ggml("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)
        started = time.perf_counter()
        compute(backend, self._graph)
        return time.perf_counter() - started


@contextmanager
def graph_context() -> Iterator[int]:
    context = ggml("ggml_init", c_void_p, _InitParams)(_InitParams(_GRAPH_BYTES, None, True))
    try:
        yield context
    finally:
        ggml("ggml_free", None, c_void_p)(context)
