"""Whether to widen quantized weights on a GPU, whose large batches are bound by arithmetic."""

from dataclasses import replace

from batchllm.planning.plan import Plan
from batchllm.sizing import ModelNeeds, size_text

_BYTES_PER_WEIGHT = 2
# cuBLAS sums F16 weights in F16, which the activations of some models overflow. BF16 cannot.
_SAFE_IN_F16 = ("llama", "mistral3", "qwen3")
# Both costs grow with the model, so the break-even point is a count of tokens.
_TOKENS_TO_REPAY_MAKING, _TOKENS_TO_REPAY_LOADING = 400_000, 40_000
_MIN_SLOTS = 32  # below this, decoding is bound by memory, and narrow weights win


def _wider_format(plan: Plan) -> str | None:
    needs, workers = plan.problem.needs, plan.workers
    gpus = [gpu for worker in workers for gpu in worker.gpus]
    suits = (
        needs.is_quantized
        and not needs.experts  # they have a fused kernel only while they are quantized
        and sum(workers[0].gpu_layers) == len(needs.layers)
        and all(gpu.uuid and not gpu.shares_ram for gpu in gpus)
    )
    if not suits:
        return None
    if needs.architecture in _SAFE_IN_F16:
        return "F16"
    return "BF16" if all(gpu.has_bf16 for gpu in gpus) and not plan.problem.cautious else None


def widening(plan: Plan) -> tuple[ModelNeeds | None, str]:
    """The needs of the wider weights if they are worth trying, and the reason either way."""
    problem = plan.problem
    needs, shape, cache = problem.needs, problem.shape, problem.weight_cache
    kept = f"{needs.weight_format} weights"
    if problem.wishes.weights == "file":
        return None, f"{kept}: as `resources` asks"
    if not (kind := _wider_format(plan)):
        return None, f"{kept}: no wider format is known to be faster here"
    wider = _widened(needs, kind)
    at_hand = kind in cache.formats
    to_repay = _TOKENS_TO_REPAY_LOADING if at_hand else _TOKENS_TO_REPAY_MAKING
    if (
        shape.tokens_to_compute < to_repay
        or max(worker.slots for worker in plan.workers) < _MIN_SLOTS
    ):
        return None, f"{kept}: the job is too small or too narrow to repay {kind}"
    if not at_hand and wider.file_size > cache.room:
        size = size_text(wider.file_size)
        return None, f"{kept}: the cache has no room for {size} of {kind}"
    return wider, (
        f"{kind} weights: widened from {needs.weight_format}, which is faster here "
        "(`weights: file` turns this off)"
    )


def _widened(needs: ModelNeeds, kind: str) -> ModelNeeds:
    def size(parameters: int) -> int:
        return parameters * _BYTES_PER_WEIGHT

    return replace(
        needs,
        weight_format=kind,
        layers=tuple(map(size, needs.layer_parameters)),
        input_layer=size(needs.input_parameters),
        file_size=size(needs.parameters),
        repacked=0,
    )
