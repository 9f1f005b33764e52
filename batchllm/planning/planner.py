"""A pure function from the machine, the model and the job to workers and their sizes."""

from collections.abc import Iterator
from dataclasses import replace

from batchllm.planning.fitting import sized
from batchllm.planning.gpu_layouts import gpu_layouts
from batchllm.planning.kernels import kernel_options
from batchllm.planning.layouts import WorkerLayout, cpu_layouts
from batchllm.planning.machine import gpus_to_use
from batchllm.planning.plan import Plan, Problem
from batchllm.planning.reasons import oversubscription, reasons_for, refusal
from batchllm.planning.widening import widening
from batchllm.sizing import MAX_SLOTS, Gpu


def make_plan(problem: Problem) -> Plan:
    gpus = gpus_to_use(problem.machine, problem.wishes.device)
    gpus = sorted(gpus, key=lambda gpu: -gpu.free)[: problem.wishes.gpus]
    plan, shape = _plan(problem, gpus), problem.shape
    if 0 < shape.usual < shape.longest:
        # A few long rows must not cost all the others their slots, or their place on the GPU.
        usual = replace(shape, longest=shape.usual, has_outliers=True)
        if problem.needs.embedding_width:
            usual = replace(usual, largest_block=shape.usual, ceiling=shape.usual)
        without = _plan(replace(problem, shape=usual), gpus)
        if without and not (plan and _as_parallel(plan, without, 1 / 2)):
            plan, problem = without, without.problem
    if not plan:
        raise refusal(problem, gpus, _layouts(problem, gpus))
    plan, reason = _widened(plan, gpus) if gpus else _with_kernels(plan)
    return replace(plan, reasons=(*plan.reasons, reason))


def _widened(plan: Plan, gpus: list[Gpu]) -> tuple[Plan, str]:
    wider, reason = widening(plan)
    if not wider:
        return plan, reason
    other = _plan(replace(plan.problem, needs=wider), gpus)
    if other and _as_parallel(other, plan, 3 / 4):
        return replace(other, widened=True), reason
    kept = plan.problem.needs.weight_format
    return plan, f"{kept} weights: wider ones would cost too much memory"


def _with_kernels(plan: Plan) -> tuple[Plan, str]:
    for kernels, reason in kernel_options(plan):
        other = _plan(replace(plan.problem, kernels=kernels), []) if kernels else plan
        # Packed weights are several times faster, so they are worth most of the slots.
        if other and _as_parallel(other, plan, 1 / 8 if kernels and kernels.bits else 1 / 2):
            return other, reason
    raise AssertionError("ggml's kernels are always the last option")


def _as_parallel(other: Plan, plan: Plan, share_of_slots: float) -> bool:
    def devices(plan: Plan) -> set[tuple[str, int, bool]]:
        return {(w.device, sum(w.gpu_layers), bool(w.experts_in_ram)) for w in plan.workers}

    # A second context only hides Python's time, so slots past one context's most do not count.
    slots = [min(MAX_SLOTS, *(w.all_slots for w in each.workers)) for each in (other, plan)]
    return devices(other) == devices(plan) and slots[0] >= slots[1] * share_of_slots


def _layouts(problem: Problem, gpus: list[Gpu]) -> Iterator[WorkerLayout]:
    return gpu_layouts(problem, gpus) if gpus else cpu_layouts(problem)


def _plan(problem: Problem, gpus: list[Gpu]) -> Plan | None:
    for layout in _layouts(problem, gpus):
        if layout.workers and (workers := sized(problem, layout)):
            warnings = [layout.warning, *oversubscription(problem, gpus, workers)]
            reasons = reasons_for(problem, layout, workers)
            return Plan(problem, tuple(workers), tuple(reasons), tuple(filter(None, warnings)))
    return None
