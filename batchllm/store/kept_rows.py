"""With `accumulate`, input rows are stored, and count as inputs from then on."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.layout import Layout
from batchllm.records import Image, Row, RowBatch
from batchllm.store.kept_files import KeptFiles
from batchllm.store.multiset import Multiset

_TYPED = "column:"  # before the name of each column of a typed input


class KeptRows:
    """A last line with no line end is kept too, until a longer one turns up in its place."""

    def __init__(self, layout: Layout, fence: Path | None) -> None:
        """With the folder of the `rows` lock, new rows are stored."""
        self.files, self._stores = KeptFiles(layout, fence), fence is not None
        self.are_outdated = False  # a row that was given out has been completed since
        # By line and by the identity of the row before them: their own identities and values.
        self._unterminated: dict[tuple[int, int], list[tuple[int, Row]]] = defaultdict(list)

    def followed_by(self, current: Iterable[RowBatch]) -> Iterator[RowBatch]:
        """The stored rows, then those that are new."""
        identities = [np.zeros(0, np.uint64)]
        for batch, hashes in self._stored():
            identities.append(hashes)
            yield batch
        known, before = Multiset(np.concatenate(identities)), ("", 0)
        for batch in current:
            own = [_identity(batch, at) for at in range(len(batch.rows))]
            # The identity of the row before each in its file, or 0.
            neighbours = [before, *zip(batch.sources, own, strict=True)]
            follows = [n[1] * (n[0] == s) for n, s in zip(neighbours, batch.sources, strict=False)]
            before = neighbours[-1]
            is_new = known.surplus(np.array(own, np.uint64))
            completes = self._completed(batch, follows)
            is_new[list(completes)] = True
            if not (new := np.flatnonzero(is_new).tolist()):
                continue
            # A malformed line is not kept: it goes when its file is mended.
            sound = [at for at in new if at not in batch.malformed]
            if self._stores and sound:
                links = {
                    "identity": [own[at] for at in sound],
                    "follows": [follows[at] if at in batch.unterminated else None for at in sound],
                    "completes": [completes.get(at) for at in sound],
                }
                self.files.append(_table(_subset(batch, sound), links))
                self.are_outdated |= bool(completes)
            yield _subset(batch, new)

    def _stored(self) -> Iterator[tuple[RowBatch, Any]]:
        completed: Counter[int] = Counter()
        for path in self.files.paths:
            for column in self.files.read(path, ["completes"]).columns:
                completed.update(column.drop_null().to_pylist())
        for path in list(self.files.paths):
            table = self.files.read(path)
            batch, hashes = _batch(table), table["identity"].to_numpy()
            follows = table["follows"].to_pylist() if "follows" in table.column_names else []
            is_whole = np.ones(len(table), bool)
            for at in (at for at, before in enumerate(follows) if before is not None):
                if completed[identity := int(hashes[at])]:
                    completed[identity], is_whole[at] = completed[identity] - 1, False
                else:
                    entry = (identity, dict(batch.rows[at]))
                    self._unterminated[batch.lines[at], follows[at]].append(entry)
            if is_whole.all():
                yield batch, hashes
            elif is_whole.any():
                yield _subset(batch, np.flatnonzero(is_whole).tolist()), hashes[is_whole]

    def _completed(self, batch: RowBatch, follows: list[int]) -> dict[int, int]:
        """For each row that goes on where a kept one broke off, that one's identity."""
        found = {}
        for at, place in (
            enumerate(zip(batch.lines, follows, strict=True)) if self._unterminated else ()
        ):
            for entry in self._unterminated.get(place, ()):
                if at not in batch.malformed and _goes_on(entry[1], batch.rows[at]):
                    self._unterminated[place].remove(entry)
                    found[at] = entry[0]
                    break
        return found


def _goes_on(cut: Row, row: Row) -> bool:
    pairs = zip(cut.values(), row.values(), strict=False)
    changed = [(old, new) for old, new in pairs if old != new]
    return len(changed) == 1 and str(changed[0][1]).startswith(str(changed[0][0]))


def _identity(batch: RowBatch, at: int) -> int:
    """By content, since an inbox uses the same file names again."""
    # A job's templates decide the letter case of the names, and may change.
    values = {name.casefold(): value for name, value in batch.rows[at].items() if value is not None}
    found = batch.images[at].values() if batch.images else ()
    images = [image.digest for column in found if isinstance(column, list) for image in column]
    text = json.dumps([values, images], sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _subset(batch: RowBatch, chosen: list[int]) -> RowBatch:
    return RowBatch(
        rows=[batch.rows[at] for at in chosen],
        sources=[batch.sources[at] for at in chosen],
        lines=[batch.lines[at] for at in chosen],
        malformed={n: batch.malformed[at] for n, at in enumerate(chosen) if at in batch.malformed},
        excerpts={n: batch.excerpts[at] for n, at in enumerate(chosen) if at in batch.excerpts},
        table=None if batch.table is None else batch.table.take(chosen),
        images=[batch.images[at] for at in chosen if batch.images],
    )


def _table(batch: RowBatch, hashes: dict[str, Any]) -> pa.Table:
    columns = {
        **{name: pa.array(values, pa.uint64()) for name, values in hashes.items()},
        "source_file": batch.sources,
        "source_row": batch.lines,
        "images": [json.dumps(images) for images in batch.images or [{}] * len(batch.rows)],
    }
    if batch.table is None:
        return pa.table({**columns, "values": [json.dumps(row) for row in batch.rows]})
    return pa.table({**columns, **{_TYPED + n: batch.table[n] for n in batch.table.column_names}})


def _batch(table: pa.Table) -> RowBatch:
    batch = RowBatch(
        sources=table["source_file"].to_pylist(), lines=table["source_row"].to_pylist()
    )
    if "values" in table.column_names:
        batch.rows = list(map(json.loads, table["values"].to_pylist()))
    else:
        typed = (name for name in table.column_names if name.startswith(_TYPED))
        batch.table = pa.table({name.removeprefix(_TYPED): table[name] for name in typed})
        batch.rows = list(rows_of([batch.table]))
    for text in table["images"].to_pylist():
        stored: Row = json.loads(text) if text != "{}" else {}
        batch.images.append(
            {n: v if isinstance(v, str) else [Image(*i) for i in v] for n, v in stored.items()}
        )
    return batch
