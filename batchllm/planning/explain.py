"""A plan as plain data, for `plan --json`, the history and the report."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from batchllm.planning import footprint
from batchllm.planning.plan import Plan


def describe_workers(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "device": worker.device,
            "threads": worker.threads,
            "contexts": worker.contexts,
            "slots": worker.all_slots,
            "kv_tokens": worker.kv_tokens * worker.contexts,
            "batch_tokens": worker.batch_tokens,
            "cpus": list(worker.cpus),
            "gpus": [gpu.uuid or gpu.name for gpu in worker.gpus],
            "gpu_layers": list(worker.gpu_layers),
            "experts_in_ram": list(worker.experts_in_ram),
        }
        for worker in plan.workers
    ]


def describe_memory(plan: Plan) -> list[dict[str, Any]]:
    """The predicted peak on each device, in bytes, summed over the workers."""
    needs, workers = plan.problem.needs, list(plan.workers)
    free = {"RAM": plan.problem.machine.ram.free}
    used = {"RAM": Counter(weights=footprint.shared_weights(needs, workers))}
    for worker in workers:
        used["RAM"].update(asdict(footprint.ram_usage(needs, worker)))
        for gpu, usage in zip(worker.gpus, footprint.gpu_usage(needs, worker), strict=True):
            name = "RAM" if gpu.shares_ram else f"{gpu.name.lower()} ({gpu.description})"
            free.setdefault(name, gpu.free)
            used.setdefault(name, Counter()).update(asdict(usage))
    return [
        {"device": name, **parts, "total": parts.total(), "free": free[name]}
        for name, parts in used.items()
    ]


def describe(plan: Plan) -> dict[str, Any]:
    shape = plan.problem.shape
    return {
        "weight_format": plan.problem.needs.weight_format,
        "widened": plan.widened,
        "kernels": asdict(kernels) if (kernels := plan.workers[0].kernels) else "ggml",
        "workers": describe_workers(plan),
        "reasons": list(plan.reasons),
        "warnings": list(plan.warnings),
        "memory": describe_memory(plan),
        "tokens": {
            "requests": shape.requests,
            "prompt": round(shape.requests * shape.prompt),
            "prompt_to_compute": round(shape.requests * shape.fresh),
            "output_at_most": round(shape.requests * shape.output),
            "longest_row": shape.longest,
            "prefix_reuse": round(1 - shape.fresh / shape.prompt, 4),
        },
    }
