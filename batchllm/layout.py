"""Every path in an output folder, and the folder that all of a user's jobs share."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from platformdirs import user_cache_path

from batchllm.records import Shard


def cache_folder() -> Path:
    chosen = os.environ.get("BATCHLLM_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("batchllm")


class ResultsFile(NamedTuple):
    path: Path
    checksums: Path  # a note that tells damage from a change of rows
    published: Path  # a note of the inputs and answers that it holds


@dataclass(frozen=True)
class OutputLayout:
    output: Path

    @property
    def results(self) -> Path:
        return self.output / "results.parquet"

    @property
    def results_by_file(self) -> Path:
        return self.output / "results"

    @property
    def previous(self) -> Path:
        return self.output / "previous"

    @property
    def state(self) -> Path:
        return self.output / "_batchllm"

    @property
    def manifest(self) -> Path:
        return self.state / "manifest.json"

    @property
    def answers(self) -> Path:
        return self.state / "answers"

    @property
    def kept_rows(self) -> Path:
        return self.state / "rows"

    @property
    def kept_images(self) -> Path:
        return self.state / "images"

    @property
    def staged(self) -> Path:
        return self.state / "staged"

    @property
    def documents(self) -> Path:
        return self.state / "documents"

    @property
    def one_file(self) -> ResultsFile:
        return ResultsFile(self.results, self.state / "results.json", self.state / "published.json")

    def file_for(self, source: str) -> ResultsFile:
        """Under `publish: per_file`. The hash tells files of the same name apart."""
        name = re.sub(r"[^\w.-]", "_", PurePath(source).name).lstrip("._")[:50]
        return self._named(f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:12]}")

    def files_by_source(self) -> list[ResultsFile]:
        """Those that have been written."""
        notes = (self.state / "published").glob("*.results.json")
        return [self._named(note.name.removesuffix(".results.json")) for note in notes]

    def _named(self, name: str) -> ResultsFile:
        notes = (self.state / "published" / f"{name}.{of}.json" for of in ("results", "published"))
        return ResultsFile(self.results_by_file / f"{name}.parquet", *notes)

    @property
    def exports(self) -> Path:
        return self.state / "exports"

    @property
    def exports_of_format_1(self) -> Path:
        return self.state / "exports.json"

    @property
    def damaged(self) -> Path:
        return self.state / "damaged"

    @property
    def history(self) -> Path:
        return self.state / "history.jsonl"

    @property
    def logs(self) -> Path:
        return self.state / "logs"

    @property
    def locks(self) -> Path:
        return self.state / "locks"

    @property
    def slurm(self) -> Path:
        return self.state / "slurm"

    @property
    def submissions(self) -> Path:
        return self.slurm / "submissions.json"

    @property
    def live_progress(self) -> Path:
        return self.state / "progress"

    def lock(self, name: str) -> Path:
        return self.locks / f"{name}.lock"

    def claim(self, shard: Shard) -> Path:
        return self.lock(f"run-{_label(shard)}")

    def claims(self) -> dict[Path, Shard]:
        return {path: _shard(path.stem) for path in self.locks.glob("run-*-of-*.lock")}

    def scratch(self, shard: Shard) -> Path:
        return self.state / "scratch" / _label(shard)

    def scratches(self) -> dict[Path, Shard]:
        return {path: _shard(path.name) for path in self.state.glob("scratch/*-of-*")}

    def progress(self, shard: Shard) -> Path:
        return self.live_progress / f"{_label(shard)}.json"

    def worker_log(self, shard: Shard, worker: str) -> Path:
        return self.logs / f"llama-{_label(shard)}-{worker}.log"

    def hides(self, path: Path, pattern: Path) -> bool:
        """Whether an input pattern must not see this file, lest results be fed back in."""
        if not path.is_relative_to(self.output):
            return False
        return self.is_ours(path) or not pattern.resolve().is_relative_to(self.output)

    def is_ours(self, path: Path) -> bool:
        if path.parent == self.results_by_file:
            return bool(re.search(r"-[0-9a-f]{12}\.parquet$", path.name))
        return path == self.results or any(map(path.is_relative_to, (self.state, self.previous)))


def _label(shard: Shard) -> str:
    return f"{shard.index}-of-{shard.count}"


def _shard(label: str) -> Shard:
    index, _, count = label.split("-")[-3:]
    return Shard(int(index), int(count))
