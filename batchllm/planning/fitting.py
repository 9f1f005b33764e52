"""Size a layout's slots and caches to the memory that is free."""

from collections import Counter

from batchllm.planning import footprint
from batchllm.planning.layouts import WorkerLayout
from batchllm.planning.plan import Problem
from batchllm.sizing import MIB, WorkerPlan


def usable(free: int) -> int:
    """Leaves a margin for what the estimate misses."""
    return free - max(32 * MIB, free // 25)


def sized(problem: Problem, layout: WorkerLayout) -> list[WorkerPlan] | None:
    """Give each worker the most slots that fit its equal share of the RAM and of its cards."""
    needs, count = problem.needs, len(layout.workers)
    sharers = Counter(gpu for worker in layout.workers for gpu in worker.gpus)
    shared = footprint.shared_weights(needs, layout.workers)
    ram = (usable(problem.machine.ram.free) - shared) // count

    def fits(worker: WorkerPlan) -> bool:
        own_ram = footprint.total_ram(needs, [worker]) - footprint.shared_weights(needs, [worker])
        on_cards = footprint.total_vram(needs, [worker]).items()
        return own_ram <= ram and all(size * sharers[g] <= usable(g.free) for g, size in on_cards)

    workers = []
    for worker in layout.workers:
        fitting = footprint.largest_fitting(worker, problem.shape, fits, bool(problem.wishes.slots))
        if not fitting or fitting.slots < min(layout.min_slots, worker.slots):
            return None
        workers.append(fitting)
    return workers
