"""Attention over groups of tokens, held against ggml's own kernel."""

import time

import gguf
import numpy as np
import pytest
from in_process import answer_all, engine_for
from tiny_models import random_model

from batchllm.engine.attention_groups import group_tokens
from batchllm.engine.llama import attention, attention_race, library, products
from batchllm.engine.llama.model import quantize
from batchllm.records import Settings

PROMPTS = [
    f"Read this. {document * repeats} Question {'very ' * (number % 4)}{number}?"
    for document, repeats in (("the pump leaks. ", 1), ("the valve is hot. ", 5), ("no news. ", 2))
    for number in range(11)
]
SETTINGS = Settings(max_tokens=5, logprobs=0)


@pytest.fixture
def shares(monkeypatch):
    """Notes the shape of each node that we compute."""
    if library.has_accelerator():
        pytest.skip("this llama.cpp has a BLAS of its own")
    shapes, compute = [], attention.Attention.compute_share
    monkeypatch.setattr(products, "_race", lambda *_: False)
    monkeypatch.setattr(
        attention.Attention, "compute_share", lambda *a: shapes.append(a[0].shape) or compute(*a)
    )
    return shapes


def both_ways(monkeypatch, path, settings, **sizes):
    sizes = {"slots": 33, "cells": 4096, "batch": 100, "kv_type": "f16", **sizes}
    with monkeypatch.context() as patch:
        patch.setattr(attention_race, "plan_attention", lambda *_: None)
        by_ggml = answer_all(engine_for(path, settings, **sizes), PROMPTS)
    monkeypatch.setattr(attention_race, "WORTH_IT", np.inf)
    return answer_all(engine_for(path, settings, **sizes), PROMPTS), by_ggml


def assert_alike(ours, theirs, tolerance):
    compared = 0
    for our, their in zip(ours, theirs, strict=True):
        for first, second in zip(our.logprobs, their.logprobs, strict=False):
            assert first["logprob"] == pytest.approx(second["logprob"], abs=tolerance)
            compared += 1
            if first["token"] != second["token"]:  # a near tie, after which they part
                break
    assert compared > 4 * len(ours)


@pytest.mark.parametrize(("threads", "kv_type"), [(1, "f16"), (3, "f16"), (1, "f32")])
@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gemma3"])
def test_groups_agree_with_ggml(tmp_path, monkeypatch, shares, architecture, threads, kv_type):
    path = random_model(tmp_path / "model.gguf", architecture)
    assert_alike(*both_ways(monkeypatch, path, SETTINGS, threads=threads, kv_type=kv_type), 0.03)
    assert len(shares) >= 5


def test_a_real_model_with_grouped_heads_agrees_with_ggml(smol, tmp_path, monkeypatch, shares):
    quantize(smol, str(wide := tmp_path / "f32.gguf"), "F32", threads=2, widen=True)
    answers = both_ways(monkeypatch, wide, SETTINGS, threads=2, batch=512)
    wide.unlink()
    assert_alike(*answers, 0.03)
    assert {shape.queries_per_head for shape in shares} == {3}
    assert sum(shape.tokens == len(PROMPTS) for shape in shares) > 60  # one token a sequence


def test_embeddings_agree_with_ggml(minilm, monkeypatch, shares):
    ours, theirs = both_ways(monkeypatch, minilm, Settings(task="embed"), batch=256)
    cosines = [our.embedding @ their.embedding for our, their in zip(ours, theirs, strict=True)]
    assert min(cosines) > 0.9999 and shares


def test_a_row_that_computes_nan_takes_no_neighbour_with_it(tmp_path, monkeypatch, shares):
    path = random_model(tmp_path / "model.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["token_embd.weight"][ord("~")] = np.nan
    won = attention_race._Standing(ours_won=True, batches_left=1000)
    monkeypatch.setattr(attention_race, "_Standing", lambda: won)
    engine = engine_for(path, SETTINGS, slots=33, cells=4096, batch=512, kv_type="f16")
    answers = answer_all(engine, [p + "~" * (n == 7) for n, p in enumerate(PROMPTS)])
    assert [(n, a.cause) for n, a in enumerate(answers) if a.error] == [(7, "not a number")]


def test_a_quantized_cache_is_left_to_ggml(tiny, monkeypatch, shares):
    ours, theirs = both_ways(monkeypatch, tiny, SETTINGS, kv_type="q8_0")
    assert ours == theirs and not shares


def test_rows_too_long_for_the_scratch_space_are_left_to_ggml(tiny, monkeypatch, shares):
    monkeypatch.setattr(attention, "BLAS_PANEL", 4 * 64 * 10)  # ten cells
    ours, theirs = both_ways(monkeypatch, tiny, SETTINGS)
    assert ours == theirs and not shares


def test_the_slower_side_gets_only_the_races(smol, monkeypatch, shares):
    compute = attention.Attention.compute_share
    monkeypatch.setattr(
        attention.Attention, "compute_share", lambda *a: time.sleep(0.3) or compute(*a)
    )
    engine = engine_for(smol, Settings(max_tokens=1), batch=32, kv_type="f16")
    answer_all(engine, ["word " * 120])
    assert 2 <= len(shares) <= 6  # of 30 layers in five batches


@pytest.mark.parametrize("seed", range(30))
def test_groups_show_each_token_exactly_its_cells(seed):
    chance = np.random.default_rng(seed)
    rows, prefixes = [], chance.random((3, 300)) < 0.3
    for _ in range(chance.integers(1, 20)):
        seen = prefixes[chance.integers(3)].copy()
        for cell in chance.integers(300, size=chance.integers(1, 30)):
            seen[cell], seen[chance.integers(300)] = True, False
            rows.append(seen.copy())
    visible, most = np.array(rows), int(chance.integers(1, 40))
    shown = []
    for tokens, cells, bias in group_tokens(visible, lambda tokens, _: tokens <= most):
        assert tokens.start == len(shown) and len(set(cells)) == len(cells) and len(bias) <= most
        for row in bias:
            shown.append(np.zeros(300, bool))
            shown[-1][cells] = [True] * (len(cells) - len(row)) + list(row == 0)
    assert np.array_equal(shown, visible)


@pytest.mark.parametrize(("shared", "groups"), [(0, 8), (8000, 1)])
def test_sequences_are_grouped_only_if_they_share_enough(shared, groups):
    own = np.kron(np.eye(8), np.ones((2, 400))).astype(bool)
    visible = np.hstack([np.ones((16, shared), bool), own])
    assert len(group_tokens(visible, lambda *_: True)) == groups
