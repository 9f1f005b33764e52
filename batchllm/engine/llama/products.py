"""Large matrix products through NumPy's BLAS, each thread on a share of the weights."""

import sys
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from batchllm.engine.llama.custom import MIN_INPUTS, WORTH_IT, CustomOperation, scratch, to_float
from batchllm.engine.llama.graph import F32, Product, Tensor, graph_context, operation
from batchllm.sizing import BLAS_PANEL

_PANEL_ROWS = 512  # of the weights, widened to F32 at a time
_MAX_RACE_INPUTS, _RACE_ROUNDS = 256, 3


@dataclass
class _Races:
    """By the number of inputs. BLAS copies the weights first, which only enough inputs repay."""

    loses_up_to: int = 0
    wins_from: int = sys.maxsize


class Products:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], _Races] = defaultdict(_Races)

    def consider(self, node: Tensor, threads: int) -> None:
        weights, inputs = node.source(0), node.source(1)
        if _suits(node, weights, inputs) and self._is_faster(weights, inputs.rows, threads):
            _MULTIPLY.take_over(node)

    def _is_faster(self, weights: Tensor, inputs: int, threads: int) -> bool:
        """Who wins depends on the CPU, the number format and the sizes, so the two race."""
        weight_rows = min(weights.rows, _PANEL_ROWS * threads)
        inputs = min(inputs - inputs % MIN_INPUTS, _MAX_RACE_INPUTS)
        known = self._known[weights.type, weights.ne[0], weight_rows, threads]
        if known.loses_up_to < inputs < known.wins_from:
            if _race(weights, weight_rows, inputs, threads):
                known.wins_from = inputs
            else:
                known.loses_up_to = inputs
        return inputs >= known.wins_from


def _race(weights: Tensor, weight_rows: int, inputs: int, threads: int) -> bool:
    with graph_context() as context:
        ours, theirs = (Product(context, weights, weight_rows, inputs) for _ in range(2))
        _MULTIPLY.take_over(ours.node)
        rounds = [(ours.seconds(threads), theirs.seconds(threads)) for _ in range(_RACE_ROUNDS)]
    return min(our for our, _ in rounds) < min(their for _, their in rounds) * WORTH_IT


def _suits(node: Tensor, weights: Tensor, inputs: Tensor) -> bool:
    return (
        inputs.rows >= MIN_INPUTS
        and not node.op_params[1]  # a hint at a shortcut, such as a Hadamard transform
        and inputs.type == F32
        and weights.op == operation("NONE")
        and weights.rows == weights.ne[1]
        and bool(weights.type == F32 or to_float(weights.type))
        and weights.ne[0] * 4 <= BLAS_PANEL
        and weights.is_in_plain_ram
        and inputs.is_contiguous
    )


def _multiply_share(node: Tensor, thread: int, threads: int) -> None:
    weights, inputs, outputs = node.source(0), node.source(1).floats(), node.floats()
    width, rows = weights.ne[:2]
    first, last = rows * thread // threads, rows * (thread + 1) // threads
    if weights.type == F32:
        np.matmul(inputs, weights.floats()[first:last].T, out=outputs[:, first:last])
        return
    buffer, widen = scratch(thread), to_float(weights.type)
    step = min(_PANEL_ROWS, len(buffer) // width)
    panel, target = buffer[: step * width].reshape(step, width), buffer.ctypes.data
    for start in range(first, last, step):
        count = min(step, last - start)
        widen(weights.data + start * weights.nb[1], target, count * width)
        np.matmul(inputs, panel[:count].T, out=outputs[:, start : start + count])


_MULTIPLY = CustomOperation(_multiply_share)
