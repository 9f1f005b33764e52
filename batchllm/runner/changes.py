"""Tells why a run has something to compute, and notes in the manifest what it runs with."""

import logging

from batchllm.runner.answering import Answering
from batchllm.runner.identity import changes, description
from batchllm.runner.workspace import Workspace
from batchllm.store.manifest import FORMAT, updating_manifest

log = logging.getLogger("batchllm")


def say_what_changed(workspace: Workspace, answering: Answering) -> None:
    with updating_manifest(workspace.layout) as manifest:
        reads_anew = manifest.format < FORMAT and _say_new_readings(workspace)
        manifest.format = FORMAT
        for task, identity in workspace.identities.items():
            before = manifest.tasks.get(task.label)
            now = description(task, identity, workspace.job.spec.resources.kv_type)
            manifest.tasks[task.label] = now
            to_do = answering.to_do(task)
            if before is None or not to_do.any():
                continue
            cause = "rows are new, edited or unfinished"
            if changed := changes(before, now) + ["the reading of the inputs"] * reads_anew:
                cause = f"{', '.join(changed)} changed"
            elif answering.retry_failed:
                cause = "failed rows are tried again"
            log.info(
                f"{task.label}: {cause}: {to_do.sum():,} of {to_do.size:,} answers to compute."
            )


def _say_new_readings(workspace: Workspace) -> bool:
    examples = {how: file.name for file in reversed(workspace.files) for how in file.new_readings}
    for how, name in sorted(examples.items()):
        log.info(f"This version reads {name} differently: {how}.")
    return bool(examples)
