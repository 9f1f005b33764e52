"""The append-only log of answers: a folder of Parquet parts for each setup.

Any number of processes may append. A part never changes, and a key stored twice is harmless.
"""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import Timeout

from batchllm.disk import lease
from batchllm.layout import OutputLayout
from batchllm.records import Answer, Key
from batchllm.store.checksums import (
    Verifier,
    add_checksum,
    has_checksum,
    set_aside,
    write_with_checksum,
)
from batchllm.store.parquet import read_parquet

log = logging.getLogger("batchllm")
T = TypeVar("T")
_TOKEN = [("token", pa.string()), ("logprob", pa.float32())]
SCHEMA = pa.schema(
    {
        "request": pa.binary(16),
        "repeat": pa.int32(),
        "sample": pa.int32(),
        "finished_at": pa.timestamp("us", "UTC"),
        "resources": pa.string(),
        **dict.fromkeys(("finish_reason", "output", "error", "cause", "reasoning"), pa.string()),
        **dict.fromkeys(("prompt_tokens", "cached_tokens", "output_tokens"), pa.int32()),
        **dict.fromkeys(("max_tokens", "context_tokens"), pa.int32()),
        "truncated": pa.bool_(),
        "confidence": pa.float64(),
        "scores": pa.list_(pa.float64()),
        "logprobs": pa.list_(pa.struct([*_TOKEN, ("top", pa.list_(pa.struct(_TOKEN)))])),
        "embedding": pa.list_(pa.float32()),
        # Older parts lack these, so ask for them only under settings that fill them.
        "labels": pa.list_(pa.string()),
        "score": pa.float64(),
    }
)
SMALL_PART_BYTES = 32 << 20
MAX_SMALL_PARTS = 16
_SOURCES = b"merged_from"


class LogEntry(NamedTuple):
    key: Key
    answer: Answer
    finished_at: float


def _merged_from(part: Path) -> list[str]:
    """The names of the parts that it has taken in, also through earlier merges."""
    return list((pq.read_schema(part).metadata or {}).get(_SOURCES, b"").decode().split())


def _with_all_columns(table: pa.Table) -> pa.Table:
    both = pa.concat_tables([SCHEMA.empty_table(), table], promote_options="default")
    return both.select(SCHEMA.names).cast(SCHEMA)


class AnswerLog:
    def __init__(
        self, layout: OutputLayout, scratch: Path, resources: str = "", may_write: bool = True
    ) -> None:
        self._layout, self._scratch, self._may_write = layout, scratch, may_write
        self.resources = resources  # a failure for lack of them lapses when they change
        self._verifier = Verifier()
        self._holders: dict[str, dict[str, Path]] = {}
        self.damaged: set[Path] = set()

    def parts(self, setup: str) -> list[Path]:
        """A listing made during a merge can miss both the old parts and the new one."""
        listing = None
        while listing != (again := sorted((self._layout.answers / setup).glob("part-*.parquet"))):
            listing = again
        return again

    def read(
        self,
        setup: str,
        reader: Callable[[list[Path]], T],
        is_relevant: Callable[[Path], bool] = lambda _: True,
    ) -> T:
        """Call `reader` with the sound parts, and again if one was merged or damaged under it."""
        while True:
            parts = self._sound_parts(setup, is_relevant)
            try:
                result = reader(parts)
            except Exception:
                if self._are_sound(parts):
                    raise
            else:
                if self._are_sound([part for part in parts if part.exists()]):
                    return result

    def _are_sound(self, parts: list[Path]) -> bool:
        try:
            return all(map(self._verifier.is_sound, parts))
        except FileNotFoundError:
            return False

    def _sound_parts(self, setup: str, is_relevant: Callable[[Path], bool]) -> list[Path]:
        while True:
            with suppress(FileNotFoundError):  # merged meanwhile
                parts = list(filter(self._is_usable, filter(is_relevant, self.parts(setup))))
                unchecked = [part for part in parts if self._may_write and not has_checksum(part)]
                for part in unchecked:
                    add_checksum(part)
                if not unchecked:
                    return parts

    def _is_usable(self, part: Path) -> bool:
        if self._verifier.is_sound(part):
            return True
        if self._may_write:
            moved = set_aside(part, self._layout, part.name)
            log.warning(
                f"{part} is damaged. It is now {moved}, and its answers are computed again."
            )
        elif part not in self.damaged:
            log.warning(f"{part} is damaged. Its answers count as pending until the next run.")
        self.damaged.add(part)
        return False

    def append(self, entries: list[LogEntry]) -> None:
        for setup in {entry.key.setup for entry in entries}:
            own = [entry for entry in entries if entry.key.setup == setup]
            columns: dict[str, Any] = {
                **{name: [getattr(e.key, name) for e in own] for name in Key._fields[1:]},
                **{f.name: [getattr(e.answer, f.name) for e in own] for f in fields(Answer)},
                "finished_at": [int(entry.finished_at * 1e6) for entry in own],
                "resources": [self.resources] * len(own),
            }
            self._write(setup, [pa.table(columns, SCHEMA)])

    def merge_small_parts(self, setup: str) -> None:
        """The merged part is in place before the old ones go, so every answer is always there."""
        with suppress(FileNotFoundError):  # another process is merging
            if len(self._small_parts(setup)) <= MAX_SMALL_PARTS:
                return
            with suppress(Timeout), lease(self._layout.lock("merge")).acquire(timeout=0):
                self.read(setup, self._finish_interrupted_merges)
                self._merge(setup)

    def _merge(self, setup: str) -> None:
        chosen: list[Path] = []
        total = 0
        for size, part in self._small_parts(setup):
            # Rewriting a large part for the sake of a few tiny ones is not worth it.
            enough = len(chosen) > MAX_SMALL_PARTS // 2 and size > 4 * total
            if enough or total > 2 * SMALL_PART_BYTES:
                break
            chosen.append(part)
            total += size
        try:
            names = (name for part in chosen for name in (part.name, *_merged_from(part)))
            sources = {_SOURCES: " ".join(names)}
            self._write(setup, self._row_groups(chosen), SCHEMA.with_metadata(sources))
        except (pa.ArrowException, OSError, ValueError):
            if self._are_sound(chosen):
                raise
            return  # the next reader sets it aside
        for part in chosen:
            part.unlink(missing_ok=True)

    def _finish_interrupted_merges(self, parts: list[Path]) -> None:
        """Or the next merge would store the leftover parts' answers a second time."""
        merged = {name for part in parts for name in _merged_from(part)}
        for part in parts:
            if part.name in merged:
                part.unlink(missing_ok=True)

    def merged_into(self, setup: str, name: str) -> Path | None:
        """The sound part that now has the answers of one that is gone."""
        with suppress(pa.ArrowException, OSError, ValueError):
            if setup not in self._holders:
                self._holders[setup] = {n: p for p in self.parts(setup) for n in _merged_from(p)}
            if (holder := self._holders[setup].get(name)) and self._are_sound([holder]):
                return holder
        return None

    def _small_parts(self, setup: str) -> list[tuple[int, Path]]:
        sized = ((part.stat().st_size, part) for part in self.parts(setup))
        return sorted(pair for pair in sized if pair[0] < SMALL_PART_BYTES)

    def _write(self, setup: str, tables: Iterable[pa.Table], schema: pa.Schema = SCHEMA) -> None:
        name = f"part-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(6)}"
        stem = self._layout.answers / setup / name
        write_with_checksum(stem, schema, tables, self._scratch, like=self._layout.results)

    def _row_groups(self, parts: list[Path]) -> Iterator[pa.Table]:
        for part in parts:
            yield from map(_with_all_columns, read_parquet(part, 4096))
            if not self._are_sound([part]):  # or the new part's checksum would vouch for it
                raise ValueError(f"{part} is damaged")
