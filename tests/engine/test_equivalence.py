"""Batched, prefix-shared decoding against one sequence at a time, in F32."""

import pytest
from in_process import Reference, answer_all, engine_for, worst_gap
from tiny_models import random_model

from batchllm.engine import prefix_cache
from batchllm.engine.llama.context import CacheFullError
from batchllm.engine.llama.model import quantize
from batchllm.records import Settings

PROMPTS = [
    f"Read this carefully. {document * repeats} Question {question}?"
    for document, repeats in (("the pump leaks. ", 1), ("the valve is hot. ", 3), ("no news. ", 2))
    for question in ("one", "two", "twenty", "two hundred", "two")
]
SETTINGS = Settings(max_tokens=8, logprobs=0)


@pytest.mark.parametrize("slots", [3, 16])
@pytest.mark.parametrize("architecture", ["llama", "mamba", "lfm2", "qwen35", "gemma3"])
def test_batches_agree_with_one_sequence_at_a_time(tmp_path, architecture, slots):
    path = random_model(tmp_path / "model.gguf", architecture)
    answers = answer_all(engine_for(path, SETTINGS, slots, cells=256 * (1 + slots // 8)), PROMPTS)
    assert worst_gap(path, answers, PROMPTS) < 0.01
    reuse = sum(a.cached_tokens for a in answers) / sum(a.prompt_tokens for a in answers)
    assert reuse > (0.55 if architecture == "llama" or slots > 3 else 0.4)


def test_the_comparison_catches_a_wrongly_shared_prefix(tiny, monkeypatch):
    common_length = prefix_cache.common_length
    monkeypatch.setattr(prefix_cache, "common_length", lambda a, b: common_length(a, b) + 1)
    assert worst_gap(tiny, answer_all(engine_for(tiny, SETTINGS), PROMPTS), PROMPTS) > 0.1


def test_a_cache_smaller_than_counted_on_loses_no_row(tiny):
    engine = engine_for(tiny, SETTINGS, slots=15, cells=256)
    engine.scheduler.capacity = 10_000  # so llama_decode really finds no KV slot
    prompts = [f"{n} {prompt}" for n, prompt in enumerate(PROMPTS)]
    answers = answer_all(engine, prompts)
    assert engine.scheduler.capacity < 10_000
    assert worst_gap(tiny, answers, prompts) < 0.01


def test_a_row_that_never_finds_room_fails_alone(tiny, monkeypatch):
    engine = engine_for(tiny)
    compute = engine.context.compute

    def refusing(batch):
        if any(ord("#") in run.sequence.tokens for run in batch):
            raise CacheFullError
        return compute(batch)

    monkeypatch.setattr(engine.context, "compute", refusing)
    answers = answer_all(engine, ["one", "#", "three"])
    assert [answer.cause for answer in answers] == [None, "out of memory", None]


def test_answers_that_outgrow_the_cache_together_still_come_out_the_same(tiny):
    settings, prompts = Settings(max_tokens=300), [f"row {n}" for n in range(8)]
    engine = engine_for(tiny, settings, slots=8, cells=768)
    answers = answer_all(engine, prompts)
    alone = answer_all(engine_for(tiny, settings, slots=1), prompts)
    assert [(a.output, a.output_tokens) for a in answers] == [(a.output, 300) for a in alone]
    assert engine.counters.fed_tokens > 2 * engine.counters.prompt_tokens  # some had to give way
    assert engine.scheduler.capacity == 768  # and llama.cpp never ran out of cells


def test_the_real_model_agrees_with_one_sequence_at_a_time(smol):
    system = "Answer in one short sentence."
    questions = [f"What is the capital of {place}?" for place in ("France", "Japan", "Italy")]
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": q}] for q in questions
    ]
    answers = answer_all(engine_for(smol, Settings(max_tokens=12, logprobs=0)), chats)
    reference = Reference(smol)
    for question, answer, city in zip(questions, answers, ("Paris", "Tokyo", "Rome"), strict=True):
        before = reference.chat_tokens(question, system)
        assert city in answer.output
        assert answer.prompt_tokens == len(before)
        expected = reference.logprobs(before)[-1].max()
        assert answer.logprobs[0]["logprob"] == pytest.approx(expected, abs=0.1)
    assert answers[1].cached_tokens > 15


@pytest.mark.parametrize("architecture", ["gemma3", "lfm2", "qwen35"])
def test_weights_widened_to_bf16_are_the_same_model(tmp_path, architecture):
    path = random_model(tmp_path / "model.gguf", architecture)
    quantize(str(path), narrow := str(tmp_path / "narrow.gguf"), "Q8_0", threads=1, widen=False)
    for kind in ("F32", "BF16"):
        quantize(narrow, str(tmp_path / f"{kind}.gguf"), kind, threads=1, widen=True)
    answers = answer_all(engine_for(tmp_path / "BF16.gguf", SETTINGS), PROMPTS)
    assert worst_gap(tmp_path / "F32.gguf", answers, PROMPTS) < 0.2
