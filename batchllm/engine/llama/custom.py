"""Python functions as operations in ggml's graph, which its own threads then run."""

import ctypes
import os
import traceback
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from batchllm.engine.llama import library
from batchllm.engine.llama.graph import F16, Tensor, operation
from batchllm.engine.llama.library import ggml
from batchllm.sizing import BLAS_PANEL

MIN_INPUTS = 16  # with fewer tokens, reading memory takes the time, and not the arithmetic
WORTH_IT = 0.95  # of ggml's time
_ALL_THREADS = -1
_OWN_PARAMS, _SAVED_PARAMS, _SAVED_OPERATION = slice(0, 6), slice(8, 14), 14

_ToFloat = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_Function = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_int, c_void_p)


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", _ToFloat),
    )


class _CustomParams(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("tasks", c_int), ("user_data", c_void_p))


class CustomOperation:
    def __init__(self, compute_share: Callable[[Tensor, int, int], None]) -> None:
        """`compute_share` gets the node, its thread's number and the number of threads."""

        def guarded(address: int, thread: int, threads: int, _user_data: Any) -> None:
            try:
                compute_share(Tensor.from_address(address), thread, threads)
            except BaseException:
                abort()

        self._function = _Function(guarded)
        self._address = ctypes.cast(self._function, c_void_p).value

    def take_over(self, node: Tensor) -> None:
        saved = node.op_params
        saved[_SAVED_PARAMS], saved[_SAVED_OPERATION] = saved[_OWN_PARAMS], node.op
        params = _CustomParams.from_buffer(node.op_params)
        params.function, params.tasks, params.user_data = self._address, _ALL_THREADS, None
        node.op = operation("CUSTOM")

    def hand_back(self, node: Tensor) -> None:
        """Undo `take_over` for a custom node, if it is this operation's."""
        if _CustomParams.from_buffer(node.op_params).function == self._address:
            saved = node.op_params
            saved[_OWN_PARAMS], node.op = saved[_SAVED_PARAMS], saved[_SAVED_OPERATION]


def abort() -> NoReturn:
    """ctypes would swallow a callback's error, and the model would go on with wrong numbers."""
    traceback.print_exc()
    os.abort()


@cache
def to_float(kind: int) -> Any:
    """The function that widens numbers of a ggml type to F32: source, target and count."""
    # The general converter for F16 uses no vector instructions. Portable builds hide this one.
    if kind == F16 and library.has_function("ggml_cpu_fp16_to_fp32"):
        return ggml("ggml_cpu_fp16_to_fp32", None, c_void_p, c_void_p, c_int64)
    return _TypeTraits.from_address(ggml("ggml_get_type_traits", c_void_p, c_int)(kind)).to_float


@cache
def scratch(_thread: int) -> NDArray[np.float32]:
    return np.empty(BLAS_PANEL // 4, np.float32)
