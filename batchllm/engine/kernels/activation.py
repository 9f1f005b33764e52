"""GELU, which ggml looks up one number at a time. That is an eighth of an encoder's time."""

import numpy as np

from batchllm.engine.kernels.extension import pointer
from batchllm.engine.kernels.simd import load, power_of_two, smaller, splat, store
from batchllm.engine.kernels.structs import ROTATION
from batchllm.engine.kernels.teamwork import tensor_at

# Its usual approximation, x / (1 + e^-(a x + b x^3)), with the exponent in powers of two.
_LINEAR = np.float32(-2 * np.sqrt(2 / np.pi) * np.log2(np.e))
_CUBIC = np.float32(_LINEAR * 0.044715)
_LARGEST_EXPONENT = np.float32(60)


def gelu(address: int, thread: int, threads: int, _team: int) -> None:
    node = tensor_at(address)
    source, target = (
        pointer(tensor_at(node.src[0]).data, np.float32),
        pointer(node.data, np.float32),
    )
    vectors = node.ne[0] * node.ne[1] * node.ne[2] * node.ne[3] // ROTATION
    one = splat(np.float32(1), ROTATION)
    for number in range(vectors * thread // threads, vectors * (thread + 1) // threads):
        x = load(source + number * ROTATION, ROTATION)
        exponent = x * (splat(_LINEAR, ROTATION) + splat(_CUBIC, ROTATION) * x * x)
        capped = smaller(exponent, splat(_LARGEST_EXPONENT, ROTATION))
        store(target + number * ROTATION, x / (one + power_of_two(capped)))
