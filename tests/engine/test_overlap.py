"""What keeps a GPU busy, on the CPU: work done while a batch runs, and scans on several threads."""

import threading

import pytest
from in_process import answer_all, engine_for, engines_for, request

from batchllm.engine import constraints, loop
from batchllm.engine.intake import Intake
from batchllm.engine.llama.context import Context
from batchllm.engine.scan_threads import ScanThreads
from batchllm.engine.turns import Turns
from batchllm.errors import RowError
from batchllm.job.grammars import constraint_from
from batchllm.records import Sampling, Settings
from batchllm.workers.worker import deal

PROMPTS = [f"row {n}" for n in range(64)]
PATTERN = constraint_from("regex", "[a-f]{3}-[g-z]{2,4}")
CHOICES = constraint_from("choices", ["abc", "abd", "no"])


@pytest.fixture
def in_flight(monkeypatch):
    """Holds something from the start of a batch until its outputs are fetched."""
    state, compute, outputs = [], Context.compute, Context.outputs
    monkeypatch.setattr(Context, "compute", lambda *a: (state.append(1), compute(*a))[1])
    monkeypatch.setattr(Context, "outputs", lambda *a: (state.clear(), outputs(*a))[1])
    return state


def test_only_the_first_rows_are_tokenized_with_no_batch_running(tiny, monkeypatch, in_flight):
    engine, accept, hidden = engine_for(tiny, Settings(max_tokens=1), batch=128), Intake.accept, []
    in_flight.clear()
    monkeypatch.setattr(Intake, "accept", lambda *a: (hidden.append(any(in_flight)), accept(*a))[1])
    answer_all(engine, PROMPTS)
    assert hidden == [False] * 8 + [True] * 56


def test_a_sampled_row_has_its_mask_before_its_logits(tiny, monkeypatch, in_flight):
    engine = engine_for(tiny, Settings(constraint=PATTERN, sampling=Sampling(temperature=2)))
    prepare, hidden = constraints.Guide.prepare, []

    def noting(guide):
        hidden.extend([] if guide._mask else [any(in_flight)])
        prepare(guide)

    monkeypatch.setattr(constraints.Guide, "prepare", noting)
    answer_all(engine, PROMPTS)
    assert len(hidden) > 3 * len(PROMPTS) and all(hidden)


@pytest.mark.parametrize(
    "keys",
    [
        {"logprobs": 3},
        {"sampling": Sampling(temperature=3, presence_penalty=2)},
        {"constraint": PATTERN},
        {"constraint": PATTERN, "sampling": Sampling(temperature=3)},
        {"constraint": CHOICES, "sampling": Sampling(temperature=3)},
        {"constraint": CHOICES, "scores": True},
    ],
)
def test_threads_change_no_answer(tiny, monkeypatch, keys):
    sizes = {"settings": Settings(max_tokens=12, **keys), "slots": 64, "cells": 4096, "batch": 512}
    alone = answer_all(engine_for(tiny, **sizes), PROMPTS)
    engine, scan, threads = engine_for(tiny, threads=4, **sizes), loop._scan, set()
    engine.context.set_threads(1)
    second_thread = threading.Event()

    def noting(output):
        threads.add(threading.get_ident())
        if len(threads) > 1:
            second_thread.set()
        second_thread.wait(0.05)  # a tiny model's scans are over before a thread wakes
        scan(output)

    monkeypatch.setattr(loop, "_scan", noting)
    assert answer_all(engine, PROMPTS) == alone
    assert len(threads) > 1 and not any(answer.error for answer in alone)


def test_a_row_that_fails_in_its_scan_fails_alone(tiny, monkeypatch):
    scan = loop.Work.scan

    def failing(work, output):
        if work.ticket == 40:
            raise RowError("constraint", "it broke")
        scan(work, output)

    monkeypatch.setattr("batchllm.engine.generation.Generation.scan", failing)
    answers = answer_all(engine_for(tiny, slots=64, cells=4096, batch=64, threads=2), PROMPTS)
    assert [(n, a.error) for n, a in enumerate(answers) if a.error] == [(40, "it broke")]


def test_an_error_on_a_helper_thread_is_not_swallowed():
    taken = threading.Event()

    def on_a_helper_only(_):
        if threading.current_thread() is not threading.main_thread():
            taken.set()
            raise MemoryError
        taken.wait(10)

    with pytest.raises(MemoryError):
        ScanThreads(2).for_each(on_a_helper_only, range(64))


def test_one_context_has_a_batch_running_while_the_other_is_read(tiny, monkeypatch):
    turns, running, overlaps = Turns(engines_for(tiny, contexts=2)), set(), []
    compute, outputs = Context.compute, Context.outputs

    def starting(context, batch):
        running.update([context] if batch else [])
        compute(context, batch)

    def reading(context, runs):
        running.discard(context)
        overlaps.extend([bool(running)] if runs else [])
        return outputs(context, runs)

    monkeypatch.setattr(Context, "compute", starting)
    monkeypatch.setattr(Context, "outputs", reading)
    deal([request(prompt, n) for n, prompt in enumerate(PROMPTS)], turns.engines)
    answers = {}
    while turns.busy:
        answers |= turns.step()
    assert sum(overlaps) > 0.9 * len(overlaps)
    alone = answer_all(engine_for(tiny), PROMPTS)
    assert [answers[n].output for n in range(64)] == [answer.output for answer in alone]


def test_questions_on_one_document_go_to_one_context(tiny):
    engines = engines_for(tiny, contexts=2)
    deal([request(f"{letter * 200} {n}") for letter in "abcde" for n in range(7)], engines)
    assert sorted(len(engine.requests) for engine in engines) == [14, 21]
