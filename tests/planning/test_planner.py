"""The planner on machines from users' reports, as recorded facts, and on random ones."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchllm import ResourceError
from batchllm.job.machine_spec import Resources
from batchllm.planning import footprint
from batchllm.planning.cpu import Cpu
from batchllm.planning.lending import with_lent_cores
from batchllm.planning.machine import Machine
from batchllm.planning.memory import Ram
from batchllm.planning.plan import Problem, WeightCache
from batchllm.planning.planner import make_plan
from batchllm.sizing import GIB, MIB, Build, Gpu, JobShape, ModelNeeds

CUDA = Build("0.3.38", ("CUDA", "CPU"), frozenset({"AVX2"}))
SHAPE = JobShape(100_000, prompt=600, fresh=500, output=256, longest=2048, ceiling=4096)
QUESTIONS = JobShape(100_000, 220, 50, 16, 700, 1500, shared_by_all=30)


def model(gib, kv_kib, layers=32, bits=4.8, **others):
    size = int(gib * GIB / (layers + 2))
    count = int(size * 8 / bits)
    return ModelNeeds(
        "Q4_K", (size,) * (layers + 1), size, size * (layers + 2), count * (layers + 2),
        kv_kib * 1024,
        layer_parameters=(count,) * (layers + 1), input_parameters=count,
        compute_per_token=150_000, output_per_slot=500_000, **others,
    )  # fmt: skip


def machine(*free_gib, cores=(32,), threads=None, ram=256, build=CUDA):
    numbers = iter(range(sum(cores)))
    nodes = tuple(tuple((next(numbers),) for _ in range(count)) for count in cores)
    cpu = Cpu(nodes, threads or sum(cores), "cpuset allows 24 of 128 CPUs", frozenset({"AVX2"}))
    gpus = (
        Gpu(f"CUDA{n}", "card", int(f * GIB), 80 * GIB, f"GPU-{n}") for n, f in enumerate(free_gib)
    )
    return Machine(cpu, Ram(int(ram * GIB), "the limit"), build, tuple(gpus))


def plan(machine, needs, shape=SHAPE, cache=None, **wishes):
    return make_plan(Problem(machine, needs, shape, Resources(**wishes), cache or WeightCache()))


def per_device(plan, field):
    totals = {}
    for worker in plan.workers:
        totals[worker.device] = totals.get(worker.device, 0) + getattr(worker, field)
    return totals


def test_a_slurm_job_allowed_24_of_128_cpus():
    made = plan(machine(cores=(16, 8)), model(1.9, 112))
    assert sum(worker.threads for worker in made.workers) == 24
    assert "24 threads: cpuset allows 24 of 128 CPUs" in made.reasons
    assert len(made.workers) > 1


def test_a_small_numa_node_gets_a_worker_too():
    made = plan(machine(cores=(16, 8)), model(3.1, 112))
    assert [worker.threads for worker in made.workers] == [16, 8]


def packable(gib, weight_format="Q4_K", bits=4.8, **others):
    needs = replace(model(gib, 128, bits=bits, **others), weight_format=weight_format)
    kind = "quantized_weights" if needs.is_quantized else "float_weights"
    return replace(needs, **{kind: needs.parameters})


def with_features(*features, **others):
    host = machine(**others)
    return replace(host, cpu=replace(host.cpu, features=frozenset({"AVX2", *features})))


@pytest.mark.parametrize(
    ("features", "weight_format", "embeds", "named"),
    [
        (["AVX512", "AVX512_VNNI", "AVX_VNNI"], "Q4_K", False, "AVX512_VNNI: 8-bit"),
        (["AVX_VNNI"], "Q8_0", False, "AVX_VNNI: 8-bit"),
        (["AVX_VNNI"], "BF16", False, "AVX_VNNI: 16-bit"),
        (["AVX_VNNI"], "F16", True, "AVX_VNNI: 8-bit"),
        (["AVX512"], "Q4_K", False, "AVX512: 8-bit"),
        ([], "Q6_K", False, "AVX2: 16-bit"),
        ([], "F16", True, "AVX2: 16-bit"),
    ],
)
def test_kernels_follow_from_the_cpu_and_the_format(features, weight_format, embeds, named):
    needs = packable(1, weight_format, embedding_width=384 * embeds)
    made = plan(with_features(*features), needs)
    assert f"our kernels for {named} products" in made.reasons[-1] and not made.widened
    assert {worker.kernels.instructions for worker in made.workers} == {named.partition(":")[0]}


def test_where_ggml_keeps_the_arithmetic():
    host, needs = with_features("AVX512_VNNI", cores=(2,)), packable(0.14, "Q8_0", 8.5)
    ten_rows = replace(SHAPE, requests=10, fresh=150)
    for made, why in [
        (plan(host, needs, kernels="ggml"), "as `resources` asks"),
        (plan(host, needs, ten_rows), "too small"),
        (plan(replace(host, build=replace(CUDA, has_accelerator=True)), needs), "not made for"),
    ]:
        assert made.reasons[-1].startswith("ggml's kernels") and why in made.reasons[-1]
        assert not any(worker.kernels for worker in made.workers)
    assert not plan(machine(79), needs).workers[0].kernels
    assert "attention" not in plan(host, needs, kv_type="q8_0").reasons[-1]
    assert plan(host, needs, replace(ten_rows, requests=100)).workers[0].kernels
    assert plan(host, packable(4.6), ten_rows).workers[0].kernels  # a minute of ggml's time


def test_a_few_long_rows_repay_our_kernels_and_a_few_short_ones_do_not():
    small = replace(packable(0.13, "Q8_0", bits=8.5), kv_per_token=23_040)
    shapes = (JobShape(8, 2900, 750, 24, 3100), JobShape(10, 200, 180, 24, 400))
    found = [plan(with_features("AVX2", cores=(2,)), small, shape) for shape in shapes]
    assert [bool(made.workers[0].kernels) for made in found] == [True, False]


def test_packed_weights_are_counted_and_make_workers_wider():
    needs, host = packable(1.9), with_features("AVX512_VNNI", cores=(32,))
    ours, plain = plan(host, needs), plan(host, needs, kernels="ggml")
    assert (len(ours.workers), len(plain.workers)) == (2, 4)
    assert footprint.ram_usage(needs, ours.workers[0]).weights > needs.parameters
    assert len(plan(with_features("AVX512_VNNI", ram=9), needs).workers) == 1
    tight = plan(with_features("AVX512_VNNI", cores=(2,), ram=5), needs)
    assert "attention only" in tight.reasons[-1] and not tight.workers[0].kernels.bits


def test_idle_workers_lend_their_cores_within_a_numa_node():
    first, second, far, _ = plan(machine(cores=(16, 16)), model(1.9, 112), kernels="ggml").workers
    (grown,) = with_lent_cores([first], [second, far])
    assert (grown.threads, grown.cpus) == (16, tuple(range(16)))
    first, second = plan(machine(), model(1.9, 112), workers=2).workers
    assert with_lent_cores([first], [second]) == [first]  # explicit resources are obeyed


def test_a_4090_beside_an_a100():
    slots = per_device(plan(machine(23, 79), model(18.5, 256, 64)), "all_slots")
    assert slots["cuda0"] >= 8 and slots["cuda1"] > 200


def test_a_model_too_large_for_either_of_two_a40s():
    (worker,) = plan(machine(43, 43), model(67, 400, 80)).workers
    assert sorted(worker.gpu_layers) == [40, 41] and worker.slots >= 16


def test_four_l20s_with_one_of_them_busy():
    made = plan(machine(44, 44, 11.7, 44), model(4.6, 128))
    cells = per_device(made, "kv_tokens")
    assert sorted(cells) == ["cuda0", "cuda1", "cuda2", "cuda3"]
    assert cells["cuda2"] < cells["cuda0"] / 3


def test_an_l20_and_a_library_with_no_cuda_and_no_avx():
    bare = machine(44, build=Build("0.3.38", ("CPU",), frozenset()))
    bare = replace(bare, gpus=(replace(bare.gpus[0], name=""),))
    with pytest.raises(ResourceError, match=r"(?s)GGML_CUDA=ON.*pip install.*device: cpu"):
        plan(bare, model(4.6, 128))
    with pytest.raises(ResourceError, match=r"(?s)vector instructions.*pip install"):
        plan(bare, model(4.6, 128), device="cpu")
    assert plan(replace(bare, build=CUDA), model(4.6, 128), device="cpu").workers[0].device == "cpu"


def test_a_card_holds_the_weights_once_and_two_contexts_take_turns():
    needs = model(4.6, 128)
    made = plan(machine(79), needs)
    (worker,) = made.workers
    assert (worker.contexts, worker.slots) == (2, 256) and made.is_on_trial
    (two,), (one,) = (footprint.gpu_usage(needs, replace(worker, contexts=n)) for n in (2, 1))
    assert (two.weights, two.cache) == (one.weights, 2 * one.cache)
    for plain in (
        plan(machine(79), needs, replace(SHAPE, requests=100)),
        plan(machine(79), needs, workers=1),
        make_plan(replace(made.problem, cautious=True)),
    ):
        assert [worker.contexts for worker in plain.workers] == [1] and not plain.is_on_trial


def test_a_24_gb_card_widens_an_8b_model_and_stays_busy():
    made = plan(machine(23.5), model(4.6, 128), QUESTIONS, WeightCache(50 * GIB))
    assert made.widened and [(w.contexts, w.slots) for w in made.workers] == [(2, 256)]


@pytest.mark.parametrize(("free_gib", "widened"), [(23.5, False), (39, True), (47, True)])
def test_widening_weighs_the_slots_of_both_contexts(free_gib, widened):
    assert plan(machine(free_gib), model(4.6, 128), SHAPE, WeightCache(50 * GIB)).widened == widened


def test_a_70b_model_is_overlapped_on_one_card_or_two():
    for cards in ([79], [32, 32]):
        (worker,) = plan(machine(*cards), model(40, 320, 80), QUESTIONS).workers
        assert (worker.contexts, sum(worker.gpu_layers)) == (2, 81)


def test_each_gpu_worker_needs_a_core():
    starved = plan(machine(79, 79, cores=(1,)), model(4.6, 128))
    assert len(starved.workers) == 1 and "1 of the GPUs stay idle" in starved.warnings[0]


@pytest.mark.parametrize(("cores", "threads"), [(2, [1, 1]), (6, [3, 3]), (32, [4, 4])])
def test_gpu_workers_get_a_few_threads_to_pick_tokens(cores, threads):
    made = plan(machine(79, 79, cores=(cores,)), model(4.6, 128))
    assert [worker.threads for worker in made.workers] == threads


def mixture():
    """Qwen3-30B-A3B in Q4_K."""
    needs = model(16, 96, 48)
    return replace(needs, experts=(needs.layers[0] - 12 * MIB,) * 48 + (0,))


def test_experts_leave_a_small_card_before_any_layer_or_slot():
    needs = mixture()
    made = plan(machine(12), needs, QUESTIONS)
    (worker,) = made.workers
    assert (worker.gpu_layers, worker.threads) == ((49,), 32) and worker.slots > 224
    assert worker.batch_tokens >= 2048 and made.is_on_trial and "experts" in made.warnings[0]
    (on_the_card,) = footprint.gpu_usage(needs, worker)
    assert 11 * GIB < on_the_card.total < 12 * GIB  # so no more of them left than had to
    in_ram = footprint.ram_usage(needs, worker).weights
    assert on_the_card.weights + in_ram == sum(needs.layers)


def test_a_mixture_that_only_just_fits_trades_a_few_experts_for_slots():
    (worker,) = plan(machine(17.7), mixture()).workers
    assert worker.experts_in_ram and worker.slots > 16
    assert not plan(machine(79), mixture()).workers[0].experts_in_ram


def test_two_small_cards_each_give_up_experts():
    (worker,) = plan(machine(8, 8), mixture(), QUESTIONS).workers
    first = [layer for layer in worker.experts_in_ram if layer < worker.gpu_layers[0]]
    assert sum(worker.gpu_layers) == 49 and abs(2 * len(first) - len(worker.experts_in_ram)) <= 2


def test_whole_layers_go_to_the_cpu_if_moving_experts_has_failed():
    made = make_plan(replace(plan(machine(12), mixture(), QUESTIONS).problem, cautious=True))
    assert sum(made.workers[0].gpu_layers) < 40 and not made.is_on_trial


def test_a_small_hybrid_gets_the_slots_that_its_states_repay():
    """Qwen3.5-0.8B in Q4_K, on 16 cores."""
    needs = replace(packable(0.42, layers=24), kv_per_token=12 << 10, state_per_slot=19 * MIB)
    made = plan(with_features("AVX512_VNNI", cores=(16,)), needs, QUESTIONS)
    assert all(32 <= worker.slots <= 48 for worker in made.workers)
    assert footprint.total_ram(needs, list(made.workers)) < 9 * GIB
    assert any("state of 19 MiB" in reason for reason in made.reasons)


def test_window_layers_keep_only_their_windows_if_long_rows_share_little():
    """Gemma 3 12B, on documents."""
    needs = model(6.6, 384, 48, window=1024, window_kv_per_token=320 << 10)
    documents = JobShape(10_000, 8100, 8000, 100, 9000, 9000, shared_by_all=96)
    small, full = (
        plan(machine(23), each, documents).workers[0] for each in (needs, model(6.6, 384, 48))
    )
    assert small.max_shared >= 96 and small.slots > 3 * full.slots
    for shape in (replace(documents, fresh=2000), replace(documents, sequences=2), SHAPE):
        assert plan(machine(23), needs, shape).workers[0].max_shared is None


def test_on_a_cpu_the_large_batch_gives_way_before_any_slot():
    needs = model(1, 128)
    workers = [plan(machine(ram=ram, cores=(2,)), needs).workers[0] for ram in (64, 3)]
    assert [(w.slots == 128, w.batch_tokens) for w in workers] == [(True, 512), (False, 128)]


def test_device_gpu_without_one():
    with pytest.raises(ResourceError, match="no GPU is visible"):
        plan(machine(), model(1, 32), device="gpu")


def test_a_split_takes_the_fewest_cards_in_proportion():
    (worker,) = plan(machine(10, 20, 40), model(45, 128, 59)).workers
    assert (worker.device, worker.gpu_layers) == ("cuda2+cuda1", (40, 20))


def test_partial_offload_comes_last_and_is_announced():
    made = plan(machine(8), model(18.5, 256, 64))
    assert 10 < sum(made.workers[0].gpu_layers) < 30 and made.workers[0].threads == 32
    assert "Partial offload" in made.warnings[0]


def test_partial_offload_keeps_its_layers_beside_a_full_card_and_with_long_rows():
    alone, beside = (
        plan(machine(*cards), model(40, 320, 80)).workers[0] for cards in ([23], [23, 1])
    )
    assert sum(beside.gpu_layers) >= sum(alone.gpu_layers) >= 36
    long_rows = replace(SHAPE, prompt=12_000, fresh=12_000, longest=16_000)
    assert sum(plan(machine(23), model(15.4, 496, 62), long_rows).workers[0].gpu_layers) > 50


def test_a_gpu_that_shares_the_ram_is_held_to_it():
    metal = Gpu("MTL0", "Apple", 48 * GIB, 48 * GIB, shares_ram=True)
    made = plan(replace(machine(ram=10), gpus=(metal,)), model(4.6, 128))
    assert made.workers[0].device == "mtl0"
    assert 8 * GIB < footprint.total_ram(made.problem.needs, list(made.workers)) < 10 * GIB


def test_what_cannot_fit_is_refused_with_the_shortfall():
    with pytest.raises(ResourceError, match=r"11\.\d\d GiB of RAM short.*at most 7\.0 GiB"):
        plan(machine(ram=8), model(18.5, 256))


def test_one_outlier_does_not_hold_up_the_job():
    made = plan(machine(ram=8), model(4.6, 128), replace(SHAPE, longest=100_000, usual=1500))
    assert made.workers[0].slots > 8 and any("second pass" in reason for reason in made.reasons)
    made = plan(machine(23), model(8.4, 160, 48), replace(SHAPE, longest=100_000, usual=1500))
    assert made.workers[0].gpu_layers == (49,) and made.workers[0].slots > 64


def test_explicit_resources_are_obeyed_and_called_out():
    made = plan(machine(cores=(24,), ram=6), model(1.9, 112), threads=64, slots=200)
    assert [(worker.threads, worker.slots) for worker in made.workers] == [(64, 200)]
    assert "allows 24" in made.warnings[0] and "memory allows about" in made.warnings[1]
    made = plan(machine(40, 40, 40), model(4.6, 128), gpus=2, workers=3)
    assert sorted(worker.device for worker in made.workers) == ["cuda0", "cuda0", "cuda1"]


def test_weights_are_widened_only_where_that_pays():
    needs, roomy = model(4.6, 128), WeightCache(50 * GIB)
    short = replace(SHAPE, prompt=100, fresh=60, output=100)
    assert plan(machine(79), needs, short, roomy).problem.needs.weight_format == "F16"
    for kept in (
        plan(machine(), needs, short, roomy),
        plan(machine(79), needs, short, roomy, weights="file"),
        plan(machine(79), needs, replace(short, requests=10), roomy),
        plan(machine(79), needs, short, WeightCache(GIB)),
        plan(machine(16), needs, short, roomy),
        plan(machine(79), replace(needs, experts=needs.layers), short, roomy),
        plan(machine(79), replace(needs, weight_format="F32"), short, roomy),
    ):
        assert not kept.widened


def test_other_dense_models_are_widened_to_bf16_where_the_card_has_it():
    old, needs = machine(79), model(6.6, 384, architecture="gemma3")
    new = replace(old, gpus=(replace(old.gpus[0], has_bf16=True),))
    made = plan(new, needs, QUESTIONS, WeightCache(50 * GIB), workers=1)
    assert made.problem.needs.weight_format == "BF16" and made.is_on_trial
    assert not plan(old, needs, QUESTIONS, WeightCache(50 * GIB)).widened
    assert not make_plan(replace(made.problem, needs=needs, cautious=True)).widened


@settings(max_examples=150)
@given(
    cards=st.lists(st.floats(0.1, 90), max_size=4),
    cores=st.lists(st.integers(1, 48), min_size=1, max_size=4),
    quota=st.integers(1, 200),
    ram=st.floats(0.3, 300),
    weights=st.floats(0.1, 80),
    kv_kib=st.sampled_from([0, 22, 128, 400]),
    state=st.sampled_from([0, 50 << 20]),
    kind=st.sampled_from(["dense", "mixture", "window"]),
    requests=st.sampled_from([1, 9, 300, 10**6]),
    longest=st.integers(900, 30_000),
)
def test_no_automatic_plan_exceeds_a_limit(
    cards, cores, quota, ram, weights, kv_kib, state, kind, requests, longest
):
    host = machine(*cards, cores=cores, threads=min(quota, sum(cores)), ram=ram)
    needs = model(weights, kv_kib, 12, state_per_slot=state)
    needs = replace(needs, quantized_weights=needs.parameters)
    if kind == "mixture":
        needs = replace(needs, experts=(needs.layers[0] * 9 // 10,) * 12 + (0,))
    if kind == "window":
        needs = replace(needs, window=128, window_kv_per_token=needs.kv_per_token // 2)
    shape = replace(SHAPE, requests=requests, longest=longest, shared_by_all=100)
    try:
        made = plan(host, needs, shape, WeightCache(50 * GIB))
    except ResourceError as error:
        assert "GiB of" in str(error)
        assert weights * GIB + longest * kv_kib * 1024 > host.ram.free * 0.9 - 2 * GIB or cards
        return
    workers, needs = list(made.workers), made.problem.needs
    assert sum(worker.threads for worker in workers) <= host.cpu.threads
    assert footprint.total_ram(needs, workers) <= host.ram.free
    assert all(size <= gpu.free for gpu, size in footprint.total_vram(needs, workers).items())
    pinned = [cpu for worker in workers for cpu in worker.cpus]
    assert len(pinned) == len(set(pinned))
    for worker in workers:
        assert 1 <= worker.slots <= min(256, worker.batch_tokens) and worker.kv_tokens >= longest
        assert worker.sequence_ids(needs.window) <= 256
        assert bool(worker.gpus) == bool(cards)
        assert any(set(worker.cpus) <= {core[0] for core in node} for node in host.cpu.nodes)
