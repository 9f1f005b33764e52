"""Teaches Numba about vectors, raw pointers and C structs, and holds the compiler's target."""

import operator
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from batchllm.instructions import INSTRUCTION_SETS

# Only the compiler's process imports this, and its first argument names the instruction set.
TARGET = INSTRUCTION_SETS[sys.argv[1]]
OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocations
LINE = 64  # bytes that the caches move at once
I32, I64 = ir.IntType(32), ir.IntType(64)

Pointer: TypeAlias = Any
Record: TypeAlias = Any
Vector: TypeAlias = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function for use in other kernels."""
    compiled = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
    return cast(_Function, compiled(function))


def instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that writes LLVM code callable in kernels.

    `result` maps the arguments' types to the result's. The function's first argument is LLVM's
    builder, with the result's type as `builder.result` and the arguments' as `builder.kinds`.
    """

    def decorate(write: Callable[..., Any]) -> Any:
        @wraps(write)
        def define(_context: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                builder.result = context.get_value_type(signature.return_type)
                builder.kinds = kinds
                return write(builder, *values) or context.get_dummy_value()

            return result(*kinds)(*kinds), generate

        return intrinsic(prefer_literal=True)(define)

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own functions, or the C library's."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


class VectorType(types.Type):  # type: ignore[misc]
    """LLVM splits a vector that is longer than a register into several."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{lanes} x {dtype}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _define(symbol: Any, left: Any, right: Any, write: Callable[..., Any]) -> None:
    """Give an operator a meaning for these kinds of type. The result is like the left side."""

    def result(first: Any, second: Any) -> Any:
        return first if isinstance(first, left) and isinstance(second, right) else None

    type_callable(symbol)(lambda _context: result)
    lower_builtin(symbol, left, right)(lambda _c, builder, _s, values: write(builder, *values))


def _lane_by_lane(name: str) -> Callable[..., Any]:
    # "contract" lets a product and a sum become one instruction. Unlike "fast", it keeps NaN.
    return lambda builder, first, second: getattr(builder, name)(first, second, flags=["contract"])


_define(operator.add, VectorType, VectorType, _lane_by_lane("fadd"))
_define(operator.iadd, VectorType, VectorType, _lane_by_lane("fadd"))
_define(operator.sub, VectorType, VectorType, _lane_by_lane("fsub"))
_define(operator.mul, VectorType, VectorType, _lane_by_lane("fmul"))
_define(operator.truediv, VectorType, VectorType, _lane_by_lane("fdiv"))
# As in C, adding to a pointer counts in its elements.
_define(operator.add, types.CPointer, types.Integer, lambda builder, at, n: builder.gep(at, [n]))


@instruction(lambda _, dtype: types.CPointer(dtype.instance_type))
def pointer(builder: Any, address: Any, _dtype: Any) -> Any:
    """To numbers of a NumPy type, from an integer or another pointer."""
    is_pointer = isinstance(address.type, ir.PointerType)
    return (builder.bitcast if is_pointer else builder.inttoptr)(address, builder.result)


@instruction(lambda dtype, _: types.CPointer(dtype.instance_type))
def stack(builder: Any, _dtype: Any, _count: Any) -> Any:
    """A small array of constant size, which LLVM may keep in registers."""
    with builder.goto_entry_block():
        array = builder.alloca(ir.ArrayType(builder.result.pointee, builder.kinds[1].literal_value))
    array.align = LINE
    return builder.bitcast(array, builder.result)


def reader(structure: Any) -> Any:
    """A function from an address to the ctypes structure that lies there."""
    record = from_dtype(np.dtype(structure))
    return instruction(lambda _: record)(lambda builder, at: builder.inttoptr(at, builder.result))
