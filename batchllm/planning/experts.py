"""A mixture that does not fit its cards: attention and the cache stay there, and experts leave.

llama.cpp copies those experts to the card for every pass, so each pass should carry many tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from batchllm.planning.fitting import sized
from batchllm.planning.layouts import GPU_BATCH, SMALL_GPU_BATCH, WorkerLayout
from batchllm.planning.plan import Problem
from batchllm.sizing import WorkerPlan, size_text

_BATCHES = (2 * GPU_BATCH, GPU_BATCH, SMALL_GPU_BATCH)
_CARD_OVER_BUS = 20  # a card reads its own memory about this much faster than the host's


def expert_layouts(
    problem: Problem, worker_with: Callable[[int], WorkerPlan]
) -> Iterator[WorkerLayout]:
    """The best one, if that moves any experts. `worker_with` takes the size of the batch."""
    needs, count = problem.needs, problem.wishes.workers or 1
    layers = [layer for layer, size in enumerate(needs.experts) if size]
    if not layers or problem.cautious:
        return
    options = []
    for batch in _BATCHES:
        for moved in range(len(layers) + 1):
            # Spread evenly, so that every card of a split has its share.
            in_ram = tuple(layers[n * len(layers) // moved] for n in range(moved))
            worker = replace(worker_with(batch), experts_in_ram=in_ram)
            if fitting := sized(problem, WorkerLayout([worker] * count, "")):
                options.append((_cost(problem, fitting[0]), worker))
                if fitting[0].slots == worker.slots:
                    break
    if not options:
        return
    _, best = min(options, key=lambda option: option[0])
    if best.experts_in_ram:
        size = size_text(needs.size_of_experts(best.experts_in_ram))
        yield WorkerLayout(
            [best] * count,
            "the free VRAM does not hold the whole model beside its cache",
            warning=f"The experts of {len(best.experts_in_ram)} of {len(layers)} layers ({size}) "
            "stay in RAM, and are copied to the GPU for each batch. That is slower; a smaller "
            "quantization may fit whole.",
        )


def _cost(problem: Problem, worker: WorkerPlan) -> float:
    """For one request, in bytes over the bus."""
    needs, shape = problem.needs, problem.shape
    rows = worker.slots / shape.sequences
    passes = max(shape.fresh / worker.batch_tokens, 1 / rows) + (shape.usual_output - 1) / rows
    return passes * (
        needs.size_of_experts(worker.experts_in_ram) + needs.file_size / _CARD_OVER_BUS
    )
