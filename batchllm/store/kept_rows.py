"""With `accumulate`, input rows are stored, and count as inputs from then on."""

import hashlib
import json
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.layout import OutputLayout
from batchllm.records import Image, Row, RowBatch
from batchllm.store.kept_files import KeptFiles
from batchllm.store.multiset import Hashes, Multiset

_BYTES_A_ROW = 256  # a guess, to share the files out among shards
_TYPED = "column:"  # before the name of each column of a typed input
# For an input file: whether it is as format 1 saw it but reads otherwise, and the columns it gains.
Rereading = Callable[[str], tuple[bool, Container[str]]]


class KeptFile(NamedTuple):
    path: Path
    size: int
    rows: int
    replaced: list[int]  # those that a later row has replaced
    sources: list[str]


class KeptRows:
    """A kept row is never changed, but a later one can replace it.

    That happens to a last line that was caught halfway, to a row that format 1 read
    otherwise, and to one that was kept before the job had `images`.
    """

    def __init__(
        self,
        layout: OutputLayout,
        fence: Path | None,
        rereading: Rereading | None,
        has_images: bool,
    ) -> None:
        """With the folder of the `rows` lock, new rows are stored."""
        self.files, self._stores = KeptFiles(layout, fence), fence is not None
        self._rereading, self._has_images = rereading, has_images
        # By their place and the identity of the row before them: their own identities and values.
        self._unterminated: dict[tuple[int, int], tuple[int, Row]] = {}
        self._of_format_1: list[tuple[Hashes, Hashes]] = []  # places and identities
        self.stored = list(self._survey())

    def _survey(self) -> Iterator[KeptFile]:
        paths = list(self.files.paths)
        columns = (c for path in paths for c in self.files.read(path, ["replaces"]).columns)
        links = [np.zeros(0, np.uint64), *(column.drop_null().to_numpy() for column in columns)]
        replaced, any_replaced = Multiset(np.concatenate(links)), any(map(len, links))
        for path in paths:
            table = self.files.read(path, ["identity", "source_file", "source_row"])
            gone = np.zeros(len(table), bool)
            if any_replaced:
                gone = ~replaced.surplus(table["identity"].to_numpy() ^ _places(_origins(table)))
            sources = table["source_file"].unique().to_pylist()
            yield KeptFile(
                path, _BYTES_A_ROW * len(table), len(table), np.flatnonzero(gone).tolist(), sources
            )

    def _staying(self, file: KeptFile, columns: list[str] | None = None) -> pa.Table:
        table = self.files.read(file.path, columns)[: file.rows]  # a run may have added to it
        return (
            table.take(np.delete(np.arange(file.rows), file.replaced)) if file.replaced else table
        )

    def read(self, file: KeptFile) -> RowBatch:
        return _batch(self._staying(file))

    @cached_property
    def _known(self) -> Hashes:
        return np.concatenate([np.zeros(0, np.uint64), *map(self._identities, self.stored)])

    def holds(self, identities: Hashes) -> bool:
        return not len(identities) or not Multiset(self._known).surplus(identities).any()

    def not_stored(
        self, current: Iterable[RowBatch], unread: Hashes, seen: Callable[[RowBatch, Hashes], None]
    ) -> Iterator[RowBatch]:
        """The new rows. If it can, it stores them instead, and only malformed ones are left.

        `unread` are the identities of the inbox's other rows. `seen` is told those of these.
        """
        known, before = Multiset(self._known), ("", 0)
        known.surplus(unread)
        for batch in current:
            own = [_identity(batch, at) for at in range(len(batch.rows))]
            seen(batch, np.array(own, np.uint64))
            # The identity of the row before each in its file, or 0.
            neighbours = [before, *zip(batch.sources, own, strict=True)]
            follows = [n[1] * (n[0] == s) for n, s in zip(neighbours, batch.sources, strict=False)]
            before, places = neighbours[-1], _places(batch).tolist()
            is_new = known.surplus(np.array(own, np.uint64))
            replaced = self._read_otherwise(batch, is_new) | self._completed(batch, places, follows)
            replaced |= _kept_without_images(batch, is_new, known)
            is_new[list(replaced)] = True
            new = np.flatnonzero(is_new).tolist()
            # A malformed line is not kept: it goes when its file is mended.
            sound = [at for at in new if at not in batch.malformed]
            if self._stores and sound:
                links = {
                    "identity": [own[at] for at in sound],
                    "follows": [follows[at] if at in batch.unterminated else None for at in sound],
                    "replaces": [
                        replaced[at] ^ places[at] if at in replaced else None for at in sound
                    ],
                }
                self.files.append(_table(_subset(batch, sound), links))
                new = [at for at in new if at in batch.malformed]
            if new:
                yield _subset(batch, new)

    def _identities(self, file: KeptFile) -> Hashes:
        """Also notes those of its rows that a later one may replace."""
        table = self._staying(file, ["identity", "source_file", "source_row", "follows", "images"])
        hashes: Hashes = table["identity"].to_numpy()
        if "follows" not in table.column_names:
            if self._rereading:
                self._of_format_1.append((_places(_origins(table)), hashes))
        elif unterminated := np.flatnonzero(table["follows"].is_valid().to_numpy()).tolist():
            batch = _batch(self._staying(file).take(unterminated))
            for at, place, row in zip(unterminated, _places(batch), batch.rows, strict=True):
                self._unterminated[int(place), table["follows"][at].as_py()] = int(hashes[at]), row
        if not self._has_images and table["images"].unique().to_pylist() not in ([], ["{}"]):
            return np.array(list(map(_bare_identity, self.read(file).rows)), np.uint64)
        return hashes

    def _completed(self, batch: RowBatch, places: list[int], follows: list[int]) -> dict[int, int]:
        """For each row that goes on where a kept one broke off, that one's identity."""
        found = {}
        for at, key in enumerate(zip(places, follows, strict=True)) if self._unterminated else ():
            if key in self._unterminated and _goes_on(self._unterminated[key][1], batch.rows[at]):
                found[at] = self._unterminated.pop(key)[0]
        return found

    def _read_otherwise(self, batch: RowBatch, is_new: Any) -> dict[int, int]:
        """For each row that only seems new, the identity under which format 1 kept it."""
        if not self._rereading or not self._of_format_1 or not is_new.any():
            return {}
        (places, identities), wanted, found = self._by_place, _places(batch), {}
        for at in np.flatnonzero(is_new).tolist():
            latest = places.searchsorted(wanted[at], "right") - 1
            if latest < 0 or places[latest] != wanted[at]:
                continue
            is_unchanged, added = self._rereading(batch.sources[at])
            without = {name: value for name, value in batch.rows[at].items() if name not in added}
            if is_unchanged or _bare_identity(without) == identities[latest]:
                found[at] = int(identities[latest])
        return found

    @cached_property
    def _by_place(self) -> tuple[Hashes, Hashes]:
        places, identities = map(np.concatenate, zip(*self._of_format_1, strict=True))
        order = places.argsort(kind="stable")
        return places[order], identities[order]


def _kept_without_images(batch: RowBatch, is_new: Any, known: Multiset) -> dict[int, int]:
    """For each row that is new only because the job now has `images`, its identity of before."""
    places = [at for at in np.flatnonzero(is_new).tolist() if batch.images and batch.images[at]]
    bare = np.array([_bare_identity(batch.rows[at]) for at in places], np.uint64)
    found = zip(places, bare.tolist(), known.surplus(bare), strict=True)
    return {at: identity for at, identity, is_unknown in found if not is_unknown}


def _bare_identity(row: Row) -> int:
    return _identity(RowBatch([row]), 0)


def _places(batch: RowBatch) -> Hashes:
    """Each row's file and line as one number."""
    files = {name: zlib.crc32(name.encode()) << 32 for name in set(batch.sources)}
    return np.array([files[name] for name in batch.sources], np.uint64) + np.array(
        batch.lines, np.uint64
    )


def _goes_on(cut: Row, row: Row) -> bool:
    """Whether only the last cell differs, by being longer."""
    old, new = list(cut.values()), list(row.values())
    has_grown = (
        len(old) == len(new) and old[-1] != new[-1] and str(new[-1]).startswith(str(old[-1]))
    )
    return has_grown and old[:-1] == new[:-1]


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
        causes={n: batch.causes[at] for n, at in enumerate(chosen) if at in batch.causes},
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


def _origins(table: pa.Table) -> RowBatch:
    return RowBatch(sources=table["source_file"].to_pylist(), lines=table["source_row"].to_pylist())


def _batch(table: pa.Table) -> RowBatch:
    batch = _origins(table)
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
