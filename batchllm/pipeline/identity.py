"""Each task's model files, and the setup that names its answers in the log."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchllm.disk import digest_of, signature
from batchllm.errors import ModelError, StoppedError
from batchllm.job.tasks import Job, Task
from batchllm.models.gguf_files import model_digest, part_names
from batchllm.models.sources import NotFetchedError, Resolver
from batchllm.planning.cpu import read_cpu
from batchllm.records import LOSSY_CACHES, ModelFiles
from batchllm.store.manifest import Manifest
from batchllm.workers.child import NO_GPUS, Child

log = logging.getLogger("batchllm")
_FILES = {"weights": "path", "mmproj": "mmproj", "lora": "lora"}
_PROMPT_KEYS = ("system", "prompt", "each", "check", "when", "images", "truncate")
_DIGESTED_KEYS = ("definitions", "examples", "choices_from", "query")  # noted only where set


@dataclass(frozen=True)
class Identity:
    files: ModelFiles | None  # None if the model is not at hand, and was not to be fetched
    shaping: dict[str, Any]  # the files' digests and the settings
    # Its digest. Without `images` it is no part of the setup, but of each request that holds one.
    projector: str = ""

    @property
    def setup(self) -> str:
        return hashlib.sha256(json.dumps(self.shaping, sort_keys=True).encode()).hexdigest()[:24]


class FileWatch:
    """Answers are stored under a hash taken earlier, so the files must still have that hash."""

    def __init__(self, identity: Identity) -> None:
        digests = identity.shaping | {"mmproj": identity.projector}
        self._digests = {
            Path(getattr(identity.files, field)): digests[name]
            for name, field in _FILES.items()
            if identity.files and getattr(identity.files, field)
        }
        self._checked: dict[Path, list[list[int]]] = {}

    def check(self) -> None:
        for path, digest in self._digests.items():
            with suppress(FileNotFoundError):  # a worker may still have it open
                parts = [signature(path.with_name(name)) for name in part_names(path.name)]
                if self._checked.get(path) != parts and not _has_digest(path, digest):
                    raise StoppedError(
                        f"{path} changed during the run. No answer of the new file is stored; run "
                        "the job again to go on with it."
                    )
                self._checked[path] = parts


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return model_digest(path, log.info) == digest
    except ModelError:  # it is being written
        return False


def write_as(source: Path, target: Path, kind: str, log_path: Path, widen: bool = False) -> None:
    log.info(f"Writing {source.name} as {kind}, once.")
    with Child(log_path, env=NO_GPUS) as child:
        child.call("quantize", str(source), str(target), kind, read_cpu().threads, widen)


def identify(
    job: Job, manifest: Manifest, log_path: Path | None, refresh: bool = False
) -> dict[Task, Identity]:
    """Fetches the models if given a log to write. New hub commits are noted in `manifest`."""

    def quantize(source: Path, target: Path, kind: str) -> None:
        assert log_path
        write_as(source, target, kind, log_path)

    resolver = Resolver(log.info, quantize if log_path else None, manifest.commits, refresh)
    found: dict[tuple[str, str | None, str | None, bool], ModelFiles] = {}
    identities = {}
    for task in job.tasks:
        images = bool(task.step.keys.images)
        may_see = images or (not task.step.prompt and task.settings.kind.writes_text)
        mmproj = task.model.mmproj if may_see else None
        sources = (task.model.source, mmproj, task.model.lora, images)
        try:
            files = found[sources] = found.get(sources) or resolver.files(*sources)
            files = files if may_see else replace(files, mmproj=None)
            paths = {name: getattr(files, field) for name, field in _FILES.items()}
            digests = {n: model_digest(Path(path), log.info) for n, path in paths.items() if path}
        except (NotFetchedError, ModelError):
            if log_path:
                raise
            recorded = manifest.tasks.get(task.label, {})
            digests = {name: recorded[name] for name in _FILES if name in recorded}
            projector = digests.get("mmproj") or recorded.get("projector", "")
            identities[task] = Identity(None, digests | task.settings.shaping(), projector)
            continue
        if images and not files.mmproj:
            raise ModelError(f"The model '{task.name}' needs an `mmproj` to see images.")
        projector = digests["mmproj"] if images else digests.pop("mmproj", "")
        identities[task] = Identity(files, digests | task.settings.shaping(), projector)
    return identities


def description(task: Task, identity: Identity, kv_type: str) -> dict[str, Any]:
    """All that can make a task's answers stale, as the manifest keeps it."""
    more = {name: getattr(task.step.keys, name) for name in _PROMPT_KEYS}
    more |= {n: digest_of(value) for n in _DIGESTED_KEYS if (value := getattr(task.step.keys, n))}
    more |= {"max_tokens": task.settings.max_tokens, "samples": task.samples}
    more |= {"kv_type": kv_type} if kv_type in LOSSY_CACHES else {}
    if identity.projector and "mmproj" not in identity.shaping:
        more["projector"] = identity.projector
    return dict(json.loads(json.dumps(identity.shaping | more | {"modelfile": task.modelfile})))


def recorded_setup(described: dict[str, Any]) -> str:
    """The setup of a task that the manifest describes."""
    others = [*_PROMPT_KEYS, *_DIGESTED_KEYS]
    others += ["max_tokens", "samples", "modelfile", "kv_type", "projector"]
    return Identity(None, {n: value for n, value in described.items() if n not in others}).setup


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = (name for name in {**before, **now} if before.get(name) != now.get(name))
    return [name for name in changed if now.get(name) != "unread" or name != "modelfile"]
