"""Identical requests that are sampled get answers of their own: `repeat` counts them in order."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.job.tasks import Step
from batchllm.records import Row, RowBatch
from batchllm.store.database import Database, by_file, scan

_ORIGINS = pa.schema({"origin": pa.binary(16)})
_FILE = "origins.parquet"


def origin_of(row: Row, step: Step) -> bytes:
    """A hash of the row's values behind a prompt, which is not known before the earlier steps."""
    values = json.dumps([row.get(name) for name in step.columns_in(row)], default=str)
    return hashlib.sha256(values.encode()).digest()[:16]


class OriginWriter:
    def __init__(self, folder: Path, step: Step) -> None:
        self._writer = pq.ParquetWriter(folder / _FILE, _ORIGINS, use_dictionary=False)
        self._step = step

    def add(self, batch: RowBatch) -> None:
        origins = [origin_of(row, self._step) for row in batch.rows]
        self._writer.write_table(pa.table([origins], schema=_ORIGINS))

    def close(self) -> None:
        self._writer.close()


def count_by_request(
    database: Database, files: list[Path], offsets: list[int | None], samples: int
) -> Path:
    """Each `position` whose `repeat` is not 0.

    `files` are the requests of all units up to the last one to count for. Those to count for have
    the position of their first entry in `offsets`.
    """
    entries = f"""SELECT {by_file(offsets)} + place AS position, file_index AS unit, place,
                         request AS hash, cell % {samples} AS sample FROM {scan(*files)}"""
    return database.save(_repeats(entries))


def count_by_origin(
    database: Database, folders: list[Path], offsets: list[int | None], keys: str
) -> Path:
    """The same from the units' origins, where `offsets` count rows. `keys` is SQL."""
    rows = f"""SELECT {by_file(offsets)} + file_row_number AS position, file_index AS unit,
                      file_row_number AS place, origin AS hash, 0 AS sample
               FROM {scan(*(folder / _FILE for folder in folders))}"""
    return database.save(
        f"SELECT k.position, repeat FROM {keys} k JOIN ({_repeats(rows)}) r ON k.row = r.position"
    )


def _repeats(entries: str) -> str:
    return f"""
        WITH entries AS NOT MATERIALIZED ({entries}), repeated AS (
            SELECT * FROM entries SEMI JOIN (FROM entries WHERE position IS NOT NULL) USING (hash)
        )
        SELECT position,
               (row_number() OVER (PARTITION BY hash, sample ORDER BY unit, place) - 1)::INTEGER
               AS repeat
        FROM repeated QUALIFY position IS NOT NULL AND repeat > 0"""
