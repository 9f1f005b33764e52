"""Replace results.parquet, and move the rows that leave it to previous/."""

import filecmp
import logging
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.disk import checksum, create_like, move_into_place, replacing
from batchllm.errors import ResourceError
from batchllm.layout import Layout
from batchllm.store.checksums import can_be_read, set_aside
from batchllm.store.database import Database, scan
from batchllm.store.multiset import Multiset, column_values
from batchllm.store.parquet import read_parquet, write_parquet
from batchllm.store.results import MARK, Results

log = logging.getLogger("batchllm")
# These change when a row only moves.
_PLACE_COLUMNS = ("source_file", "source_row")
_PLACE_SUFFIXES = ("error", "cached_tokens")


def refuse_foreign_results(layout: Layout) -> None:
    if not layout.results.exists():
        return
    try:
        ours = MARK.items() <= (pq.read_metadata(layout.results).metadata or {}).items()
    except (pa.ArrowException, OSError, ValueError):
        ours = layout.answers.exists()  # then it is damaged, and will be set aside
    if not ours:
        raise ResourceError(
            f"{layout.results} was not written by batchllm, so it will not be replaced. "
            "Move it away, or choose another `output`."
        )


def publish(results: Results, layout: Layout, database: Database, fence: Path) -> int:
    """Returns how many rows went to previous/. `fence` is the folder of the publish lock."""
    fresh, old = fence / layout.results.name, layout.results
    displaced: int | None = 0
    create_like(fresh, old)
    write_parquet(fresh, results.schema, results)
    refuse_foreign_results(layout)
    if old.exists():
        if filecmp.cmp(fresh, old, shallow=False):
            return 0
        try:
            displaced = _keep_displaced(layout, fresh, database) if can_be_read(old) else None
        except (duckdb.Error, pa.ArrowException):
            displaced = None
        if displaced is None:
            old = set_aside(old, layout)
            log.warning(f"{layout.results} was damaged. It is written anew, and kept as {old}.")
    move_into_place(fresh, layout.results, like=old)
    return displaced or 0


def _keep_displaced(layout: Layout, fresh: Path, database: Database) -> int:
    old, new = pq.read_schema(layout.results), pq.read_schema(fresh)
    # A job's templates decide the letter case of the names, and may change.
    places = {name.casefold(): index for index, name in enumerate(new.names)}
    places |= {name: index for index, name in enumerate(new.names)}
    pairs = []
    for index, field in enumerate(old):
        place = places.get(field.name, places.get(field.name.casefold()))
        if not _is_about_place(field.name, old) and (
            place is not None or not _is_a_mark(field, old)
        ):
            pairs.append(_comparable(index, field.type, place, new))

    def hashes(path: Path, side: int) -> Path:
        columns = ", ".join(pair[side] for pair in pairs)
        return database.save(f"SELECT hash({columns}) AS row FROM {scan(path)}")

    staying = Multiset(column_values([hashes(fresh, 1)], "row"))
    batches = read_parquet(old_hashes := hashes(layout.results, 0), 1 << 18)
    masks = [staying.surplus(table["row"].to_numpy()) for table in batches]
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


def _comparable(
    index: int, kind: pa.DataType, place: int | None, new: pa.Schema
) -> tuple[str, str]:
    """SQL for a column in the old file and in the new one, equal where a row keeps its value."""
    if place is None:
        return f"#{index + 1} IS NULL", "true"
    kinds, both = (kind, new.field(place).type), (f"#{index + 1}", f"#{place + 1}")
    if kinds[0] == kinds[1]:
        return both
    are_floats = any(map(pa.types.is_floating, kinds)) and any(map(pa.types.is_integer, kinds))
    common = "DOUBLE" if are_floats else "VARCHAR"
    return f"{both[0]}::{common}", f"{both[1]}::{common}"


def _is_about_place(name: str, schema: pa.Schema) -> bool:
    return name in _PLACE_COLUMNS or _is_an_answers(name, _PLACE_SUFFIXES, schema)


def _is_a_mark(field: pa.Field, schema: pa.Schema) -> bool:
    """Its column can go without a loss: a row that had the mark has another answer now."""
    return _is_an_answers(field.name, ("truncated", "reasoning_cut"), schema)


def _is_an_answers(name: str, suffixes: tuple[str, ...], schema: pa.Schema) -> bool:
    return any(
        name.endswith(suffix) and f"{name.removesuffix(suffix)}finish_reason" in schema.names
        for suffix in suffixes
    )
