"""Tasks that share one set of workers, and the plan for them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from batchllm.errors import ModelError
from batchllm.job.machine_spec import Resources
from batchllm.job.tasks import Task
from batchllm.models import widened
from batchllm.pipeline.identity import FileWatch, write_as
from batchllm.pipeline.workspace import Workspace
from batchllm.planning.cpu import read_cpu
from batchllm.planning.gpus import nvidia_cards, visible_gpus
from batchllm.planning.machine import Machine, gpus_to_use
from batchllm.planning.memory import read_ram
from batchllm.planning.plan import Plan, Problem, WeightCache
from batchllm.planning.planner import make_plan
from batchllm.sizing import Sample, private_memory
from batchllm.workers.child import Child
from batchllm.workers.kernel_cache import kernel_code
from batchllm.workers.protocol import Assignment
from batchllm.workers.spare_child import SpareChild

LogPath = Callable[[str], Path]
NO_SAMPLE = Sample(1, [], [])


@dataclass(frozen=True)
class TaskGroup:
    wave: int
    tasks: list[Task]
    assignment: Assignment
    digest: str
    watch: FileWatch

    @property
    def label(self) -> str:
        names = ", ".join(dict.fromkeys(task.name for task in self.tasks))
        steps = ", ".join(dict.fromkeys(task.step.name for task in self.tasks if task.step.name))
        return f"{names} / {steps}" if steps else names


def groups_of(workspace: Workspace) -> list[TaskGroup]:
    """In the order in which they run: by wave, and then by model."""
    gathered: dict[object, list[Task]] = {}
    for task in sorted(workspace.job.tasks, key=lambda task: task.step.wave):
        files = workspace.identities[task].files
        # Steps with and without images can share workers, so the projector is left out here.
        key = (task.step.wave, task.name, files and replace(files, mmproj=None), task.settings.task)
        gathered.setdefault((*key, task.model.mmproj, task.settings.pooling), []).append(task)
    groups = []
    today = datetime.fromisoformat(workspace.manifest.created)
    for tasks in gathered.values():
        identities = (workspace.identities[task] for task in tasks)
        identity = max(identities, key=lambda identity: bool(identity.projector))
        assert identity.files
        steps = [replace(task.settings, explains=workspace.explains) for task in tasks]
        assignment = Assignment(identity.files, steps, today)
        digest, watch = identity.shaping["weights"], FileWatch(identity)
        groups.append(TaskGroup(tasks[0].step.wave, tasks, assignment, digest, watch))
    return groups


def survey(probe: Child, resources: Resources) -> Machine:
    """Call it before the probe has touched a GPU, which takes some of its memory."""
    cards = [] if resources.device == "cpu" else nvidia_cards()
    build = probe.call("describe_build", not cards)
    gpus = [] if resources.device == "cpu" else visible_gpus(build, cards, os.environ)
    return Machine(read_cpu(), read_ram(resources.memory), build, tuple(gpus))


def plan_group(
    group: TaskGroup,
    sample: Sample,
    resources: Resources,
    spare: SpareChild,
    log: Path,
    slot_cap: int | None,
    cautious: bool,
) -> Plan:
    group.watch.check()
    probe = spare.probe(log, hide_gpus=resources.device == "cpu")
    machine = survey(probe, resources)
    freest = max(gpus_to_use(machine, resources.device), key=lambda g: g.free, default=None)
    sees = sample.has_images or any(task.step.keys.images for task in group.tasks)
    assignment = group.assignment if sees else _without_projector(group.assignment)
    needs, shape = probe.call(
        "inspect", assignment, sample, freest and freest.name, resources.kv_type
    )
    if len(machine.gpus) == len(machine.build.gpus) == 1:
        spare.holds_the_gpu = True
    elif machine.gpus:
        spare.dismiss()  # it holds VRAM, and sees other cards than a worker may
    ram = read_ram(resources.memory, returned=private_memory(probe.process.pid))
    machine = replace(machine, ram=ram)
    cache = WeightCache(widened.room(), widened.formats_at_hand(group.digest))
    return make_plan(Problem(machine, needs, shape, resources, cache, slot_cap, cautious))


def _without_projector(assignment: Assignment) -> Assignment:
    """Rows' own messages may hold images. While none does, the projector would only take memory."""
    return replace(assignment, files=replace(assignment.files, mmproj=None))


def check_embedding_widths(plans: list[tuple[TaskGroup, Plan]]) -> None:
    widths: dict[str | None, dict[str, int]] = {}
    for group, plan in plans:
        for task in group.tasks if group.assignment.embeds else []:
            widths.setdefault(task.step.name, {})[task.name] = plan.problem.needs.embedding_width
    for by_model in widths.values():
        if len(set(by_model.values())) > 1:
            listed = ", ".join(f"{name} has {width}" for name, width in by_model.items())
            raise ModelError(
                f"The models' embeddings differ in width ({listed}), and one column cannot hold "
                "both. Give each model a job and an `output` of its own."
            )


def as_planned(group: TaskGroup, plan: Plan, log_path: LogPath) -> Assignment:
    """The assignment with the kernels, or the wider weights, that the plan chose."""
    assignment = replace(group.assignment, is_on_trial=plan.is_on_trial)
    if not plan.problem.needs.encodes_images:
        assignment = _without_projector(assignment)
    if kernels := plan.workers[0].kernels:
        return replace(assignment, kernel_code=kernel_code(kernels.instructions))
    if not plan.widened:
        return assignment
    files, needs = assignment.files, plan.problem.needs

    def write(target: Path) -> None:
        write_as(Path(files.path), target, needs.weight_format, log_path("probe"), widen=True)
        group.watch.check()  # the copy is named by the hash

    path = widened.widened_copy(group.digest, needs.weight_format, needs.file_size, write)
    return replace(assignment, files=replace(files, path=str(path)))
