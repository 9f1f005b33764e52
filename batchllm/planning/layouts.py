"""A layout of workers, before their slots and caches are sized, and the layouts on a CPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from batchllm.planning.cpu import Cpu
from batchllm.planning.plan import Problem
from batchllm.sizing import GIB, MAX_SLOTS, SHARED_BY_CHANCE, WorkerPlan

CPU_SLOTS = 128
CPU_BATCH, SMALL_CPU_BATCH = 512, 128
GPU_BATCH, SMALL_GPU_BATCH = 2048, 512
_THREADS_PER_GIB = 4  # small matrices keep few threads busy
_PACKED_WEIGHTS_PER_THREAD = 200e6
_MAX_THREADS, _MAX_PACKED_THREADS = 16, 32
_MAX_CPU_WORKERS = 32
_MIN_ROWS_PER_WORKER = 8
_USEFUL_SLOTS = 16  # if memory leaves each worker fewer, fewer workers do better


@dataclass(frozen=True)
class WorkerLayout:
    workers: list[WorkerPlan]
    reason: str
    min_slots: int = 1  # with fewer for each worker, the next layout is the better one
    warning: str | None = None


def base_worker(problem: Problem, share: int, slots: int, batch: int, threads: int) -> WorkerPlan:
    shape = problem.shape
    slots = min(slots, math.ceil(shape.requests * shape.sequences / share))
    slots = max(1, min(problem.wishes.slots or slots, problem.slot_cap or MAX_SLOTS))
    # A text to embed goes into one batch, and the sample may have missed the longest.
    block = max(shape.largest_block, shape.ceiling if problem.needs.embedding_width else 0)
    batch = max(batch, slots, block)
    threads = problem.wishes.threads or threads
    worker = WorkerPlan(threads, slots, 0, batch, problem.wishes.kv_type, kernels=problem.kernels)
    return _with_small_window_cache(problem, worker)


def _with_small_window_cache(problem: Problem, worker: WorkerPlan) -> WorkerPlan:
    """For rows that are longer than the window, and that share little but their instruction."""
    needs, shape = problem.needs, problem.shape
    has_windows = needs.window_kv_per_token and not (needs.state_per_slot or needs.embedding_width)
    # A row's own snapshot would share all of its cells.
    shares_little = shape.sequences == 1 and shape.partly_shared <= max(8, shape.fresh / 50)
    if not (has_windows and shares_little and shape.fresh + shape.usual_output > needs.window):
        return worker
    small = replace(worker, max_shared=shape.shared_by_all + SHARED_BY_CHANCE)
    spare_ids = small.sequence_ids(needs.window) - small.slots
    slots = min(small.slots, MAX_SLOTS - spare_ids)
    loses_slots = slots < (problem.wishes.slots or small.slots // 2 or 1)
    return worker if loses_slots else replace(small, slots=slots)


def cpu_slots(problem: Problem) -> int:
    """Slots spread the reading of the weights, which gains little once their states are larger."""
    needs = problem.needs
    rows = max(_USEFUL_SLOTS, needs.parameters // max(1, needs.state_per_slot))
    return min(CPU_SLOTS, math.ceil(rows * problem.shape.sequences))


def _threads_of_a_worker(problem: Problem) -> int:
    needs = problem.needs
    if problem.kernels and problem.kernels.bits:  # each worker would pack a copy of its own
        return min(_MAX_PACKED_THREADS, math.ceil(needs.parameters / _PACKED_WEIGHTS_PER_THREAD))
    # A wide number format gives a thread no more to compute.
    weights = min(needs.file_size, needs.parameters) + needs.attached
    return min(_MAX_THREADS, math.ceil(_THREADS_PER_GIB * weights / GIB))


def cpu_layouts(problem: Problem) -> Iterator[WorkerLayout]:
    """From the most workers to the fewest."""
    cpu, wishes = problem.machine.cpu, problem.wishes
    each = _threads_of_a_worker(problem)
    by_width = max(math.ceil(cpu.threads / each), min(len(cpu.nodes), cpu.threads))
    by_rows = max(1, problem.shape.requests // _MIN_ROWS_PER_WORKER)
    most = min(by_width, by_rows, _MAX_CPU_WORKERS)
    fixed = wishes.workers or (1 if wishes.threads else None)
    for count in [fixed] if fixed else range(most, 0, -1):
        workers = [
            replace(
                base_worker(problem, count, cpu_slots(problem), SMALL_CPU_BATCH, threads),
                cpus=cpus,
                numa_node=None if fixed else node,
            )
            for threads, cpus, node in _pinned(cpu, count)
        ]
        if fixed:
            reason = "as `resources` asks"
            pinned = all(worker.threads <= len(worker.cpus) for worker in workers)
            workers = workers if pinned else [replace(worker, cpus=()) for worker in workers]
        elif sum(worker.threads for worker in workers) < cpu.threads * 0.9 and count > 1:
            continue  # this count does not divide over the NUMA nodes
        elif count < most:
            reason = "more would not fit in memory, or not spread over the NUMA nodes"
        elif by_rows < by_width:
            reason = "the job is too small for more"
        else:
            reason = f"a model of this size keeps about {each} busy; none spans NUMA nodes"
            reason = reason.replace(" busy", " thread busy" if each == 1 else " threads busy")
        # The large batch is worth less than any of the slots that its memory may cost.
        large = [replace(w, batch_tokens=max(w.batch_tokens, CPU_BATCH)) for w in workers]
        yield WorkerLayout(large, reason, min_slots=MAX_SLOTS)
        yield WorkerLayout(workers, reason, min_slots=1 if fixed or count == 1 else _USEFUL_SLOTS)


def _pinned(cpu: Cpu, count: int) -> list[tuple[int, tuple[int, ...], int]]:
    """Each worker's threads, CPUs and node. Under a quota it gets more CPUs than threads."""
    per_node = [0] * len(cpu.nodes)
    for _ in range(count):
        roomiest = max(
            range(len(per_node)),
            key=lambda n: (not per_node[n], len(cpu.nodes[n]) / (per_node[n] + 1)),
        )
        per_node[roomiest] += 1
    shares = [
        node[len(node) * index // workers : len(node) * (index + 1) // workers]
        for node, workers in zip(cpu.nodes, per_node, strict=True)
        for index in range(workers)
    ]
    nodes = [node for node, workers in enumerate(per_node) for _ in range(workers)]
    threads = [1] * count
    for _ in range(cpu.threads - count):
        roomiest = max(range(count), key=lambda n: len(shares[n]) / (threads[n] + 1))
        threads[roomiest] += threads[roomiest] < len(shares[roomiest])
    return [
        (number, tuple(cpu for core in share for cpu in core), node)
        for number, share, node in zip(threads, shares, nodes, strict=True)
    ]
