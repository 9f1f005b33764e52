"""Finds the nodes of a gated delta net layer in a graph, by the copies into its cache."""

from typing import NamedTuple

from batchllm.engine.kernels.structs import CHANNELS, DECAYS, STATE_SIZE, STATES, VALUES, Tensor
from batchllm.engine.llama.graph import F32, operation


class Layer(NamedTuple):
    gather: Tensor  # the states, from the cache
    store_idle: Tensor  # those of sequences that only change places, back to the cache
    recurrence: Tensor
    store_states: Tensor
    concat: Tensor  # the last three inputs, and the new ones
    store_inputs: Tensor
    convolution: Tensor


class LayerFinder:
    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}  # by the address of the node that they copy from

    def completed_by(self, copy: Tensor) -> Layer | None:
        """Takes a graph's copies in order. A layer's last is that of its new states."""
        if not (address := copy.source(0).view_src):
            return None
        recurrence = Tensor.from_address(address)
        if recurrence.op != operation("GATED_DELTA_NET"):
            self._copies[address] = copy
            return None
        copies, self._copies = self._copies, {}
        gather, activation = (recurrence.source(n).view_src for n in (STATES, VALUES))
        if not (_is(gather, "GET_ROWS") and _is(activation, "UNARY")):
            return None
        convolution = Tensor.from_address(activation).source(0)
        concat = convolution.src[0]
        if convolution.op != operation("SSM_CONV") or not {gather, concat} <= copies.keys():
            return None
        layer = Layer(
            gather=Tensor.from_address(gather),
            store_idle=copies[gather],
            recurrence=recurrence,
            store_states=copy,
            concat=Tensor.from_address(concat),
            store_inputs=copies[concat],
            convolution=convolution,
        )
        return layer if _suits_the_kernels(layer) else None


def _is(address: int, name: str) -> bool:
    return bool(address) and Tensor.from_address(address).op == operation(name)


def _suits_the_kernels(layer: Layer) -> bool:
    """As in Qwen3.5 and Qwen3-Next: F32 states, one decay a head, and four taps."""
    recurrence, concat = layer.recurrence, layer.concat
    if concat.op != operation("CONCAT"):
        return False
    past, inputs = concat.source(0), concat.source(1)
    tensors = (layer.store_states, layer.store_inputs, inputs, layer.convolution.source(1))
    return bool(
        all(tensor.type == F32 for tensor in tensors)
        and recurrence.source(VALUES).ne[0] == STATE_SIZE
        and recurrence.source(DECAYS).ne[0] == 1
        and past.ne[0] == 3
        and inputs.nb[1] == 4  # a token's channels lie side by side
        and inputs.ne[1] % CHANNELS == 0
    )
