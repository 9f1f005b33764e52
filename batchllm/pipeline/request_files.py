"""One task's requests for one unit, as files: their keys alone, and with their prompts.

There is an entry for each row and sample, which together are a *cell*. Under `each`, a cell has an
entry for each item, or else one that stands for it. An OpenAI line that asks for several answers
has items too.
"""

import json
import pickle
import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.pipeline.long_texts import MAX_INLINE_CHARACTERS, LongTexts, sort_key
from batchllm.records import Answer, Extras, Settings


class Kind(IntEnum):
    FOR_THE_MODEL = 0
    SETTLED = 1  # skipped, or failed without the model
    WAITING = 2  # for an earlier step
    NO_ITEMS = 3  # done, with nothing to log


NO_ITEM = -1
KEYS = pa.schema(
    {
        "place": pa.int64(),
        "cell": pa.int64(),  # row * samples + sample
        "item_index": pa.int32(),
        "choice": pa.int16(),  # which of an OpenAI line's `n`
        "request": pa.binary(16),
        "kind": pa.int8(),
        "random": pa.bool_(),
        "max_tokens": pa.int32(),
        "holds_images": pa.bool_(),  # inside its messages
        "unchecked": pa.bool_(),  # an answer to it has yet to pass `check`
        "error": pa.string(),
        "item": pa.string(),  # JSON, if the results show it
    }
)
_ONLY_WITH_PROMPTS = {
    "attempt": pa.int8(),
    "images": pa.string(),
    "tail": pa.string(),
    "long_at": pa.int64(),
    "long_size": pa.int64(),
    "extras": pa.binary(),  # pickled; for a settled entry, its Answer
    "row_values": pa.binary(),  # what `check` reads of the row; only in its first entry
    "values": pa.binary(),  # and of the item and the earlier steps
}
PROMPTS = pa.schema([*KEYS, *_ONLY_WITH_PROMPTS.items()])
_FILE, _FACTS, _LONG_TEXTS = "requests.parquet", "facts.json", "long.txt"
_FORMAT: dict[str, Any] = {
    "use_dictionary": False,
    "write_statistics": False,
    "column_encoding": dict.fromkeys(("place", "cell"), "DELTA_BINARY_PACKED"),
}


@dataclass
class RequestBatch:
    """Consecutive entries. The dictionaries hold what only some have, by their index."""

    hashes: list[bytes] = field(default_factory=list)
    # The messages as JSON, without the head that all of the step's requests start with.
    tails: list[str] = field(default_factory=list)
    extras: dict[int, Extras] = field(default_factory=dict)
    settled: dict[int, tuple[Kind, Answer | None]] = field(default_factory=dict)
    item_indexes: dict[int, int] = field(default_factory=dict)
    choices: dict[int, int] = field(default_factory=dict)
    items: dict[int, str] = field(default_factory=dict)
    row_values: dict[int, bytes] = field(default_factory=dict)
    values: dict[int, bytes] = field(default_factory=dict)
    image_bytes: dict[str, bytes] = field(default_factory=dict)  # from messages, by their digest


class RequestFile(NamedTuple):
    folder: Path
    size: int
    digest: int  # of its keys
    any_random: bool
    any_retried: bool  # by the pass of `check` that made it
    any_shortened: bool  # by `dimensions`
    any_inline_images: bool

    @property
    def path(self) -> Path:
        return self.folder / _FILE

    @property
    def long_texts(self) -> LongTexts:
        return LongTexts(self.folder / _LONG_TEXTS)


def open_requests(folder: Path) -> RequestFile:
    return RequestFile(folder, **json.loads((folder / _FACTS).read_bytes()))


class RequestWriter:
    def __init__(self, keys: Path, prompts: Path, settings: Settings) -> None:
        self._folders, self._settings = (keys, prompts), settings
        self._keys = pq.ParquetWriter(keys / _FILE, KEYS, **_FORMAT)
        self._prompts = pq.ParquetWriter(prompts / _FILE, PROMPTS, **_FORMAT)
        self.long_texts = LongTexts(prompts / _LONG_TEXTS)
        self._size = self._cells = self._digest = 0
        self._any_random = self.any_retried = self._any_shortened = self._any_inline_images = False

    def add(self, batch: RequestBatch) -> None:
        count = len(batch.hashes)
        kind, item_index = np.zeros(count, np.int8), np.full(count, NO_ITEM, np.int32)
        random = np.full(count, self._settings.is_random)
        max_tokens = np.full(count, self._settings.max_tokens, np.int32)
        sparse: dict[str, dict[int, Any]] = {name: {} for name in PROMPTS.names}
        sparse |= {"item": batch.items, "row_values": batch.row_values, "values": batch.values}
        choice, holds_images = np.zeros(count, np.int16), np.zeros(count, bool)
        choice[list(batch.choices)] = list(batch.choices.values())
        # Beside the prompts, so that they are cached with them.
        extents = {
            name: self.long_texts.add_bytes(data) for name, data in batch.image_bytes.items()
        }
        for at, extras in batch.extras.items():
            if any(image.place for image in extras.images):
                holds_images[at] = True
                stored = (
                    i._replace(extent=extents[i.digest]) if i.place else i for i in extras.images
                )
                extras = extras._replace(images=tuple(stored))
            sparse["extras"][at] = pickle.dumps(extras)
            sparse["images"][at] = "".join(image.key for image in extras.images) or None
            if extras.settings:
                random[at], max_tokens[at] = extras.settings.is_random, extras.settings.max_tokens
                self._any_shortened |= bool(extras.settings.dimensions)
        for at, (kind[at], answer) in batch.settled.items():
            random[at] = False
            if answer:
                sparse["extras"][at], sparse["error"][at] = pickle.dumps(answer), answer.error
        tails = list(batch.tails)
        for at in [at for at, tail in enumerate(tails) if len(tail) > MAX_INLINE_CHARACTERS]:
            sparse["long_at"][at], sparse["long_size"][at] = self.long_texts.add(tails[at])
            tails[at] = sort_key(tails[at])
        item_index[list(batch.item_indexes)] = list(batch.item_indexes.values())
        cells = self._cells + np.cumsum(item_index <= 0)
        unchecked = np.zeros(count, bool)
        unchecked[list(batch.values)] = True
        columns: dict[str, Any] = {
            "place": np.arange(self._size, self._size + count),
            "cell": cells - 1,
            "item_index": item_index,
            "choice": choice,
            "request": batch.hashes,
            "kind": kind,
            "random": random,
            "max_tokens": max_tokens,
            "holds_images": holds_images,
            "unchecked": unchecked,
            "attempt": np.ones(count, np.int8),
            "tail": tails,
        }
        for name in sparse.keys() - columns.keys():
            given, nulls = sparse[name], pa.nulls(count, PROMPTS.field(name).type)
            columns[name] = list(map(given.get, range(count))) if given else nulls
        self.write(pa.table(columns, PROMPTS))
        self._cells = int(cells[-1])

    def write(self, table: pa.Table) -> None:
        self._prompts.write_table(table)
        self._keys.write_table(table.select(KEYS.names))
        self._size += len(table)
        self._any_random |= bool(table["random"].to_numpy().any())
        self._any_inline_images |= bool(table["holds_images"].to_numpy().any())
        self._digest = zlib.crc32(request_bytes(table["request"]), self._digest)

    def close(self) -> None:
        self._keys.close()
        self._prompts.close()
        facts = {"size": self._size, "digest": self._digest}
        facts |= {"any_random": self._any_random, "any_retried": self.any_retried}
        facts |= {"any_shortened": self._any_shortened}
        facts |= {"any_inline_images": self._any_inline_images}
        for folder in self._folders:
            (folder / _FACTS).write_text(json.dumps(facts))


def request_bytes(column: pa.ChunkedArray) -> memoryview:
    """A column of requests' hashes, as one stretch of bytes."""
    array = column.combine_chunks()
    return memoryview(array.buffers()[1])[16 * array.offset : 16 * (array.offset + len(array))]
