"""Load a worker's model and contexts as the plan says, and check that they came out that way."""

from collections import Counter
from collections.abc import Callable
from itertools import product

import numpy as np

from batchllm.engine.intake import Intake
from batchllm.engine.llama.context import Context, Floats
from batchllm.engine.llama.model import Model
from batchllm.engine.llama.takeover import Takeover
from batchllm.engine.llama.vision import Projector
from batchllm.engine.loop import Engine
from batchllm.engine.scheduler import Limits
from batchllm.engine.sequence import Run, Sequence
from batchllm.errors import ResourceError
from batchllm.sizing import WorkerPlan
from batchllm.workers.protocol import Assignment

_TRIAL_TOKENS = 48  # a GPU takes its path for large batches from 32
_TRIAL_ROWS, _TRIAL_STEPS = 4, 4  # CUDA records a graph once it has seen a batch repeat
_MAX_DIFFERENCE = 0.01  # of the largest output


def load_engines(
    assignment: Assignment, plan: WorkerPlan, on_progress: Callable[[float], bool] = lambda _: True
) -> list[Engine]:
    """One for each of the plan's contexts. They share the weights."""
    files = assignment.files
    # A CUDA worker sees only its own cards, numbered from 0.
    gpus = [f"CUDA{n}" if gpu.uuid else gpu.name for n, gpu in enumerate(plan.gpus)]
    # Neither our kernels nor a GPU can read weights that ggml has rearranged for the CPU.
    repack = not (plan.kernels and plan.kernels.bits) and not plan.experts_in_ram
    model = Model(
        files.path, gpus, plan.gpu_layers, on_progress, plan.experts_in_ram, use_extra_bufts=repack
    )
    check_placement(model.layer_devices(), dict(zip(gpus, plan.gpu_layers, strict=True)))
    _check_experts(model, plan)
    takeover = None
    if plan.kernels:
        takeover = Takeover(assignment.kernel_code, plan.kernels, plan.threads)
    projector = None
    if files.mmproj:
        projector = Projector(
            files.mmproj, model, plan.threads, plan.batch_tokens, takeover=takeover
        )
    adapter = model.load_lora(files.lora) if files.lora else None
    contexts = [
        Context(model, plan, assignment.embeds, projector, takeover, assignment.pooling)
        for _ in range(plan.contexts)
    ]
    for context in contexts:
        if adapter:
            context.set_lora(adapter)
        context.warm_up()
    if assignment.is_on_trial:
        _try_out(contexts, plan, 0 if assignment.embeds else _TRIAL_STEPS)
    limits = Limits(plan.slots, plan.kv_tokens, plan.batch_tokens, model.window, plan.max_shared)
    intake = Intake(model, assignment.steps, assignment.today, limits, projector)
    return [Engine(context, intake, limits, plan.threads) for context in contexts]


def check_placement(layer_devices: list[str], planned: dict[str, int]) -> None:
    found = Counter(device for device in layer_devices if device != "CPU")
    # llama.cpp splits by fractions, so a border between two cards may be off by one.
    close = all(abs(found[name] - layers) <= 1 for name, layers in planned.items())
    if found.total() != sum(planned.values()) or not close:
        raise ResourceError(
            f"The plan has the model's layers on {planned or 'the CPU'}, but llama.cpp put them on "
            f"{dict(Counter(layer_devices))}. Run `batchllm doctor`."
        )


def _check_experts(model: Model, plan: WorkerPlan) -> None:
    if (found := model.experts_in_ram()) != plan.experts_in_ram:
        raise ResourceError(
            f"The plan keeps the experts of layers {plan.experts_in_ram} in RAM, "
            f"but llama.cpp kept those of {found} there."
        )


def _try_out(contexts: list[Context], plan: WorkerPlan, steps: int) -> None:
    """A prefill and a few decoding steps, in all contexts at once."""
    rows = min(_TRIAL_ROWS, plan.slots)
    length = min(_TRIAL_TOKENS, plan.batch_tokens) // rows
    sequences = [Sequence(list(range(n, n + length)), length, slot=n) for n in range(rows)]
    start = 0
    for _ in range(1 + steps):
        batch = [Run(sequence, start, len(sequence.tokens)) for sequence in sequences]
        for context in contexts:
            context.compute(batch)
        _check_outputs(np.array([np.concatenate(context.outputs(batch)) for context in contexts]))
        start = len(sequences[0].tokens)
        for sequence in sequences:
            sequence.extend([start])
    for context, sequence in product(contexts, sequences):
        context.keep(sequence, 0)


def _check_outputs(outputs: Floats) -> None:
    """A row for each context."""
    outputs = outputs[:, ~np.isneginf(outputs[0])]  # tokens that the model must never write
    if not outputs.size or not np.isfinite(outputs).all():
        raise ResourceError("A trial batch gave numbers that are not finite.")
    if np.ptp(outputs, axis=0).max() > _MAX_DIFFERENCE * np.abs(outputs).max():
        raise ResourceError("A trial batch gave different numbers in two contexts.")
