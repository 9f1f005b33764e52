"""Replace results.parquet, and move the rows that leave it to previous/."""

import filecmp
import logging
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.disk import checksum, create_like, move_into_place, read_note, replacing, write_note
from batchllm.errors import ResourceError
from batchllm.layout import Layout
from batchllm.store.checksums import can_be_read, set_aside
from batchllm.store.database import Database
from batchllm.store.multiset import Multiset, column_values
from batchllm.store.parquet import read_parquet, write_parquet
from batchllm.store.results import MARK, Results
from batchllm.store.row_hashes import row_hashes

log = logging.getLogger("batchllm")


def refuse_foreign_results(layout: Layout) -> None:
    if not layout.results.exists():
        return
    try:
        ours = MARK.items() <= (pq.read_metadata(layout.results).metadata or {}).items()
    except (pa.ArrowException, OSError, ValueError):
        ours = layout.answers.exists()  # then it is damaged, and will be set aside
    ours = ours or layout.results.stat().st_size in _known(layout).values()
    if not ours:
        raise ResourceError(
            f"{layout.results} was not written by batchllm, so it will not be replaced. "
            "Move it away, or choose another `output`."
        )


def publish(results: Results, layout: Layout, database: Database, fence: Path) -> int:
    """Returns how many rows went to previous/. `fence` is the folder of the publish lock."""
    fresh, old = fence / layout.results.name, layout.results
    create_like(fresh, old)
    write_parquet(fresh, results.schema, results)
    refuse_foreign_results(layout)
    known, displaced = {checksum(fresh): fresh.stat().st_size}, 0
    if old.exists():
        if filecmp.cmp(fresh, old, shallow=False):
            return 0
        before, noted = checksum(old), _known(layout)
        if before in noted or (not noted and can_be_read(old)):
            displaced = _keep_displaced(layout, fresh, database)
            known[before] = old.stat().st_size  # a kill may leave either file
        else:
            # Through the fence, lest a run that has lost its lease take a sound file away.
            old = set_aside(old.rename(fence / "old"), layout, old.name)
            log.warning(f"{layout.results} was damaged. It is written anew, and kept as {old}.")
    write_note(layout.results_checksums, known, fence)
    move_into_place(fresh, layout.results, like=old)
    return displaced


def _known(layout: Layout) -> dict[str, int]:
    """The size of the results that were last published, by their checksum."""
    return dict(read_note(layout.results_checksums) or {})


def _keep_displaced(layout: Layout, fresh: Path, database: Database) -> int:
    old = pq.read_schema(layout.results)
    old_hashes, new_hashes = row_hashes(layout.results, fresh, database)
    staying = Multiset(column_values([new_hashes], "row"))
    masks = [
        staying.surplus(table["row"].to_numpy()) for table in read_parquet(old_hashes, 1 << 18)
    ]
    leaving = np.concatenate([np.zeros(0, bool), *masks])
    if not leaving.any():
        return 0

    def leaving_rows() -> Iterator[pa.Table]:
        at = 0
        for table in read_parquet(layout.results, 8192):
            yield table.filter(leaving[at : at + len(table)])
            at += len(table)

    # Named after the rows and the file that they left, so a run killed here writes it only once.
    written = layout.results.stat().st_mtime_ns
    stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(written // 10**9))
    rows = f"{checksum(old_hashes)}{zlib.crc32(leaving.tobytes()):08x}"
    path = layout.previous / f"results-{stamp}.{written % 10**9:09}-{rows}.parquet"
    if not path.exists():
        with replacing(path, fresh.parent, like=layout.results) as temporary:
            write_parquet(temporary, old, leaving_rows())
    return int(leaving.sum())
