"""Our integer products on every instruction set that this CPU has, held against NumPy."""

import ctypes

import gguf
import numpy as np
import pytest
from ggml_graphs import WITH_PRODUCTS, Format, Graph, needs_products

from batchllm.engine.kernels.structs import Tensor
from batchllm.engine.llama.library import ggml

pytestmark = needs_products
every_set = pytest.mark.parametrize("instructions", WITH_PRODUCTS)


def allowed_error(instructions, bits):
    """Rounding to steps of about 3 / 127 standard deviations, on both sides."""
    return 0.001 if bits == 16 else 0.011 if "VNNI" in instructions else 0.017


def error(found, expected):
    return np.linalg.norm(found.reshape(expected.shape) - expected) / np.linalg.norm(expected)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product(graph, weights, inputs):
    left = graph.weights(weights, Format.F32, weights.shape)
    return graph.compute(graph.node("ggml_mul_mat", left, graph.tensor(inputs)))[0]


@every_set
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_format(instructions, bits, seed):
    chance = np.random.default_rng(seed)
    width = [64, 128, 576, 896, 1536, 4096 + 4608][seed % 6]
    rows, tokens, threads = (int(chance.integers(*span)) for span in ((1, 300), (12, 70), (1, 5)))
    kind = Format[["F32", "F16", "BF16", "Q8_0", "Q5_0", "Q4_0", "MXFP4"][seed % 7]]
    stored, inputs = gguf.quantize(normal(seed, rows, width), kind), normal(99, tokens, width)
    graph = Graph(instructions, bits, threads)
    weights = graph.weights(stored, kind, (rows, width))
    (found,) = graph.compute(graph.node("ggml_mul_mat", weights, graph.tensor(inputs)))
    assert error(found, inputs @ gguf.dequantize(stored, kind).T) < allowed_error(
        instructions, bits
    )


@every_set
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("kind", ["outliers", "constant", "huge", "tiny"])
def test_awkward_inputs_keep_their_precision(instructions, bits, kind):
    weights, inputs = normal(1, 200, 768), normal(2, 20, 768)
    if kind == "outliers":
        inputs[:, [5, 300]] *= 1000
    elif kind == "constant":
        weights, inputs = np.ones_like(weights), np.ones_like(inputs)
    else:
        inputs *= 1e12 if kind == "huge" else 1e-12
    found = product(Graph(instructions, bits), weights, inputs)
    assert error(found, inputs.astype(float) @ weights.T) < allowed_error(instructions, bits)


@every_set
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(instructions):
    weights, inputs = normal(1, 130, 2304), normal(2, 41, 2304)
    alone = product(Graph(instructions), weights, inputs[7:11])
    inputs[6, 2000], inputs[11, 3], inputs[12] = np.nan, np.inf, 0
    together = product(Graph(instructions, threads=3), weights, inputs)[0, 0]
    assert np.array_equal(together[7:11], alone[0, 0])
    assert np.isnan(together[6]).all() and not np.isfinite(together[11]).any()
    assert not together[12].any()


@every_set
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("input_rows", [1, 2, 4])
def test_each_token_gets_its_own_experts(instructions, threads, input_rows):
    weights, inputs = normal(1, 5, 70, 128), normal(2, 33, input_rows, 128)
    chance = np.random.default_rng(3)
    chosen = np.array([chance.choice([-1, 0, 1, 3, 4], 4, False) for _ in range(33)], np.int32)
    graph = Graph(instructions, 8, threads)
    sources = (
        graph.weights(weights, Format.F32, weights.shape),
        *map(graph.tensor, (inputs, chosen)),
    )
    (found,) = graph.compute(graph.node("ggml_mul_mat_id", *sources))
    repeated = np.tile(inputs, (1, 4 // input_rows, 1))
    expected = (weights[chosen] @ repeated[..., None])[..., 0] * (chosen >= 0)[..., None]
    assert error(found, expected) < allowed_error(instructions, 8)


def test_products_in_a_row_use_the_right_inputs():
    weights, inputs = normal(1, 2, 64, 128), normal(2, 2, 9, 128)
    graph = Graph(WITH_PRODUCTS[0], 16, 2)
    lefts = [graph.weights(each, Format.F32, each.shape) for each in weights]
    rights = [graph.tensor(each) for each in inputs]
    pairs = [(0, 0), (1, 0), (0, 1), (1, 0), (1, 1)]
    found = graph.compute(*(graph.node("ggml_mul_mat", lefts[w], rights[i]) for w, i in pairs))
    assert all(
        error(f, inputs[i] @ weights[w].T) < 0.001 for f, (w, i) in zip(found, pairs, strict=True)
    )


def test_other_products_are_left_to_ggml():
    graph = Graph(WITH_PRODUCTS[0])
    assert product(graph, normal(1, 8, 96), normal(2, 8, 96)) is None  # no whole rotations
    assert product(graph, normal(1, 2, 8, 64), normal(2, 2, 8, 64)) is None  # a matrix a head
    weights = graph.weights(normal(1, 8, 64), Format.F32, (8, 64))
    buffer = Tensor.from_address(weights).buffer
    ggml("ggml_backend_buffer_set_usage", None, ctypes.c_void_p, ctypes.c_int)(buffer, 2)
    changing = graph.node("ggml_mul_mat", weights, graph.tensor(normal(2, 8, 64)))
    assert graph.compute(changing) == [None]


def test_the_tensor_layout_is_the_librarys():
    address, pointer = Graph(WITH_PRODUCTS[0]).tensor(normal(0, 3, 5)), ctypes.c_void_p
    tensor = Tensor.from_address(address)
    assert ggml("ggml_get_data", pointer, pointer)(address) == tensor.data
    assert ggml("ggml_get_name", pointer, pointer)(address) == address + Tensor.name.offset
    assert (tensor.ne[:], tensor.nb[:], tensor.extra) == ([5, 3, 1, 1], [4, 20, 60, 60], 0)
    # Its overhead is an object's header of 32 bytes and the tensor, which ends in 8 of padding.
    assert ggml("ggml_tensor_overhead", ctypes.c_size_t)() == 32 + ctypes.sizeof(Tensor) + 8
