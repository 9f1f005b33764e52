"""Replace a results file, and move the rows that leave it to previous/."""

import filecmp
import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.disk import checksum, create_like, move_into_place, read_note, replacing, write_note
from batchllm.errors import ResourceError
from batchllm.layout import OutputLayout, ResultsFile
from batchllm.output.results import MARK
from batchllm.output.row_hashes import row_hashes
from batchllm.store.checksums import can_be_read, set_aside
from batchllm.store.database import Database
from batchllm.store.multiset import Multiset, column_values
from batchllm.store.parquet import read_parquet, write_parquet

log = logging.getLogger("batchllm")
_ROWS_AT_ONCE = 1 << 18


def refuse_foreign_results(file: ResultsFile, layout: OutputLayout) -> None:
    if not file.path.exists():
        return
    try:
        ours = MARK.items() <= (pq.read_metadata(file.path).metadata or {}).items()
    except (pa.ArrowException, OSError, ValueError):
        ours = layout.answers.exists()  # then it is damaged, and will be set aside
    ours = ours or file.path.stat().st_size in _known(file).values()
    if not ours:
        raise ResourceError(
            f"{file.path} was not written by batchllm, so it will not be replaced. "
            "Move it away, or choose another `output`."
        )


def write_results(
    fresh: Path, file: ResultsFile, schema: pa.Schema, tables: Iterator[pa.Table]
) -> int:
    """Returns how many rows there are."""
    create_like(fresh, file.path)
    write_parquet(fresh, schema, tables)
    return int(pq.read_metadata(fresh).num_rows)


def publish(
    fresh: Path, file: ResultsFile, layout: OutputLayout, database: Database, fence: Path
) -> int:
    """Returns how many rows went to previous/. `fresh` is in `fence`, the publish lock's folder."""
    refuse_foreign_results(file, layout)
    known, displaced, old = {checksum(fresh): fresh.stat().st_size}, 0, file.path
    if old.exists():
        before, noted = checksum(old), _known(file)
        if before in known and filecmp.cmp(fresh, old, shallow=False):
            return 0
        if before in noted or (not noted and can_be_read(old)):
            displaced = _keep_displaced(layout, old, fresh, database)
            known[before] = old.stat().st_size  # a kill may leave either file
        else:
            # Through the fence, lest a run that has lost its lease take a sound file away.
            old = set_aside(old.rename(fence / "old"), layout, old.name)
            log.warning(f"{file.path} was damaged. It is written anew, and kept as {old}.")
    write_note(file.checksums, known, fence)
    file.path.parent.mkdir(exist_ok=True)
    move_into_place(fresh, file.path, like=old)
    return displaced


def retire(file: ResultsFile, layout: OutputLayout) -> int:
    """Move a whole file to previous/. Returns how many rows it has."""
    rows = 0
    if file.path.exists():
        with suppress(pa.ArrowException, OSError):  # a damaged one is kept all the same
            rows = pq.read_metadata(file.path).num_rows
        layout.previous.mkdir(exist_ok=True)
        kept = layout.previous / f"results-{_written(file.path)}-{checksum(file.path)}.parquet"
        file.path.replace(kept)
    for note in (file.published, file.checksums):
        note.unlink(missing_ok=True)
    return rows


def is_sound(file: ResultsFile) -> bool:
    return checksum(file.path) in _known(file)


def _known(file: ResultsFile) -> dict[str, int]:
    """The size of the results that were last published, by their checksum."""
    return dict(read_note(file.checksums) or {})


def _written(path: Path) -> str:
    seconds, nanoseconds = divmod(path.stat().st_mtime_ns, 10**9)
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{nanoseconds:09}"


def _keep_displaced(layout: OutputLayout, old: Path, fresh: Path, database: Database) -> int:
    old_hashes, new_hashes = row_hashes(old, fresh, database)
    before, after = (column_values([path], "row") for path in (old_hashes, new_hashes))
    # Most runs only add rows at the end.
    same = min(len(before), len(after))
    differs = before[:same] != after[:same]
    same = int(differs.argmax()) if differs.any() else same
    staying, leaving = Multiset(after[same:]), np.zeros(len(before), bool)
    for at in range(same, len(before), _ROWS_AT_ONCE):
        leaving[at : at + _ROWS_AT_ONCE] = staying.surplus(before[at : at + _ROWS_AT_ONCE])
    if not leaving.any():
        return 0

    def leaving_rows() -> Iterator[pa.Table]:
        at = 0
        for table in read_parquet(old, 8192):
            yield table.filter(leaving[at : at + len(table)])
            at += len(table)

    # Named after the rows and the file that they left, so a run killed here writes it only once.
    rows = f"{checksum(old_hashes)}{zlib.crc32(leaving.tobytes()):08x}"
    path = layout.previous / f"results-{_written(old)}-{rows}.parquet"
    if not path.exists():
        with replacing(path, fresh.parent, like=old) as temporary:
            write_parquet(temporary, pq.read_schema(old), leaving_rows())
    return int(leaving.sum())
