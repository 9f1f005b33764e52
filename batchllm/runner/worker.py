"""A worker: load the model where the plan says, then answer requests until the parent ends it."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from batchllm.engine.intake import Intake
from batchllm.engine.llama.context import Context
from batchllm.engine.llama.model import Model
from batchllm.engine.llama.takeover import Takeover
from batchllm.engine.llama.vision import Projector
from batchllm.engine.loop import Engine
from batchllm.engine.scheduler import Limits
from batchllm.errors import ResourceError
from batchllm.records import Answer, Counters
from batchllm.runner.child_main import Link
from batchllm.runner.protocol import Assignment, Loading, Report
from batchllm.sizing import WorkerPlan

_REPORT_SECONDS = 0.25


def serve(link: Link, assignment: Assignment, plan: WorkerPlan) -> NoReturn:
    _pin(plan)

    def loading(share: float) -> bool:
        link.send(Loading(share))
        return True

    engine = load_engine(assignment, plan, loading)
    answers: list[tuple[int, Answer]] = []
    reported = 0.0
    while True:
        running_low = answers and engine.queued < plan.slots
        if running_low or not engine.busy or time.monotonic() - reported > _REPORT_SECONDS:
            link.send(Report(answers, engine.counters, len(engine.scheduler.running)))
            answers, engine.counters, reported = [], Counters(), time.monotonic()
        while not link.inbox.empty() or not engine.busy:
            if isinstance(message := link.inbox.get(), WorkerPlan):  # cores were lent to it
                _pin(message)
                engine.context.set_threads(message.threads)
            else:
                engine.requests += message
        answers += engine.step()


def _pin(plan: WorkerPlan) -> None:
    if plan.cpus and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # the cpuset may have shrunk since the plan
            os.sched_setaffinity(0, plan.cpus)


def load_engine(
    assignment: Assignment, plan: WorkerPlan, on_progress: Callable[[float], bool] = lambda _: True
) -> Engine:
    files = assignment.files
    # A CUDA worker sees only its own cards, numbered from 0.
    gpus = [f"CUDA{n}" if gpu.uuid else gpu.name for n, gpu in enumerate(plan.gpus)]
    # ggml's own rearranged copy of the weights would be a third, and one that we cannot read.
    repack = not (plan.kernels and plan.kernels.bits)
    model = Model(files.path, gpus, plan.gpu_layers, on_progress, use_extra_bufts=repack)
    check_placement(model.layer_devices(), dict(zip(gpus, plan.gpu_layers, strict=True)))
    takeover = None
    if plan.kernels:
        takeover = Takeover(assignment.kernel_code, plan.kernels, plan.threads)
    projector = files.mmproj and Projector(
        files.mmproj, model, plan.threads, plan.batch_tokens, takeover=takeover
    )
    context = Context(model, plan, assignment.embeds, projector or None, takeover)
    if files.lora:
        context.add_lora(files.lora)
    context.warm_up()
    limits = Limits(plan.slots, plan.kv_tokens, plan.batch_tokens, model.window)
    intake = Intake(model, assignment.steps, assignment.today, limits, projector or None)
    return Engine(context, intake, limits, plan.threads)


def check_placement(layer_devices: list[str], planned: dict[str, int]) -> None:
    found = Counter(device for device in layer_devices if device != "CPU")
    # llama.cpp splits by fractions, so a border between two cards may be off by one.
    close = all(abs(found[name] - layers) <= 1 for name, layers in planned.items())
    if found.total() != sum(planned.values()) or not close:
        raise ResourceError(
            f"The plan has the model's layers on {planned or 'the CPU'}, but llama.cpp put them on "
            f"{dict(Counter(layer_devices))}. Run `batchllm doctor`."
        )
