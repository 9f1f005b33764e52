"""What ggml knows about the tensors and operations of its graphs."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count
from typing import Any

from batchllm.engine.kernels.structs import Tensor
from batchllm.engine.llama import library
from batchllm.engine.llama.library import ggml

F32, F16 = 0, 1
_USAGE_WEIGHTS = 1


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def traits(kind: int) -> TypeTraits:
    return TypeTraits.from_address(ggml("ggml_get_type_traits", c_void_p, c_int)(kind))


@cache
def to_float(kind: int) -> Any:
    """The function that widens numbers of a ggml type to F32: source, target and count."""
    if kind == F32:
        return lambda source, target, count: ctypes.memmove(target, source, 4 * count)
    # The general converter for F16 uses no vector instructions. Portable builds hide this one.
    if kind == F16 and library.has_function("ggml_cpu_fp16_to_fp32"):
        return ggml("ggml_cpu_fp16_to_fp32", None, c_void_p, c_void_p, c_int64)
    return traits(kind).to_float


@cache
def operation(name: str, unary: bool = False) -> int:
    name_of = ggml("ggml_unary_op_name" if unary else "ggml_op_name", c_char_p, c_int)
    return next(number for number in count() if name_of(number) == name.encode())


def is_contiguous(address: int) -> bool:
    return bool(ggml("ggml_is_contiguous", c_bool, c_void_p)(address))


def is_plain_weights(tensor: Tensor) -> bool:
    """It never changes, and is neither on a card nor rearranged for one of ggml's kernels."""
    return (
        tensor.op == operation("NONE")
        and ggml("ggml_backend_buffer_get_usage", c_int, c_void_p)(tensor.buffer) == _USAGE_WEIGHTS
        and ggml("ggml_backend_buffer_is_host", c_bool, c_void_p)(tensor.buffer)
        and is_contiguous(ctypes.addressof(tensor))
    )
