"""Under `accumulate`, the documents and remote objects whose rows are all kept are not read again.

Their rows' identities are cached instead, as a new row counts only if it is one more than those.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from batchllm.disk import digest_of
from batchllm.inputs.files import InputFile
from batchllm.pipeline.cache import Cache
from batchllm.pipeline.staging import Staging
from batchllm.pipeline.units import FileReader
from batchllm.records import RowBatch
from batchllm.store.kept_rows import KeptRows
from batchllm.store.multiset import Hashes

_ENTRY, _FILE = "inbox.0.identities", "identities.npy"


class InboxFiles:
    def __init__(self, reader: FileReader, staging: Staging, cache: Cache) -> None:
        self._reader, self._staging, self._cache = reader, staging, cache
        self._key = digest_of(staging.job_key, _ENTRY)
        cache.hold(self._key)
        self._pairs: list[Hashes] = []  # each has a row of files' numbers over one of identities
        self._with_failures: set[str] = set()

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """By name. A file's number differs whenever its rows do."""
        named = defaultdict[str, list[InputFile]](list)  # a workbook may come once for each sheet
        for file in self._reader.snapshot.files:
            if file.remote or file.format == "documents":
                named[file.name].append(file)
        contents = {name: self._reader.content(files) for name, files in named.items()}
        return {name: int(digest_of(own)[:16], 16) for name, own in contents.items() if own}

    def not_stored(self, kept: KeptRows) -> Iterator[RowBatch]:
        unread = self._cached()
        if not kept.holds(unread[1]):
            unread = unread[:, :0]
        self._pairs, numbers = [unread], set(np.unique(unread[0]).tolist())
        files = [f for f in self._reader.snapshot.files if self._numbers.get(f.name) not in numbers]
        return kept.not_stored(self._reader.batches(files), unread[1], self._note)

    def _cached(self) -> Hashes:
        folder = self._staging.new_path()
        if not self._numbers or not self._cache.fetch(self._key, _ENTRY, folder):
            return np.zeros((2, 0), np.uint64)
        return self._of(np.load(folder / _FILE), set(self._numbers))

    def _of(self, pairs: Hashes, names: set[str]) -> Hashes:
        numbers = np.array([self._numbers[name] for name in names], np.uint64)
        # The default kind overflows on 64-bit numbers in NumPy 2.0.
        return pairs[:, np.isin(pairs[0], numbers, kind="sort")]

    def _note(self, batch: RowBatch, identities: Hashes) -> None:
        self._with_failures.update(batch.sources[at] for at in batch.malformed)
        if self._numbers:
            numbers = np.array([self._numbers.get(name, 0) for name in batch.sources], np.uint64)
            self._pairs.append(np.stack([numbers, identities])[:, numbers != 0])

    def remember(self) -> None:
        """Call it once the new rows are stored."""
        if self._numbers:
            (folder := self._staging.new_path()).mkdir()
            whole = set(self._numbers) - self._with_failures
            np.save(folder / _FILE, self._of(np.concatenate(self._pairs, axis=1), whole))
            self._cache.put(self._key, _ENTRY, folder)
