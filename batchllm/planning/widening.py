"""Whether to widen quantized weights. Large batches are bound by arithmetic, not by memory."""

from dataclasses import dataclass, replace

from batchllm.planning.plan import Plan
from batchllm.sizing import ModelNeeds, size_text

_BYTES_PER_WEIGHT = {"F16": 2, "BF16": 2, "Q8_0": 34 / 32}
# cuBLAS sums F16 weights in F16, which the activations of some models overflow.
_SAFE_IN_F16 = ("llama", "mistral3", "qwen3")
_UNQUANTIZED = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class _Target:
    format: str
    # Both costs grow with the model, so the break-even point is a count of tokens.
    tokens_to_repay_making: int
    tokens_to_repay_loading: int
    min_slots: int  # below this, decoding is bound by memory, and narrow weights win


_GPU = _Target("F16", 400_000, 40_000, 32)


def _target(plan: Plan) -> _Target | None:
    needs, worker = plan.problem.needs, plan.workers[0]
    if needs.weight_format in _UNQUANTIZED:
        return None
    if worker.gpus:
        # Experts have a fused kernel only while they are quantized.
        suits = needs.architecture in _SAFE_IN_F16 and not needs.has_experts
        whole = suits and sum(worker.gpu_layers) == len(needs.layers)
        return (
            _GPU if whole and all(gpu.uuid and not gpu.shares_ram for gpu in worker.gpus) else None
        )
    # More threads shorten the job, but neither the disk nor the memory gets faster with them.
    threads = sum(worker.threads for worker in plan.workers)
    features = plan.problem.machine.build.features
    if "AVX512_BF16" in features and needs.weight_format in ("Q8_0", "Q5_0"):
        return _Target("BF16", 750 * threads, 100 * threads, min(16, threads))
    if "AVX2" in features and needs.weight_format == "Q5_0":
        return _Target("Q8_0", 3_000 * threads, 250 * threads, 8)
    return None  # Q4_0 and the K-quants have CPU kernels that are about as fast as any


def widening(plan: Plan) -> tuple[ModelNeeds | None, str]:
    """The needs of the wider weights if they are worth trying, and the reason either way."""
    problem = plan.problem
    needs, shape, cache = problem.needs, problem.shape, problem.weight_cache
    kept = f"{needs.weight_format} weights"
    if problem.wishes.weights == "file":
        return None, f"{kept}: as `resources` asks"
    if not (target := _target(plan)):
        return None, f"{kept}: no wider format is known to be faster here"
    wider = _widened(needs, target.format)
    at_hand = target.format in cache.formats
    # Answers tend to use a part of their room.
    tokens = shape.requests * (shape.fresh + min(shape.output, 128) * shape.sequences)
    to_repay = target.tokens_to_repay_loading if at_hand else target.tokens_to_repay_making
    if tokens < to_repay or max(worker.slots for worker in plan.workers) < target.min_slots:
        return None, f"{kept}: the job is too small or too narrow to repay {target.format}"
    if not at_hand and wider.file_size > cache.room:
        size = size_text(wider.file_size)
        return None, f"{kept}: the cache has no room for {size} of {target.format}"
    return wider, (
        f"{target.format} weights: widened from {needs.weight_format}, which is faster here "
        "(`weights: file` turns this off)"
    )


def _widened(needs: ModelNeeds, weight_format: str) -> ModelNeeds:
    def size(parameters: int) -> int:
        return int(parameters * _BYTES_PER_WEIGHT[weight_format])

    return replace(
        needs,
        weight_format=weight_format,
        layers=tuple(map(size, needs.layer_parameters)),
        input_layer=size(needs.input_parameters),
        file_size=size(needs.parameters),
        repacked=0,
    )
