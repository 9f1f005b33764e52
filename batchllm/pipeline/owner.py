"""Whose rows an output has kept. Another job with `accumulate` would take them for its own."""

import os
from typing import Any

from batchllm.errors import ResourceError
from batchllm.inputs.finding import pattern_of
from batchllm.job.tasks import Job
from batchllm.layout import OutputLayout
from batchllm.store.manifest import Manifest


def take_ownership(job: Job, manifest: Manifest) -> None:
    refuse_another_owner(job, manifest)
    if _is_checked(job) and not _other_file(job, manifest.owner):
        manifest.owner = _described(job)


def _other_file(job: Job, recorded: dict[str, Any]) -> str | None:
    """The owner's job file, if it is still there and is not this job's."""
    if not recorded.get("file") or recorded["file"] == _described(job)["file"]:
        return None
    path = os.path.normpath(job.output.resolve() / recorded["file"])
    return path if os.path.exists(path) else None


def refuse_another_owner(job: Job, manifest: Manifest) -> None:
    """A job may be edited or renamed, and a copy of it may try another prompt on the same rows."""
    recorded, own = manifest.owner, _described(job)
    if not _is_checked(job) or not recorded or recorded["inputs"] == own["inputs"]:
        return
    other = _other_file(job, recorded)
    if not recorded["file"] or not own["file"]:  # a dict has no name to go by
        other = "another job" if recorded["prompts"] != own["prompts"] else None
    if other:
        raise ResourceError(
            f"{job.output} holds the rows that `accumulate` kept for {other}, which has other "
            "inputs. Give this job an `output` of its own."
        )


def _is_checked(job: Job) -> bool:
    """A frozen job was checked when it was submitted."""
    is_frozen = job.path is not None and job.path.is_relative_to(OutputLayout(job.output).slurm)
    return job.spec.accumulate and not is_frozen


def _described(job: Job) -> dict[str, Any]:
    """Paths are relative, so that the whole project can move."""
    output = job.output.resolve()
    inputs = (pattern_of(entry).resolve() for entry in job.spec.inputs)
    return {
        "file": job.path and os.path.relpath(job.path.resolve(), output),
        "inputs": sorted(os.path.relpath(path, output) for path in inputs),
        "prompts": [step.keys.prompt for step in job.steps],
    }
