"""Results as a scratch file for each input file."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchllm.output.results import Results
from batchllm.store.database import Database
from batchllm.store.parquet import read_parquet, write_parquet


def write_by_source(
    results: Results, sources: list[str], database: Database
) -> tuple[dict[str, Path], int]:
    """Also returns how many rows there were, with those of other sources."""
    pieces: dict[str, list[Path]] = {source: [] for source in sources}
    rows = 0

    def stretches() -> Iterator[tuple[str, pa.Table]]:
        nonlocal rows
        for table in results:
            names, rows = table["source_file"], rows + len(table)
            changes = np.flatnonzero(np.asarray(pc.not_equal(names[1:], names[:-1]))) + 1
            for start, end in pairwise([0, *changes, len(table)]):
                yield names[start].as_py(), table[start:end]

    def written(tables: Iterator[pa.Table]) -> Path:
        write_parquet(path := database.new_file(), results.schema, tables)
        return path

    for source, pairs in groupby(stretches(), itemgetter(0)):
        if source in pieces:
            pieces[source].append(written(table for _, table in pairs))
    for paths in pieces.values():
        if len(paths) != 1:  # an inbox uses a name again
            tables = (table for path in list(paths) for table in read_parquet(path, 8192))
            paths[:] = [written(table.cast(results.schema) for table in tables)]
    return {source: paths[0] for source, paths in pieces.items()}, rows
