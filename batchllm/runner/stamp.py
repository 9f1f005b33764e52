"""Lets a run see that nothing has changed since the last one, without reading the inputs."""

import hashlib
import json
import time
from typing import Any

from batchllm import __version__
from batchllm.disk import read_note, signature, write_json
from batchllm.records import CUTS
from batchllm.runner.workspace import Workspace
from batchllm.store.kept_rows import kept_files

_NOT_IN_THE_RESULTS = {"inputs", "slurm", "checkpoint_seconds", "max_failed", "extends"}
_SECOND = 10**9


class Stamp:
    def __init__(self, workspace: Workspace) -> None:
        """Make it before reading the inputs, so that a write during the reading is noticed."""
        self._workspace, job = workspace, workspace.job
        self._inputs = None
        if any(step.keys.images for step in job.steps):
            return  # only the rows say which image files matter
        if any(file.format == "table" for file in workspace.files):
            return
        signatures = [signature(file.path) for file in workspace.files]
        # Where times are whole seconds, a file can change again within the same one.
        if any(
            ns % _SECOND == 0 and time.time_ns() - ns < 2 * _SECOND for _, _, ns, _ in signatures
        ):
            return
        files = [
            (
                f.name,
                str(f.folder),
                f.format,
                f.options.encoding,
                f.options.delimiter,
                f.options.sheet,
            )
            for f in workspace.files
        ]
        modelfiles = [task.modelfile for task in job.tasks]
        spec = job.spec.model_dump_json(exclude=_NOT_IN_THE_RESULTS)
        self._inputs = [__version__, list(CUTS), spec, modelfiles, files, signatures]

    def of_the_log(self) -> list[Any]:
        workspace = self._workspace
        setups = [identity.setup for identity in workspace.identities.values()]
        parts = [[part.name for part in workspace.log.parts(setup)] for setup in setups]
        return [setups, parts, [signature(path) for path in kept_files(workspace.layout)]]

    def _digest(self, of_the_log: list[Any]) -> str | None:
        results = self._workspace.layout.results
        if self._inputs is None or not results.exists():
            return None
        state = json.dumps([self._inputs, of_the_log, signature(results)])
        return hashlib.sha256(state.encode()).hexdigest()

    def recorded_counts(self) -> dict[str, Any] | None:
        """The counts of the last publication, if nothing has changed since."""
        note = read_note(self._workspace.layout.published)
        digest = note and self._digest(self.of_the_log())
        return dict(note["counts"]) if digest and note["digest"] == digest else None

    def record(self, of_the_log: list[Any], counts: dict[str, int]) -> None:
        if digest := self._digest(of_the_log):
            note = {"digest": digest, "counts": counts}
            write_json(self._workspace.layout.published, note, self._workspace.scratch)
