"""What a command needs to work on a job: its units, its log, and a scratch folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchllm.errors import InputError
from batchllm.inputs.documents.rows import Documents, Needs
from batchllm.inputs.documents.texts import Texts
from batchllm.job.tasks import Job, Task
from batchllm.layout import OutputLayout
from batchllm.pipeline.cache import Cache
from batchllm.pipeline.identity import Identity, identify
from batchllm.pipeline.kept_units import kept_units
from batchllm.pipeline.modelfiles import with_modelfiles
from batchllm.pipeline.owner import refuse_another_owner
from batchllm.pipeline.selection import Selection
from batchllm.pipeline.snapshot import Snapshot
from batchllm.pipeline.staging import Staging, Wanted
from batchllm.pipeline.units import FileReader, Unit, file_units
from batchllm.planning.cpu import read_cpu
from batchllm.planning.memory import read_ram
from batchllm.store.answer_log import AnswerLog
from batchllm.store.database import Database
from batchllm.store.manifest import Manifest, read_manifest

_JUST_THE_RESULTS = Wanted()
_RAM_TO_READ_A_DOCUMENT = 256 << 20  # as a rule. The limit is higher


class Workspace:
    def __init__(
        self,
        job: Job,
        snapshot: Snapshot,
        manifest: Manifest,
        identities: dict[Task, Identity],
        scratch: Path,
        may_write: bool = False,
        may_cache: bool = False,
        wanted: Wanted = _JUST_THE_RESULTS,
        retry_failed: bool = False,
    ) -> None:
        """One that may write stores the new rows of a job with `accumulate`."""
        self.job, self.snapshot, self.manifest = job, snapshot, manifest
        self.identities, self.scratch, self.may_write = identities, scratch, may_write
        self.layout = OutputLayout(job.output)
        resources = job.spec.resources
        threads, ram = read_cpu().threads, read_ram(resources.memory).free
        self.database = Database(scratch, threads, ram)
        wishes = resources.model_dump_json(exclude_defaults=True)
        self.log = AnswerLog(self.layout, scratch, wishes, may_write)
        self.explains = False  # whether workers also find what a model would write for a label
        self.cache = Cache(self.layout, scratch, may_write or may_cache)
        readers = max(1, min(threads, ram // _RAM_TO_READ_A_DOCUMENT))
        texts = self._texts(may_write or may_cache)
        self._documents = Documents(texts, scratch, readers, _needs(job, retry_failed))
        reader = FileReader(
            job, snapshot, scratch, self._documents, may_write and job.spec.accumulate
        )
        self.staging = Staging(reader, self.cache, scratch, wanted)
        self.kept_files: list[Path] = []
        if job.spec.accumulate:
            self.units, self.kept_files = kept_units(
                reader, self.staging, self.cache, manifest, may_write, retry_failed
            )
        else:
            self.units = list(file_units(reader, self.cache))
        self._everything: Selection | None = None

    def _texts(self, may_store: bool) -> Texts:
        if not may_store:
            return Texts([self.layout.documents, self.scratch / "documents"])
        return Texts([self.layout.documents], self.scratch if self.may_write else None)

    def select(self, units: list[Unit]) -> Selection:
        is_everything = len(units) == len(self.units)
        if is_everything and self._everything:
            return self._everything
        unread = (unit for unit in units if unit.files and not self.staging.is_cached(unit))
        with self._documents.reading_ahead(file for unit in unread for file in unit.files):
            selection = Selection(self, units)
        if is_everything:
            self._everything = selection
        return selection

    def select_all(self) -> Selection:
        selection = self.select(self.units)
        self.refuse_if_unreadable([])
        return selection

    def refuse_if_unreadable(self, at_hand: list[Unit]) -> None:
        """It reads units only until one has a row, and starts with those at hand."""
        rows, first_malformed = 0, ""
        for facts in map(self.staging.facts, dict.fromkeys([*at_hand, *self.units])):
            if facts.is_readable:
                return
            rows, first_malformed = rows + facts.rows, first_malformed or facts.first_malformed
        if first_malformed:
            raise InputError(f"No row of the inputs can be read. {first_malformed}")
        if not rows and not self.job.spec.accumulate:
            names = ", ".join(file.name for file in self.snapshot.files[:5])
            raise InputError(
                f"The inputs hold no rows ({names}). The results are left as they are."
            )


def _needs(job: Job, retry_failed: bool) -> Needs:
    text = job.reads_whole_rows or "text" in job.columns or "pages" in job.columns
    return Needs(text, any("pages" in step.image_columns for step in job.steps), retry_failed)


@contextmanager
def reading(
    job: Job,
    fetch_models: bool = False,
    keeps_staged: bool = False,
    wanted: Wanted = _JUST_THE_RESULTS,
) -> Iterator[Workspace]:
    """A workspace that needs no lock. It leaves the output folder alone, but for `keeps_staged`."""
    job, layout = with_modelfiles(job), OutputLayout(job.output)
    snapshot, manifest = Snapshot(job.spec), read_manifest(layout)
    refuse_another_owner(job, manifest)
    may_cache = keeps_staged and layout.manifest.exists() and not job.spec.accumulate
    with tempfile.TemporaryDirectory(prefix="batchllm-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        identities = identify(job, manifest, scratch / "convert.log" if fetch_models else None)
        yield Workspace(job, snapshot, manifest, identities, scratch, False, may_cache, wanted)
