"""Our attention on every instruction set that this CPU has, held against NumPy."""

from ctypes import c_void_p

import numpy as np
import pytest
from ggml_graphs import RUNNABLE, Graph

from batchllm.engine.llama.library import ggml

every_set = pytest.mark.parametrize("instructions", RUNNABLE)


def random_mask(chance, tokens, cells):
    """Runs of tokens that see a shared prefix, and more and more cells of their own."""
    rows, prefixes = [], chance.random((2, cells)) < chance.choice([0, 0.3, 0.9])
    while len(rows) < tokens:
        seen = prefixes[chance.integers(2)].copy()
        for cell in chance.integers(cells, size=chance.choice([1, 3, 40])):
            seen[cell] = True
            rows.append(seen.copy())
    return np.array(rows[:tokens])


def random_heads(chance, tokens, cells, width=64, kv_heads=2, per_head=3):
    queries = 3 * chance.standard_normal((kv_heads * per_head, tokens, width), np.float32)
    return queries, *chance.standard_normal((2, kv_heads, cells, width)).astype(np.float16)


def by_numpy(queries, keys, values, visible, sinks=None):
    keys, values = (np.repeat(x.astype(float), len(queries) // len(x), 0) for x in (keys, values))
    weights = np.exp(queries @ keys.transpose(0, 2, 1) / 8) * visible
    totals = weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / totals @ values).transpose(1, 0, 2)


def mask_of(graph, visible):
    return graph.tensor(np.where(visible, 0, -np.inf).astype(np.float16))


def attention(graph, heads, mask, soft_cap=0.0):
    return graph.node("ggml_flash_attn_ext", *map(graph.tensor, heads), mask, 1 / 8, 0.0, soft_cap)


@every_set
@pytest.mark.parametrize("seed", range(42))
def test_any_shape_and_mask(instructions, seed):
    chance = np.random.default_rng(seed)
    tokens, cells, threads = (int(chance.integers(1, most)) for most in (150, 400, 5))
    width, per_head = [32, 64, 72, 80, 128, 256][seed % 6], [1, 2, 3, 4, 7, 16, 48][seed % 7]
    heads = random_heads(chance, tokens, cells, width, 1 + seed % 2, per_head)
    graph = Graph(instructions, threads=threads)
    visible = random_mask(chance, tokens, cells) if seed % 5 else True
    node = attention(graph, heads, mask_of(graph, visible) if seed % 5 else None)
    sinks = None if seed % 4 else 3 * chance.standard_normal(len(heads[0]), np.float32)
    if sinks is not None:
        ggml("ggml_flash_attn_ext_add_sinks", None, c_void_p, c_void_p)(node, graph.tensor(sinks))
    (found,) = graph.compute(node)
    np.testing.assert_allclose(found[0], by_numpy(*heads, visible, sinks), atol=1e-4)


@every_set
@pytest.mark.parametrize("slice_tokens", [1, 5])
def test_slices_with_lists_of_their_cells(instructions, slice_tokens):
    chance, slices = np.random.default_rng(0), 30
    queries, keys, values = random_heads(chance, slices * slice_tokens, 500)
    lists = np.array([[*range(40), *40 + chance.choice(460, 24, False)] for _ in range(slices)])
    lists[::2, -7:] = -1
    shown = (chance.random((slices, 1, slice_tokens, 64)) < 0.9) & (lists >= 0)[:, None, None]
    visible = np.zeros((slices * slice_tokens, 500), bool)
    for token, row in enumerate(shown.reshape(-1, 64)):
        visible[token, lists[token // slice_tokens][row]] = True
    graph = Graph(instructions, threads=2)
    by_slice = queries.reshape(6, slices, slice_tokens, 64).transpose(1, 0, 2, 3)
    sources = [*map(graph.tensor, (by_slice, keys, values)), mask_of(graph, shown)]
    sources.append(graph.tensor(lists.astype(np.int32)))
    (found,) = graph.compute(graph.node("ggml_flash_attn_ext_rows", *sources, 1 / 8, 0.0, 0.0))
    expected = by_numpy(queries, keys, values, visible)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)


@every_set
@pytest.mark.parametrize("viewers", [1, 15])
@pytest.mark.parametrize(("cache", "number"), [(1, np.nan), (2, np.nan), (2, np.inf)])
def test_a_broken_cell_reaches_only_the_tokens_that_see_it(instructions, viewers, cache, number):
    heads, visible = random_heads(np.random.default_rng(0), 21, 60), np.ones((21, 60), bool)
    visible[viewers:, 50] = False
    expected = by_numpy(*heads, visible)
    heads[cache][:, 50, 9] = number
    graph = Graph(instructions)
    ((found,),) = graph.compute(attention(graph, heads, mask_of(graph, visible)))
    assert not np.isfinite(found[:viewers]).all(axis=2).any()
    np.testing.assert_allclose(found[viewers:], expected[viewers:], atol=1e-4)


@every_set
def test_layers_keep_to_their_own_masks(instructions):
    chance, graph = np.random.default_rng(0), Graph(instructions, threads=2)
    heads, visible = random_heads(chance, 50, 90), [random_mask(chance, 50, 90) for _ in range(3)]
    masks, order = [mask_of(graph, each) for each in visible], [0, 0, 1, 0, 1, 2, 0, 1, 2, 2]
    results = graph.compute(*(attention(graph, heads, masks[n]) for n in order))
    for found, n in zip(results, order, strict=True):
        np.testing.assert_allclose(found[0], by_numpy(*heads, visible[n]), atol=1e-4)


@every_set
def test_other_kinds_are_left_to_ggml(instructions):
    graph, heads = Graph(instructions), random_heads(np.random.default_rng(0), 8, 8)
    in_f32 = [each.astype(np.float32) for each in heads]
    nodes = attention(graph, heads, None, soft_cap=50.0), attention(graph, in_f32, None)
    assert graph.compute(*nodes) == [None, None]


@every_set
def test_shared_cells_take_no_room_in_the_tokens_own_lists(instructions):
    graph, heads = Graph(instructions), random_heads(np.random.default_rng(0), 256, 2000, 32, 1, 1)
    graph.compute(attention(graph, heads, None))
    assert 0 < max(lists.used for lists, _ in graph.takeover._buffers._lists) < 256 * 2000 / 2
