"""How much memory a worker takes, and the most slots and cache that fit a budget."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

from batchllm.sizing import MIB, Gpu, JobShape, ModelNeeds, WorkerPlan

CELL_STEP = 256  # llama.cpp rounds the cache up to this
GPU_CONTEXT = 1100 * MIB  # for each process: CUDA's context, and the pool and graphs that grow
_FURTHER_CONTEXT = 500 * MIB  # of llama.cpp, in the same process: its own pool and graphs
_GPU_HOST = 450 * MIB  # the same libraries' share of RAM
_RUNTIME = 36 * MIB  # graphs, work buffers, queued requests and answers
_KERNEL_CODE, _KERNEL_SCRATCH = 40 * MIB, 2 * MIB  # LLVM, which loads them; and for each thread
_SCORES_PER_CELL = 128  # bytes for each thread, with 32 heads
_WITH_SCALES = 1.04  # on average: 4 bytes for every 64 to 256 packed weights
# Answers are mostly far shorter than `max_tokens`. If not, fewer run at once, and none is lost.
USUAL_ANSWER = 192
_SLACK = 1.1  # rows differ from the mean


@dataclass(frozen=True)
class Usage:
    """One worker's memory on one device."""

    weights: int = 0
    cache: int = 0
    compute: int = 0
    overhead: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute + self.overhead


def _window_cells(needs: ModelNeeds, worker: WorkerPlan) -> int:
    if worker.max_shared is None:
        return worker.kv_tokens
    windows = needs.window * worker.sequence_ids(needs.window)
    return min(worker.kv_tokens, _rounded(windows + worker.batch_tokens))


def _cache(needs: ModelNeeds, worker: WorkerPlan, layers: int) -> int:
    whole = (needs.kv_per_token - needs.window_kv_per_token) * worker.kv_tokens
    whole += needs.window_kv_per_token * _window_cells(needs, worker)
    whole += needs.state_per_slot * worker.slots
    return worker.contexts * whole * layers // max(1, len(needs.layers) - 1)


def _mask(needs: ModelNeeds, worker: WorkerPlan) -> int:
    width = worker.kv_tokens if needs.kv_per_token else worker.batch_tokens
    # Each sequence also has a list of its cells, in two bytes for each of the mask's.
    return int(needs.mask_bytes * (worker.batch_tokens + 2 * worker.slots) * width)


def _compute(needs: ModelNeeds, worker: WorkerPlan) -> int:
    # The logits reuse the space of the layers' intermediate results.
    activations = needs.compute_per_token * worker.batch_tokens
    activations += needs.compute_per_slot * worker.slots
    return max(activations, needs.output_per_slot * worker.slots) + _mask(needs, worker)


def gpu_usage(needs: ModelNeeds, worker: WorkerPlan) -> list[Usage]:
    """llama.cpp gives the last layers to the GPUs, in their order."""
    count = len(needs.layers)
    starts = accumulate(worker.gpu_layers, initial=count - sum(worker.gpu_layers))
    usages: list[Usage] = []
    for gpu, start, layers in zip(worker.gpus, starts, worker.gpu_layers, strict=False):
        end = start + layers
        # Over several cards, llama.cpp keeps four copies of a batch's inputs in flight.
        copies = 3 * _mask(needs, worker) if len(worker.gpus) > 1 else 0
        in_ram = [layer for layer in worker.experts_in_ram if start <= layer < end]
        weights = sum(needs.layers[start:end]) - needs.size_of_experts(in_ram)
        # Experts from RAM go to the first card, a layer at a time.
        visiting = max(needs.experts) if worker.experts_in_ram and not usages else 0
        overhead = GPU_CONTEXT + (worker.contexts - 1) * _FURTHER_CONTEXT
        usages.append(
            Usage(
                weights=weights + (0 if usages else needs.attached),
                cache=_cache(needs, worker, min(end, count - 1) - start),
                compute=worker.contexts * (_compute(needs, worker) + copies + visiting),
                overhead=overhead if gpu.uuid else overhead // 4,
            )
        )
    return usages


def _packed(needs: ModelNeeds, worker: WorkerPlan) -> int:
    if not (kernels := worker.kernels):
        return 0
    bits = needs.quantized_weights * kernels.bits + needs.float_weights * kernels.float_bits
    return int(bits / 8 * _WITH_SCALES)


def _kernel_buffers(needs: ModelNeeds, worker: WorkerPlan) -> int:
    if not worker.kernels:
        return 0
    integer_inputs = needs.compute_per_token * worker.batch_tokens // 8
    cell_lists = _mask(needs, worker)  # for long rows, they are about as large
    scratch = _KERNEL_SCRATCH + _SCORES_PER_CELL * worker.kv_tokens
    return _KERNEL_CODE + integer_inputs + cell_lists + scratch * worker.threads


def ram_usage(needs: ModelNeeds, worker: WorkerPlan) -> Usage:
    """Without the mapped weights, which all workers share."""
    outputs = needs.output_per_slot * worker.slots
    process = needs.process + _RUNTIME
    if not worker.gpus:
        return Usage(
            weights=(_packed(needs, worker) or needs.repacked) + needs.attached,
            cache=_cache(needs, worker, len(needs.layers) - 1),
            compute=_compute(needs, worker) + outputs + _kernel_buffers(needs, worker),
            overhead=process,
        )
    on_cpu = len(needs.layers) - sum(worker.gpu_layers)
    compute = _compute(needs, worker) if on_cpu or worker.experts_in_ram else _mask(needs, worker)
    return Usage(
        weights=needs.size_of_experts(worker.experts_in_ram),
        cache=_cache(needs, worker, on_cpu),
        compute=worker.contexts * (outputs + compute),
        overhead=process + _GPU_HOST,
    )


def shared_weights(needs: ModelNeeds, workers: list[WorkerPlan]) -> int:
    """The part of the mapped file that must stay in RAM."""
    on_gpu = min(sum(worker.gpu_layers) for worker in workers)
    if _packed(needs, workers[0]):
        return needs.file_size  # small batches still read it
    if not on_gpu:
        return needs.file_size - min(needs.repacked, needs.file_size - needs.input_layer)
    return needs.input_layer + sum(needs.layers[: len(needs.layers) - on_gpu])


def total_ram(needs: ModelNeeds, workers: list[WorkerPlan]) -> int:
    total = shared_weights(needs, workers)
    for worker in workers:
        total += ram_usage(needs, worker).total
        on_gpus = zip(worker.gpus, gpu_usage(needs, worker), strict=True)
        total += sum(usage.total for gpu, usage in on_gpus if gpu.shares_ram)
    return total


def total_vram(needs: ModelNeeds, workers: list[WorkerPlan]) -> dict[Gpu, int]:
    totals: dict[Gpu, int] = {}
    for worker in workers:
        for gpu, usage in zip(worker.gpus, gpu_usage(needs, worker), strict=True):
            totals[gpu] = totals.get(gpu, 0) + usage.total
    return totals


def _rounded(cells: float) -> int:
    return math.ceil(max(1, cells) / CELL_STEP) * CELL_STEP


def cells_for(shape: JobShape, slots: int, longest: int, answer: float = USUAL_ANSWER) -> int:
    """Room for the longest row and for typical ones in all other slots, beside it."""
    typical = shape.fresh / shape.sequences + min(shape.output, answer)
    # A document is held once however many rows ask about it, but the slots span several.
    others = (slots - 1) * typical * _SLACK + min(slots - 1, 2) * shape.partly_shared
    return _rounded(min(longest + others, slots * longest))


def largest_fitting(
    worker: WorkerPlan, shape: JobShape, fits: Callable[[WorkerPlan], bool], fixed_slots: bool
) -> WorkerPlan | None:
    """Give up spare cache first, and then slots. The longest row always has room."""
    smallest = _rounded(shape.longest)

    def sized(slots: int) -> WorkerPlan:
        return replace(worker, slots=slots, kv_tokens=cells_for(shape, slots, shape.longest))

    # Spare VRAM costs nothing, but RAM takes time to clear and others may want it.
    answer = shape.output if worker.gpus else USUAL_ANSWER
    cells = cells_for(shape, worker.slots, max(shape.ceiling, shape.longest), answer)
    if fits(roomy := replace(worker, kv_tokens=cells)):
        return roomy
    if not fixed_slots:
        slots = _last_that_fits(range(1, worker.slots + 1), lambda count: fits(sized(count)))
        if not slots:
            return None
        worker = sized(slots)
    # Whatever memory is left goes to the cache, for a row that the sample missed.
    sizes = range(smallest, roomy.kv_tokens + 1, CELL_STEP)
    cells = _last_that_fits(sizes, lambda size: fits(replace(worker, kv_tokens=size)))
    return replace(worker, kv_tokens=cells) if cells else None


def _last_that_fits(sizes: range, fits: Callable[[int], bool]) -> int:
    """0 if none does."""
    count = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[count - 1] if count else 0
