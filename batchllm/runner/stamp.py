"""Lets a run see that nothing has changed since the last one, without reading the inputs."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

from batchllm import __version__
from batchllm.disk import read_note, signature, write_note
from batchllm.job.inputs.files import InputFile, find_files
from batchllm.runner.workspace import Workspace
from batchllm.store.kept_files import kept_files
from batchllm.store.manifest import FORMAT

_NOT_IN_THE_RESULTS = {"inputs", "slurm", "checkpoint_seconds", "max_failed", "extends"}
_SECOND = 10**9


def signatures_of(paths: list[Path]) -> list[list[int] | None]:
    found: list[list[int] | None] = []
    for path in paths:
        try:
            found.append(signature(path))
        except FileNotFoundError:  # merged, or taken out of an inbox
            found.append(None)
    return found


def _files_now(files: list[InputFile]) -> tuple[list[Path], list[list[int] | None]]:
    paths = [file.path for file in files if file.format != "table"]
    return paths, signatures_of(paths)


class Stamp:
    def __init__(self, workspace: Workspace) -> None:
        """Make it before reading the inputs, so that a write during the reading is noticed."""
        self._workspace, job = workspace, workspace.job
        self._inputs = None
        self._results = signatures_of([workspace.layout.results])
        self._files = _files_now(workspace.files)
        if any(step.keys.images for step in job.steps):
            return  # only the rows say which image files matter
        if any(file.format == "table" for file in workspace.files):
            return
        signatures = list(filter(None, self._files[1]))
        if len(signatures) < len(workspace.files):
            return  # one has gone since they were listed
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
        self._inputs = [__version__, FORMAT, spec, modelfiles, files, signatures]

    def is_overtaken(self) -> bool:
        """Whether another shard has stored rows, or published newer inputs, since this was made."""
        workspace = self._workspace
        if workspace.kept and workspace.kept.files.paths != kept_files(workspace.layout):
            return True
        if self._results == signatures_of([workspace.layout.results]):
            return False
        return self._files != _files_now(find_files(workspace.job.spec))

    def of_the_log(self) -> list[Any]:
        workspace = self._workspace
        setups = [identity.setup for identity in workspace.identities.values()]
        paths = [part for setup in setups for part in workspace.log.parts(setup)]
        paths += kept_files(workspace.layout)
        return [setups, [path.name for path in paths], signatures_of(paths)]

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
        return dict(note["counts"]) if digest and note.get("digest") == digest else None

    def record(self, of_the_log: list[Any], counts: dict[str, int], fence: Path) -> None:
        if digest := self._digest(of_the_log):
            note = {"digest": digest, "counts": counts}
            write_note(self._workspace.layout.published, note, fence)
