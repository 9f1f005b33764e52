"""Models that cannot go back to an earlier token, against Llama: tokens, passes and bytes."""

import random
import re
from contextlib import closing
from functools import cache

import llama_cpp
import pytest
from in_process import answer_all, engine_for, request, worst_gap
from tiny_models import random_model

from batchllm.engine.kernels.structs import Tensor
from batchllm.engine.llama.measure import measure, unallocated
from batchllm.job.grammars import constraint_from
from batchllm.planning import footprint
from batchllm.records import Sampling, Settings
from batchllm.sizing import MIB, WorkerPlan

CHANCE = random.Random(0)


def text(shortest, longest):
    return "".join(CHANCE.choices("cdefghijklmnopqrstuvwxyz", k=CHANCE.randint(shortest, longest)))


INSTRUCTION, FEW = text(300, 300), Settings(max_tokens=4)
LABELS = constraint_from("choices", ["yes", "no", "maybe", "unclear"])
SHORT_TEXTS = [request(INSTRUCTION + text(8, 40)) for _ in range(300)]
DOCUMENTS = [INSTRUCTION[:60] + text(80, 200) for _ in range(60)]
WORKLOADS = {
    "classify": (Settings(max_tokens=1), SHORT_TEXTS),
    "scores": (Settings(constraint=LABELS, scores=True), SHORT_TEXTS),
    "qa": (FEW, [request(document + text(10, 30)) for document in DOCUMENTS for _ in range(5)]),
    "samples": (
        Settings(max_tokens=4, sampling=Sampling(temperature=1)),
        [request(document, sample=n) for document in DOCUMENTS for n in range(5)],
    ),
    "generate": (Settings(max_tokens=16), [request(text(20, 120)) for _ in range(300)]),
}


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """Runs a workload. Returns its answers, the tokens computed, and llama.cpp's passes."""
    folder, default = tmp_path_factory.mktemp("sharing"), llama_cpp.llama_context_default_params
    passes = []

    @llama_cpp.ggml_backend_sched_eval_callback
    def look_at(address, _ask, _data):
        if bytes(Tensor.from_address(address).name).startswith(b"result_output\0"):
            passes.append(address)
        return False

    def watched():
        params = default()
        params.cb_eval = look_at
        return params

    @cache
    def run(architecture, workload, slots):
        settings, requests = WORKLOADS[workload]
        path = random_model(folder / f"{architecture}-{workload}-{slots}.gguf", architecture)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llama_cpp, "llama_context_default_params", watched)
            engine = engine_for(path, settings, slots, cells=2048 + 64 * slots, batch=512)
        passes.clear()
        answers = answer_all(engine, sorted(requests, key=lambda each: each.messages))
        return answers, engine.counters.computed_tokens, len(passes)

    return run


@pytest.mark.parametrize("slots", [16, 256])
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("architecture", ["lfm2", "gemma3"])
def test_it_computes_hardly_more_tokens_than_llama(counted, architecture, workload, slots):
    answers, tokens, _ = counted(architecture, workload, slots)
    assert tokens <= 1.1 * counted("llama", workload, slots)[1]
    if workload != "scores":  # which also computes the labels that lose
        assert tokens == sum(
            a.prompt_tokens - a.cached_tokens + a.output_tokens - 1 for a in answers
        )


@pytest.mark.parametrize("slots", [16, 256])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_hybrid_makes_few_more_passes_than_llama(counted, workload, slots):
    hybrid, llama = (counted(name, workload, slots)[2] for name in ("lfm2", "llama"))
    # Rows of different lengths cannot end in one pass, and these end with their prompts.
    assert 0 < hybrid <= (6 if (workload, slots) == ("classify", 16) else 3) * llama


def needs_of(path):
    with closing(unallocated(str(path), None)) as model:
        return measure(model, [str(path)], embed=False, kv_type="f32")


def cache_bytes(engine):
    """What llama.cpp says that it has allocated."""
    sizes = re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", "".join(engine.context.log))
    return sum(map(float, sizes)) * MIB


@pytest.mark.parametrize(
    ("architecture", "max_shared"), [("qwen35", None), ("gemma3", None), ("gemma3", 64)]
)
def test_the_planned_cache_is_the_allocated_one(tmp_path, architecture, max_shared):
    path = random_model(tmp_path / "model.gguf", architecture)
    plan = WorkerPlan(1, 16, 8192, 128, "f32", max_shared=max_shared)
    engine = engine_for(path, None, 16, 8192, 128, max_shared=max_shared)
    planned = footprint.ram_usage(needs_of(path), plan).cache
    assert planned == pytest.approx(cache_bytes(engine), rel=0.02)


def test_a_small_window_cache_gives_the_same_answers_in_fewer_bytes(tmp_path):
    path = random_model(tmp_path / "model.gguf", "gemma3")
    prompts = sorted(INSTRUCTION[:40] + text(200, 400) for _ in range(24))
    settings = Settings(max_tokens=8, logprobs=0)
    small, full = (engine_for(path, settings, 8, 4096, 128, max_shared=n) for n in (64, None))
    assert cache_bytes(small) < cache_bytes(full) / 2.5
    answers = answer_all(small, prompts)
    assert worst_gap(path, answers, prompts) < 0.01
    assert small.scheduler.capacity == 4096  # llama.cpp never ran out of cells
    assert sum(answer.cached_tokens >= 40 for answer in answers) == 23


def test_experts_are_measured_layer_by_layer(tmp_path):
    needs = needs_of(random_model(tmp_path / "model.gguf", "qwen3moe"))
    three_matrices_of_four_experts = 3 * 4 * 64 * 64 * 4
    assert needs.experts == (three_matrices_of_four_experts,) * 2 + (0,)
