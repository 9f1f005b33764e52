"""llama.cpp shows every node to a callback before each batch. This one keeps most from Python."""

from typing import Any

from llvmlite import ir
from numba import types

from batchllm.engine.kernels.extension import I64, instruction, reader
from batchllm.engine.kernels.structs import Watch
from batchllm.engine.kernels.teamwork import tensor_at

_watch_at = reader(Watch)


@instruction(lambda *_: types.void)
def _call_back(builder: Any, function: Any, node: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64])
    builder.call(builder.inttoptr(function, kind.as_pointer()), [node])


def watch(address: int, _ask: int, settings: int) -> int:
    """Always answers 0, so that the graph is computed in one piece."""
    node, wanted = tensor_at(address), _watch_at(settings)
    is_product = node.op == wanted.product or node.op == wanted.expert_product
    rows = node.ne[1] * node.ne[2] * node.ne[3]
    is_gelu = node.op == wanted.unary and node.op_params[0] == wanted.gelu
    is_wanted = node.op == wanted.attention or node.op == wanted.copy or is_gelu
    if is_wanted or (is_product and rows >= wanted.min_tokens):
        _call_back(wanted.callback, address)
    return 0
