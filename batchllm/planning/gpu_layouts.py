"""Layouts on GPUs, from best to worst: replicas, splits, experts in RAM, layers on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from batchllm.planning.experts import expert_layouts
from batchllm.planning.fitting import sized
from batchllm.planning.footprint import GPU_CONTEXT
from batchllm.planning.layouts import GPU_BATCH, SMALL_GPU_BATCH, WorkerLayout, base_worker
from batchllm.planning.plan import Problem
from batchllm.sizing import GIB, MAX_SLOTS, SCAN_THREADS, Gpu, WorkerPlan

_FIXED_VRAM = GPU_CONTEXT + GIB // 4  # about what a card needs before its first layer
_USEFUL_SLOTS = 4  # a split over one more card beats a replica with fewer
_SLOTS_TO_TAKE_TURNS = 64  # in each context; smaller batches would cost more than the turns gain


def gpu_layouts(problem: Problem, gpus: list[Gpu]) -> Iterator[WorkerLayout]:
    layers, wishes = len(problem.needs.layers), problem.wishes

    def best(
        cards: list[Gpu], copies: int, min_slots: int, workers: int, contexts: int = 1
    ) -> list[WorkerPlan]:
        """That many workers on the cards, with the large batch unless it costs slots."""
        options = []
        for batch in (GPU_BATCH, SMALL_GPU_BATCH):
            worker = replace(gpu_worker(problem, cards, layers, batch, workers), contexts=contexts)
            if fitting := sized(problem, WorkerLayout([worker] * copies, "", min_slots)):
                options.append((fitting[0].slots * (1.25 if batch == GPU_BATCH else 1), worker))
        return [max(options, key=lambda option: option[0])[1]] * copies if options else []

    most = wishes.workers or problem.machine.cpu.threads
    for min_slots in (_USEFUL_SLOTS, 1):
        # The fewest cards that hold the model form a group, and so on with the cards left over.
        groups: list[list[Gpu]] = []
        group: list[Gpu] = []
        for gpu in gpus:
            group.append(gpu)
            if len(groups) < most and best(group, 1, min_slots, len(gpus)):
                groups.append(group)
                group = []
        if not wishes.workers:
            groups = groups[: max(1, problem.shape.requests // _USEFUL_SLOTS)]
        for count in range(len(groups), 0, -1):
            chosen = groups[:count]
            if total := wishes.workers:
                copies = [len(range(n, total, count)) for n in range(count)]
                yield _joined([best(g, c, 1, total) for g, c in zip(chosen, copies, strict=True)])
                continue
            single = [best(group, 1, 1, count) for group in chosen]
            if _may_take_turns(problem, count):
                double = [best(group, 1, _SLOTS_TO_TAKE_TURNS, count, 2) for group in chosen]
                yield _joined([two or one for two, one in zip(double, single, strict=True)])
            yield _joined(single)
        if min_slots > 1:  # a few experts in RAM cost less than having next to no slots
            yield from _expert_layouts(problem, gpus)

    yield from _partial_layouts(problem, gpus)


def _may_take_turns(problem: Problem, workers: int) -> bool:
    has_failed = problem.cautious or problem.slot_cap
    return not has_failed and problem.shape.requests >= 2 * workers * MAX_SLOTS


def _expert_layouts(problem: Problem, gpus: list[Gpu]) -> Iterator[WorkerLayout]:
    layers, count = len(problem.needs.layers), problem.wishes.workers or 1
    threads = problem.wishes.threads or max(1, problem.machine.cpu.threads // count)

    def worker_with(batch: int) -> WorkerPlan:
        # The CPU computes the experts of small batches itself.
        return replace(gpu_worker(problem, gpus, layers, batch, count), threads=threads)

    if not any(gpu.shares_ram for gpu in gpus):
        yield from expert_layouts(problem, worker_with)


def _partial_layouts(problem: Problem, gpus: list[Gpu]) -> Iterator[WorkerLayout]:
    layers, count = len(problem.needs.layers), problem.wishes.workers or 1

    def layout(on_gpu: int, cards: int, min_slots: int = 1) -> WorkerLayout:
        return WorkerLayout(
            [gpu_worker(problem, gpus[:cards], on_gpu, SMALL_GPU_BATCH, count)] * count,
            "the model does not fit in the free VRAM",
            min_slots,
            f"Partial offload: only {on_gpu} of {layers} layers are on the GPU. The others "
            "run on the CPU, which is many times slower. A smaller quantization may fit whole.",
        )

    options = [(n, cards) for n in range(layers - 1, 0, -1) for cards in range(len(gpus), 0, -1)]
    if most := next((option for option in options if sized(problem, layout(*option))), None):
        # A tenth of the layers may give way to slots.
        fewest = max(1, most[0] * 9 // 10)
        yield from (layout(n, most[1], 4 * _USEFUL_SLOTS) for n in range(most[0], fewest - 1, -1))
        yield layout(fewest, most[1])
    yield from (layout(*option) for option in options)


def _joined(groups: list[list[WorkerPlan]]) -> WorkerLayout:
    workers = [worker for group in groups for worker in group] if all(groups) else []
    if any(len(worker.gpus) > 1 for worker in workers):
        reason = "the model needs several cards, and is split by their free memory"
    else:
        reason = "the model fits one card, so each card gets a replica"
    return WorkerLayout(workers, reason)


def gpu_worker(
    problem: Problem, cards: list[Gpu], layers: int, batch: int, workers: int
) -> WorkerPlan:
    """One worker with its layers spread over the cards in proportion to their free memory."""
    room = [max(1, card.free - _FIXED_VRAM) for card in cards]
    ends = [round(layers * upto / sum(room)) for upto in accumulate(room)]
    counts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    used = [(card, count) for card, count in zip(cards, counts, strict=True) if count]
    threads = max(1, problem.machine.cpu.threads // workers)
    if layers == len(problem.needs.layers):
        threads = min(threads, SCAN_THREADS)
    return replace(
        base_worker(problem, workers, MAX_SLOTS, batch, threads),
        gpus=tuple(card for card, _ in used),
        gpu_layers=tuple(count for _, count in used),
    )
