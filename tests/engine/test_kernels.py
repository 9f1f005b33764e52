"""Whole models under our kernels, held against ggml's."""

import gguf
import numpy as np
import pytest
from ggml_graphs import RUNNABLE, WITH_PRODUCTS, Graph, needs_products
from in_process import answer_all, engine_for
from tiny_models import random_model

from batchllm.engine.llama.model import quantize
from batchllm.engine.llama.takeover import Takeover
from batchllm.records import Settings
from batchllm.sizing import KernelChoice

pytestmark = needs_products
PROMPTS = [
    f"Read this. {document * repeats} Question {'very ' * (number % 4)}{number}?"
    for document, repeats in (("the pump leaks. ", 1), ("the valve is hot. ", 5), ("no news. ", 2))
    for number in range(11)
]
SETTINGS = Settings(max_tokens=5, logprobs=0)
SIZES = {"slots": 33, "cells": 4096, "batch": 100, "kv_type": "f16"}


@pytest.fixture
def taken(monkeypatch):
    """The names of the kernels that get a node."""
    names, take = set(), Takeover._take

    def noting(self, node, kernel, *others):
        names.add(next(name for name, address in vars(self._code).items() if address == kernel))
        take(self, node, kernel, *others)

    monkeypatch.setattr(Takeover, "_take", noting)
    return names


def answers(path, bits=None, settings=SETTINGS, prompts=PROMPTS, **sizes):
    kernels = None if bits is None else KernelChoice(WITH_PRODUCTS[0], bits, bits)
    return answer_all(engine_for(path, settings, kernels=kernels, **SIZES | sizes), prompts)


def differences(ours, theirs):
    found = []
    for our, their in zip(ours, theirs, strict=True):
        for first, second in zip(our.logprobs, their.logprobs, strict=False):
            found.append(abs(first["logprob"] - second["logprob"]))
            if first["token"] != second["token"]:  # a near tie, after which they part
                break
    assert len(found) > 3 * len(ours)
    return np.array(found)


@pytest.mark.parametrize(("threads", "bits"), [(1, 16), (3, 16), (2, 0)])
@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gemma3", "qwen3moe"])
def test_each_architecture_agrees_with_ggml(tmp_path, taken, architecture, threads, bits):
    path = random_model(tmp_path / "model.gguf", architecture)
    assert differences(answers(path, bits, threads=threads), answers(path)).max() < 0.05
    assert taken == ({"attend", "multiply"} if bits else {"attend"})


@pytest.mark.parametrize("instructions", RUNNABLE)
@pytest.mark.parametrize(("threads", "slots"), [(1, 33), (3, 7)])
def test_a_delta_net_agrees_with_ggml(tmp_path, taken, instructions, threads, slots):
    """Uneven answers, so that states are shared, change places and make way for others."""
    path = random_model(tmp_path / "model.gguf", "qwen35")
    settings = Settings(max_tokens=12, logprobs=0, stop=("e", "k", "t"))
    sizes = {"threads": threads, "slots": slots, "kv_type": "f32"}
    engine = engine_for(path, settings, kernels=KernelChoice(instructions), **SIZES | sizes)
    ours = answer_all(engine, PROMPTS)
    assert len({answer.output_tokens for answer in ours}) > 3
    assert differences(ours, answers(path, None, settings, **sizes)).max() < 1e-3
    assert taken == {"attend", "set_aside_states", "delta_net", "convolve", "pass_on"}


@pytest.mark.slow
def test_a_real_model_stays_as_close_to_f32_as_under_ggml(smol, tmp_path, taken):
    quantize(smol, str(wide := tmp_path / "f32.gguf"), "F32", threads=2, widen=True)
    reference = answers(wide, threads=2, batch=512)
    wide.unlink()
    by_bits = {bits: answers(smol, bits, threads=2, batch=512) for bits in (None, 8, 16)}
    means = {bits: differences(found, reference).mean() for bits, found in by_bits.items()}
    # Without VNNI, the planner gives this file 16 bits.
    assert means[16] < means[None] / 3 and (
        means[8] < 1.5 * means[None] or "VNNI" not in WITH_PRODUCTS[0]
    )
    assert answers(smol, 8, threads=1, batch=512) == by_bits[8]


def test_embeddings_agree_with_ggml(minilm, taken):
    bits, embed = 8 if "VNNI" in WITH_PRODUCTS[0] else 16, Settings(task="embed")
    ours, theirs = (answers(minilm, each, embed, batch=256) for each in (bits, None))
    cosines = [our.embedding @ their.embedding for our, their in zip(ours, theirs, strict=True)]
    assert min(cosines) > 0.9995 and taken == {"attend", "multiply", "gelu"}


@pytest.mark.parametrize("instructions", RUNNABLE)
def test_gelu_follows_its_formula(instructions):
    x = np.array([*np.linspace(-12, 12, 636), -1e15, 1e15, 0, np.nan], np.float32).reshape(5, 128)
    graph = Graph(instructions, threads=3)
    (found,) = graph.compute(graph.node("ggml_gelu", graph.tensor(x)))
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype(float) ** 3)))
    np.testing.assert_allclose(found[0, 0], expected, rtol=1e-4, atol=1e-3)


def test_a_row_that_computes_nan_takes_no_neighbour_with_it(tmp_path):
    path = random_model(tmp_path / "model.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["token_embd.weight"][ord("~")] = np.nan
    found = answers(path, 8, prompts=[p + "~" * (n == 7) for n, p in enumerate(PROMPTS)], batch=512)
    assert [(n, a.cause) for n, a in enumerate(found) if a.error] == [(7, "not a number")]


def test_a_quantized_cache_is_left_to_ggml(tiny, taken):
    assert answers(tiny, 0, kv_type="q8_0") == answers(tiny, kv_type="q8_0") and not taken


def test_lent_cores_change_no_answer(tiny):
    engine = engine_for(tiny, SETTINGS, kernels=KernelChoice(WITH_PRODUCTS[0], 8, 8), **SIZES)
    engine.context.set_threads(4)
    assert answer_all(engine, PROMPTS) == answers(tiny, 8)
