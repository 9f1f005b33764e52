"""Matrix products through NumPy's BLAS, held against ggml's own kernels."""

import ctypes

import gguf
import numpy as np
import pytest
from in_process import answer_all, engine_for

from batchllm.engine.llama import context, library, products
from batchllm.engine.llama.graph import Product, Tensor, graph_context
from batchllm.engine.llama.model import quantize
from batchllm.records import Settings

PROMPTS = [f"Count from {start} to {start + 9}, and explain each step." for start in range(20)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_0"])
def test_a_product_is_right_in_every_format(kind, threads):
    library.start()
    chance, kind = np.random.default_rng(1), gguf.GGMLQuantizationType[kind]
    stored = gguf.quantize(chance.standard_normal((1601, 96), np.float32), kind)  # uneven shares
    weights = Tensor(type=kind, ne=(96, 1601, 1, 1), data=stored.ctypes.data)
    with graph_context() as arena:
        product = Product(arena, weights, 1601, 37)
        inputs = product.node.source(1).floats()
        inputs[:] = chance.standard_normal(inputs.shape)
        products._MULTIPLY.take_over(product.node)
        product.seconds(threads)
        expected = inputs @ gguf.dequantize(stored, kind).T
        np.testing.assert_allclose(product.node.floats(), expected, atol=1e-3)


def test_the_tensor_layout_is_the_librarys():
    with graph_context() as arena:
        node = Product(arena, Tensor(ne=(8, 4, 1, 1)), 4, 2).node
        pointer, address = ctypes.c_void_p, ctypes.addressof(node)
        assert library.ggml("ggml_get_data", pointer, pointer)(address) == node.data
        assert library.ggml("ggml_op_desc", ctypes.c_char_p, pointer)(address) == b"MUL_MAT"
        products._MULTIPLY.take_over(node)
        assert library.ggml("ggml_op_desc", ctypes.c_char_p, pointer)(address) == b"CUSTOM"
        products._MULTIPLY.hand_back(node)
        assert library.ggml("ggml_op_desc", ctypes.c_char_p, pointer)(address) == b"MUL_MAT"
        assert not any(node.op_params[:6])


def test_the_real_model_answers_as_its_weights_do_in_f32(smol, monkeypatch, tmp_path):
    if library.has_accelerator():
        pytest.skip("this llama.cpp has a BLAS of its own")
    shares, scratch = [], products.scratch
    monkeypatch.setattr(products, "scratch", lambda thread: shares.append(1) or scratch(thread))
    monkeypatch.setattr(products, "MIN_INPUTS", 1)
    monkeypatch.setattr(context, "MIN_INPUTS", 1)

    def first_tokens(path, blas_wins):
        monkeypatch.setattr(products, "_race", lambda *_: blas_wins)
        engine = engine_for(path, Settings(max_tokens=1, logprobs=0), slots=20, batch=128)
        return [answer.logprobs[0]["logprob"] for answer in answer_all(engine, PROMPTS)]

    # At Q8_0, ggml rounds the inputs of each product as well, so it is no reference.
    quantize(smol, str(wide := tmp_path / "f32.gguf"), "F32", threads=2, widen=True)
    by_ggml = first_tokens(wide, False)
    wide.unlink()
    assert not shares
    assert first_tokens(smol, True) == pytest.approx(by_ggml, abs=0.02)
    assert len(shares) > 200


def test_a_size_is_raced_only_while_earlier_races_leave_it_open(monkeypatch):
    raced = []
    monkeypatch.setattr(
        products, "_race", lambda _w, _r, size, _t: raced.append(size) or size >= 96
    )
    chooser, weights = products.Products(), Tensor(ne=(64, 64, 1, 1))
    sizes = [130, 500, 70, 20, 100, 128, 64]
    assert [chooser._is_faster(weights, size, 1) for size in sizes] == [s >= 96 for s in sizes]
    assert raced == [128, 64, 96]
