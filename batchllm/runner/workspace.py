"""A job's inputs, rendered into a scratch folder and set against its answer log."""

import logging
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from batchllm.disk import fenced
from batchllm.errors import InputError
from batchllm.job.inputs.files import InputFile, find_files
from batchllm.job.inputs.headers import Spellings
from batchllm.job.inputs.images import ImageFinder
from batchllm.job.inputs.reading import BATCH_ROWS, read_batches
from batchllm.job.requests import Earlier, Renderer
from batchllm.job.tasks import Job, Task
from batchllm.layout import Layout
from batchllm.planning.cpu import read_cpu
from batchllm.planning.memory import read_ram
from batchllm.records import Row, RowBatch
from batchllm.runner.identity import Identity, identify
from batchllm.runner.modelfiles import with_modelfiles
from batchllm.runner.owner import refuse_another_owner
from batchllm.runner.shards import RowHashes
from batchllm.store.answer_log import AnswerLog
from batchllm.store.answers import Answers
from batchllm.store.carried import CarriedColumns
from batchllm.store.database import Database
from batchllm.store.kept_files import kept_files
from batchllm.store.kept_rows import KeptRows, Rereading
from batchllm.store.ledger import Ledger, State
from batchllm.store.manifest import FORMAT, Manifest, read_manifest
from batchllm.store.parsed import parse
from batchllm.store.results import Answered, Results

log = logging.getLogger("batchllm")


class Workspace:
    def __init__(
        self,
        job: Job,
        files: list[InputFile],
        manifest: Manifest,
        identities: dict[Task, Identity],
        scratch: Path,
        may_write: bool = False,
    ) -> None:
        self.job, self.files, self.manifest = job, files, manifest
        self.identities, self.scratch = identities, scratch
        self.layout = Layout(job.output)
        resources = job.spec.resources
        self.database = Database(scratch, read_cpu().threads, read_ram(resources.memory).free)
        wishes = resources.model_dump_json(exclude_defaults=True)
        self.log = AnswerLog(self.layout, scratch, wishes, may_write)
        self.kept: KeptRows | None = None  # once staged, if the job accumulates
        self._may_write = may_write
        self.carried = CarriedColumns(self.database, job.spec.keep)
        self.hashes = RowHashes(job)
        self.ledgers: dict[Task, Ledger] = {}
        self.explains = False  # whether workers also find what a model would write for a label
        self.waves = 1 + max(step.wave for step in job.steps)
        self._spilled: list[Path] = []
        self._any_readable, self._first_malformed = False, ""

    def stage(self, for_shards: bool = False) -> None:
        """Read the inputs, once. A run stores them if the job accumulates."""

        def first_reading() -> Iterator[RowBatch]:
            for batch in self._batches():
                self.carried.add(batch)
                self._note_malformed(batch)
                if for_shards:
                    self.hashes.add(batch)
                if self.waves > 1:
                    self._spilled.append(self.database.new_file(".pickle"))
                    self._spilled[-1].write_bytes(pickle.dumps(batch))
                yield batch

        self._render(0, first_reading())
        if not self.carried.rows and not self.job.spec.accumulate:
            names = ", ".join(file.name for file in self.files[:5])
            raise InputError(
                f"The inputs hold no rows ({names}). The results are left as they are."
            )
        if self._first_malformed and not self._any_readable:
            raise InputError(f"No row of the inputs can be read. {self._first_malformed}")
        for wave in range(1, self.waves):
            self.render_again(wave)

    def _note_malformed(self, batch: RowBatch) -> None:
        self._any_readable |= len(batch.malformed) < len(batch.rows)
        if not self._first_malformed and 0 in batch.malformed:
            problem = batch.problem(0, quoting=self.job.spec.keep is None)
            self._first_malformed = f"{batch.sources[0]}:{batch.lines[0]}: {problem}"

    def render_again(self, wave: int) -> None:
        """With the answers that the earlier steps have by now."""
        self._render(wave, (pickle.loads(path.read_bytes()) for path in self._spilled))

    def _batches(self) -> Iterator[RowBatch]:
        job = self.job
        size = max(1, BATCH_ROWS // max(task.samples for task in job.tasks))
        batches = read_batches(self.files, job.columns, log.warning, size=size)
        columns = list({column for step in job.steps for column in step.keys.images})
        finder = ImageFinder(self.files, columns, self.scratch)
        if columns:
            batches = map(finder.with_images, batches)
        if not job.spec.accumulate:
            yield from batches
            return
        with ExitStack() as locked:
            fence = (
                locked.enter_context(fenced(self.layout.lock("rows"))) if self._may_write else None
            )
            self.kept = KeptRows(self.layout, fence, self._rereading())
            for batch in map(Spellings(job.columns).apply, self.kept.followed_by(batches)):
                yield finder.with_images(batch) if columns else batch

    def _rereading(self) -> Rereading | None:
        stored = kept_files(self.layout)
        if self.manifest.format == FORMAT or not stored:
            return None
        files, stored_at = {file.name: file for file in self.files}, stored[-1].stat().st_mtime

        def rereading(name: str) -> tuple[bool, Row]:
            file = files[name]
            return bool(
                file.new_readings
            ) and file.path.stat().st_mtime <= stored_at, file.partition

        return rereading

    def _render(self, wave: int, batches: Iterator[RowBatch]) -> None:
        with ExitStack() as opened:
            work = []
            for task in (task for task in self.job.tasks if task.step.wave == wave):
                setup, renderer = self.identities[task].setup, Renderer(task, self.job.spec.keep)
                ledger = Ledger(self.database, self.log, setup, task.settings, task.samples)
                ledger.head, self.ledgers[task] = (
                    renderer.head,
                    opened.enter_context(closing(ledger)),
                )
                upstream = {
                    other: self.ledgers[other].answers(["finish_reason", "output"])
                    for other in self.job.upstream(task)
                }
                work.append((renderer, ledger, upstream))
            for batch in batches:
                for renderer, ledger, upstream in work:
                    earlier = _earlier(upstream, len(batch.rows) * ledger.samples)
                    ledger.add(renderer.render(batch, earlier))

    def states(self) -> dict[str, NDArray[np.uint8]]:
        """For each model, the State of each row and sample, over all steps."""
        by_model: dict[str, NDArray[np.uint8]] = {}
        for task, ledger in self.ledgers.items():
            states = ledger.states().reshape(-1, task.samples)
            by_model[task.name] = np.minimum(states, by_model.get(task.name, np.uint8(State.DONE)))
        return {name: by_model[name] for name in self.job.model_names}

    def shards(self, count: int) -> NDArray[np.uint32]:
        spread = {*self.manifest.spread_prefixes, *self.hashes.common_prefixes()}
        return self.hashes.shards(count, sorted(spread))

    def results(self) -> Results:
        parts = [Answered(t.name, t.step.name, t.settings, self.ledgers[t]) for t in self.job.tasks]
        return Results(self.carried, parts)


def _earlier(upstream: dict[Task, Answers], count: int) -> list[Earlier]:
    entries: list[Earlier] = [{} for _ in range(count if upstream else 0)]
    for task, answers in upstream.items():
        is_json = task.step.constraint and task.step.constraint.kind == "json_schema"
        for entry, answer in zip(entries, answers.take(count).to_pylist(), strict=True):
            reason, output = answer["finish_reason"], answer["output"]
            parsed = is_json and reason in ("stop", "length")
            entry[str(task.step.name)] = (reason, parse(output) if parsed else output)
    return entries


@contextmanager
def reading(job: Job, fetch_models: bool = False) -> Iterator[Workspace]:
    """A workspace that leaves the output folder alone, and so needs no lock."""
    job = with_modelfiles(job)
    files, manifest = find_files(job.spec), read_manifest(Layout(job.output))
    refuse_another_owner(job, manifest)
    with tempfile.TemporaryDirectory(prefix="batchllm-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        identities = identify(job, manifest, scratch / "convert.log" if fetch_models else None)
        yield Workspace(job, files, manifest, identities, scratch)
