"""Tells why a run has something to compute, and notes in the manifest what it runs with."""

import logging

from batchllm.job.tasks import Task
from batchllm.pipeline.identity import changes, description
from batchllm.pipeline.request_table import Mask
from batchllm.pipeline.tallies import Tally
from batchllm.pipeline.workspace import Workspace
from batchllm.store.manifest import FORMAT, updating_manifest

log = logging.getLogger("batchllm")


class Changes:
    def __init__(self, workspace: Workspace, settled: list[Tally], retry_failed: bool) -> None:
        """`settled` are the tallies of the units that the run does not open."""
        self._causes: dict[Task, str] = {}
        self._settled_entries = {
            task: sum(tally.entries[number] for tally in settled)
            for number, task in enumerate(workspace.job.tasks)
        }
        usual = (
            "failed rows are tried again" if retry_failed else "rows are new, edited or unfinished"
        )
        with updating_manifest(workspace.layout) as manifest:
            reads_anew = manifest.format < FORMAT and _say_new_readings(workspace)
            manifest.format = FORMAT
            for task, identity in workspace.identities.items():
                now = description(task, identity, workspace.job.spec.resources.kv_type)
                if (before := manifest.tasks.get(task.label)) is not None:
                    changed = changes(before, now)
                    changed += ["the reading of the inputs"] if reads_anew else []
                    self._causes[task] = f"{', '.join(changed)} changed" if changed else usual
                manifest.tasks[task.label] = now

    def say(self, task: Task, to_do: Mask) -> None:
        if task in self._causes and to_do.any():
            share = f"{to_do.sum():,} of {to_do.size + self._settled_entries[task]:,}"
            log.info(f"{task.label}: {self._causes[task]}: {share} answers to compute.")


def _say_new_readings(workspace: Workspace) -> bool:
    files = reversed(workspace.snapshot.files)
    examples = {how: file.name for file in files for how in file.new_readings}
    for how, name in sorted(examples.items()):
        log.info(f"This version reads {name} differently: {how}.")
    return bool(examples)
