"""Every path in an output folder."""

from dataclasses import dataclass
from pathlib import Path

from batchllm.records import Shard


@dataclass(frozen=True)
class Layout:
    output: Path

    @property
    def results(self) -> Path:
        return self.output / "results.parquet"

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
    def published(self) -> Path:
        return self.state / "published.json"

    @property
    def results_checksums(self) -> Path:
        return self.state / "results.json"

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
        ours = path == self.results or any(map(path.is_relative_to, (self.state, self.previous)))
        return ours or not pattern.resolve().is_relative_to(self.output)


def _label(shard: Shard) -> str:
    return f"{shard.index}-of-{shard.count}"


def _shard(label: str) -> Shard:
    index, _, count = label.split("-")[-3:]
    return Shard(int(index), int(count))
