"""Reads a unit once, and keeps what it takes to subtract its rows from the log and to join them."""

import hashlib
import itertools
import json
import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import batchllm
from batchllm.disk import digest_of
from batchllm.errors import InputChangedError
from batchllm.job.tasks import Job, Task
from batchllm.pipeline.cache import Cache
from batchllm.pipeline.carried import write_carried
from batchllm.pipeline.prefixes import PrefixHasher
from batchllm.pipeline.rendering import Renderer
from batchllm.pipeline.repeats import OriginWriter
from batchllm.pipeline.request_files import RequestFile, RequestWriter, open_requests
from batchllm.pipeline.units import FileReader, Unit
from batchllm.records import RowBatch

_NOT_IN_THE_ROWS = {"inputs", "output", "extends", "resources", "slurm", "publish"}
_NOT_IN_THE_ROWS |= {"checkpoint_seconds", "max_failed"}
_FACTS, _CARRIED, _PREFIXES = "rows.0.facts", "rows.0.carried", "rows.0.prefixes"
FIRST_VERSION = "0"  # of the requests of a step that reads no other


class Facts(NamedTuple):
    rows: int
    is_readable: bool  # in at least one row
    first_malformed: str
    sources: list[str]


class Wanted(NamedTuple):
    """What a command needs beyond the job's results."""

    all_columns: bool = False
    all_items: bool = False


@cache
def _code_digest() -> str:
    """Another version of this code may read or render a row otherwise."""
    digest, root = hashlib.sha256(), Path(batchllm.__file__).parent
    for pattern in ("*.py", "inputs/**/*.py", "job/*.py", "pipeline/*.py", "output/*.py"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _described(task: Task) -> list[object]:
    """What the spec alone does not show: which of its layers has set a key."""
    settings = task.settings
    limits = [settings.max_tokens, settings.truncate, task.samples, vars(settings.sampling)]
    return [task.modelfile, task.step.keys.model_dump_json(), settings.shaping(), limits]


class Staging:
    def __init__(self, reader: FileReader, cache: Cache, scratch: Path, wanted: Wanted) -> None:
        self._job, self._cache, self._scratch, self.wanted = reader.job, cache, scratch, wanted
        self.for_shards = False  # whether a first reading should also hash the rows' prefixes
        spec = self._job.spec.model_dump_json(exclude=_NOT_IN_THE_ROWS)
        tasks = list(map(_described, self._job.tasks))
        self.job_key = digest_of(_code_digest(), spec, tasks, reader.spellings, wanted)
        # Prompts hold the columns that `keep` leaves out, and images' paths in the scratch folder.
        self._keeps_prompts = self._job.spec.keep is None and not reader.images
        self._keys: dict[Unit, str | None] = {}
        self._folders: dict[Unit, dict[str, Path]] = {}  # in the scratch folder, by entry
        self._spilled: dict[Unit, list[Path]] = {}
        self._numbers = itertools.count()

    def new_path(self) -> Path:
        return self._scratch / f"staged-{next(self._numbers)}"

    def key(self, unit: Unit) -> str | None:
        """Its name in the cache."""
        if unit not in self._keys:
            content = unit.content()
            self._keys[unit] = digest_of(self.job_key, content) if content else None
        return self._keys[unit]

    def is_cached(self, unit: Unit) -> bool:
        return self._find(unit, _FACTS) is not None

    def facts(self, unit: Unit) -> Facts:
        return Facts(*json.loads((self._of_the_rows(unit, _FACTS) / "facts.json").read_bytes()))

    def carried(self, unit: Unit) -> Path:
        return self._of_the_rows(unit, _CARRIED)

    def prefixes(self, unit: Unit) -> Path:
        self.for_shards = True
        return self._of_the_rows(unit, _PREFIXES)

    def origins(self, unit: Unit, task: Task) -> Path:
        return self._of_the_rows(unit, self._entry(task, 0, FIRST_VERSION, "origins"))

    def first_requests(self, unit: Unit, task: Task, with_prompts: bool) -> RequestFile:
        name = self._entry(task, 0, FIRST_VERSION, "prompts" if with_prompts else "keys")
        return open_requests(self._of_the_rows(unit, name))

    def find_requests(
        self, unit: Unit, task: Task, level: int, version: str, with_prompts: bool
    ) -> RequestFile | None:
        """`level` counts the passes of `check`. `version` stands for the answers behind them."""
        name = self._entry(task, level, version, "prompts" if with_prompts else "keys")
        return open_requests(folder) if (folder := self._find(unit, name)) else None

    @contextmanager
    def writing_requests(
        self, unit: Unit, task: Task, level: int, version: str
    ) -> Iterator[RequestWriter]:
        made: dict[str, Path] = {}
        with closing(self._writer(made, task, level, version)) as writer:
            yield writer
        self._add(unit, made)

    def rows(self, unit: Unit) -> Iterator[RowBatch]:
        """For the steps that read others."""
        if unit not in self._spilled:
            spilled = list(map(self._spill, unit.batches()))
            self._check_unchanged(unit)
            self._spilled[unit] = spilled
        return (pickle.loads(path.read_bytes()) for path in self._spilled[unit])

    def free_scratch(self, unit: Unit) -> None:
        """All but its keys, which later units may need to count their repeats."""
        folders = self._folders.get(unit, {})
        for name in [name for name in folders if name.endswith((".prompts", ".carried"))]:
            shutil.rmtree(folders.pop(name))
        for path in self._spilled.pop(unit, []):
            path.unlink()

    def forget(self, unit: Unit) -> None:
        """So that it is read again."""
        if key := self.key(unit):
            self._cache.drop(key, "*")

    def drop_prompts(self, unit: Unit) -> None:
        if key := self.key(unit):
            self._cache.drop(key, "*.prompts")

    def _entry(self, task: Task, level: int, version: str, what: str) -> str:
        return f"task-{self._job.tasks.index(task)}-{level}.{version}.{what}"

    def _find(self, unit: Unit, name: str) -> Path | None:
        folders, key = self._folders.setdefault(unit, {}), self.key(unit)
        if name not in folders and key and self._cache.fetch(key, name, folder := self.new_path()):
            folders[name] = folder
        return folders.get(name)

    def _of_the_rows(self, unit: Unit, name: str) -> Path:
        if not self._find(unit, name):
            self._read(unit)
        return self._folders[unit][name]

    def _new_folder(self, made: dict[str, Path], name: str) -> Path:
        made[name] = self.new_path()
        made[name].mkdir()
        return made[name]

    def _writer(self, made: dict[str, Path], task: Task, level: int, version: str) -> RequestWriter:
        keys = self._new_folder(made, self._entry(task, level, version, "keys"))
        prompts = self._new_folder(made, self._entry(task, level, version, "prompts"))
        return RequestWriter(keys, prompts, task.settings)

    def _read(self, unit: Unit) -> None:
        job, made = self._job, dict[str, Path]()
        keep = None if self.wanted.all_columns else job.spec.keep
        carried, facts, spilled = self._new_folder(made, _CARRIED), Facts(0, False, "", []), []
        with ExitStack() as opened:
            readers: list[Renderer | OriginWriter | PrefixHasher] = []
            for task in job.tasks:
                if task.step.reads:
                    name = self._entry(task, 0, FIRST_VERSION, "origins")
                    origins = OriginWriter(self._new_folder(made, name), task.step)
                    readers.append(opened.enter_context(closing(origins)))
                else:
                    writer = opened.enter_context(
                        closing(self._writer(made, task, 0, FIRST_VERSION))
                    )
                    readers.append(self.renderer(task, writer))
            if self.for_shards:
                readers.append(PrefixHasher(self._new_folder(made, _PREFIXES), job))
            for batch in unit.batches():
                write_carried(batch, keep, carried, facts.rows)
                facts = _with_batch(facts, batch, job)
                if job.waves > 1:
                    spilled.append(self._spill(batch))
                for reader in readers:
                    reader.add(batch)
        (self._new_folder(made, _FACTS) / "facts.json").write_text(json.dumps(facts))
        self._check_unchanged(unit)
        self._spilled[unit] = spilled
        self._add(unit, made)

    def renderer(self, task: Task, writer: RequestWriter) -> Renderer:
        shows_items = self.wanted.all_items or not task.step.name
        return Renderer(task, self._job.spec.keep, shows_items, writer.add)

    def _spill(self, batch: RowBatch) -> Path:
        (path := self.new_path()).write_bytes(pickle.dumps(batch))
        return path

    def _check_unchanged(self, unit: Unit) -> None:
        """A file that is being written can be read once, but two readings would not fit."""
        if unit.has_changed():
            if self._folders.get(unit) or unit.is_a_part:
                raise _changed(unit)
            self._keys[unit] = None

    def _add(self, unit: Unit, made: dict[str, Path]) -> None:
        folders, key = self._folders.setdefault(unit, {}), self.key(unit)
        for name, folder in made.items():
            if key and (self._keeps_prompts or not name.endswith(".prompts")):
                self._cache.put(key, name, folder)
        for name, folder in made.items():
            before = folders.setdefault(name, folder)
            if name.endswith(".keys") and open_requests(before)[1:] != open_requests(folder)[1:]:
                raise _changed(unit)


def _changed(unit: Unit) -> InputChangedError:
    name = unit.sources[0] if unit.sources else "An input"
    return InputChangedError(f"{name} or its answers changed meanwhile. Try again.")


def _with_batch(facts: Facts, batch: RowBatch, job: Job) -> Facts:
    first_malformed = facts.first_malformed
    if not first_malformed and 0 in batch.malformed:
        problem = batch.problem(0, quoting=job.spec.keep is None)
        first_malformed = f"{batch.sources[0]}:{batch.lines[0]}: {problem}"
    return Facts(
        facts.rows + len(batch.rows),
        facts.is_readable or len(batch.malformed) < len(batch.rows),
        first_malformed,
        list(dict.fromkeys([*facts.sources, *batch.sources])),
    )
