"""A job's input files as they were when it listed them."""

import time
from pathlib import Path

from batchllm.disk import signature
from batchllm.inputs.files import InputFile
from batchllm.inputs.finding import find_files
from batchllm.job.spec import Spec

Signature = list[int] | None  # None for a table, and for a file that is gone
_SECOND = 10**9


def signature_of(path: Path) -> Signature:
    try:
        return signature(path)
    except FileNotFoundError:  # merged, or taken out of an inbox
        return None


class Snapshot:
    """Make it before reading the inputs, so that a write during the reading is noticed."""

    def __init__(self, spec: Spec, just_listed: list[InputFile] | None = None) -> None:
        self._spec, self._taken_at = spec, time.time_ns()
        self.files = just_listed or find_files(spec)
        self._signatures = {
            str(file.path): signature_of(file.path) for file in self.files if _is_on_a_disk(file)
        }
        self._versions = {f.remote.url: f.remote.version for f in self.files if f.remote}

    def size(self, file: InputFile) -> int:
        if file.remote:
            return file.remote.size or 0
        found = self._signatures.get(str(file.path))
        return found[0] if found else 0

    def changed_at(self, file: InputFile) -> int:
        if file.remote:
            return file.remote.changed_at
        found = self._signatures.get(str(file.path))
        return found[2] if found else 0

    def reliable_signature(self, file: InputFile) -> object:
        """Where times are whole seconds, a file can change again within the same one."""
        if file.remote:
            return file.remote.version and [file.remote.url, file.remote.version]
        changed_at = self.changed_at(file)
        is_too_recent = changed_at % _SECOND == 0 and self._taken_at - changed_at < 2 * _SECOND
        return None if is_too_recent else self._signatures.get(str(file.path))

    def has_changed(self, file: InputFile) -> bool:
        """The reading of a remote object notices that itself."""
        return _is_on_a_disk(file) and signature_of(file.path) != self._signatures[str(file.path)]

    def is_outdated(self) -> bool:
        now = Snapshot(self._spec)
        return (now._signatures, now._versions) != (self._signatures, self._versions)


def _is_on_a_disk(file: InputFile) -> bool:
    return file.options.table is None and not file.remote
