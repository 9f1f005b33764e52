"""One task's requests, set against the answer log: what is done, and with which answer."""

from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchllm.pipeline.answers import Answers
from batchllm.pipeline.item_lists import Items
from batchllm.pipeline.key_filter import KeyFilter
from batchllm.pipeline.request_files import KEYS, Kind, RequestFile
from batchllm.pipeline.snapshot import Signature, signature_of
from batchllm.records import (
    CUT_OFF,
    LOSSY_CACHES,
    RESOURCE_CAUSES,
    THINKING_LIMIT,
    THOUGHTS_CUT,
    Settings,
)
from batchllm.store.answer_log import AnswerLog
from batchllm.store.database import Database, by_file, consume, literal, scan
from batchllm.store.parquet import read_parquet

Mask = NDArray[np.bool_]


class State(IntEnum):
    """Ordered so that the least of a row's steps is the row's state."""

    PENDING = 0
    FAILED = 1
    DONE = 2


_CUTS = {
    "cut_off": f"a.finish_reason = 'length' OR a.cause = '{CUT_OFF}'",
    "truncated": "a.truncated AND a.error IS NULL",
    "reasoning_cut": f"a.cause IN {THOUGHTS_CUT}",
}


class Standing(NamedTuple):
    codes: NDArray[np.uint8]  # for each entry: its state, and below that a bit for each kind of cut
    # For each unit: a hash of which answers it has, and the parts of the log that hold them.
    versions: list[int]
    parts: list[dict[str, Signature]]


def _cache_bits(resources: str) -> str:
    """SQL. A quantized KV cache changes answers, so those hold only while it is asked for."""
    cases = (f"WHEN contains({resources}, '\"{kind}\"') THEN {kind[1]}" for kind in LOSSY_CACHES)
    return f"CASE {' '.join(cases)} ELSE 16 END"


class RequestTable:
    """An entry's position counts through the files of all its units."""

    def __init__(
        self,
        database: Database,
        log: AnswerLog,
        setup: str,
        settings: Settings,
        samples: int,
        files: list[RequestFile],
        projector: str = "",
    ) -> None:
        self._projector = projector
        self._database, self._log, self._settings = database, log, settings
        self.setup, self.samples, self.files = setup, samples, files
        self.starts: list[int] = np.cumsum([0, *(file.size for file in files)]).tolist()
        self.size = self.starts[-1]
        self.repeats: Path | None = None  # each `position` whose `repeat` is not 0
        self.is_checked = False  # then an answer counts only once it has passed
        self._filter = KeyFilter(files)

    def with_files(self, files: list[RequestFile], is_checked: bool) -> "RequestTable":
        """The same entries after a pass of their check."""
        common = (self._database, self._log, self.setup, self._settings, self.samples)
        table = RequestTable(*common, files, self._projector)
        table.repeats, table.is_checked = self.repeats, is_checked
        return table

    def _column(self, name: str) -> Any:
        tables = (t for file in self.files for t in read_parquet(file.path, 1 << 18, [name]))
        chunks = [chunk for table in tables for chunk in table[name].chunks]
        return pa.chunked_array(chunks, KEYS.field(name).type).to_numpy()

    @cached_property
    def _kinds(self) -> NDArray[np.int8]:
        return np.asarray(self._column("kind"))

    @cached_property
    def _item_indexes(self) -> NDArray[np.int32] | None:
        """None if each cell has one entry, and no item."""
        indexes = np.asarray(self._column("item_index"))
        return indexes if (indexes >= 0).any() else None

    @cached_property
    def _cell_starts(self) -> NDArray[np.intp]:
        assert self._item_indexes is not None
        return np.append(np.flatnonzero(self._item_indexes <= 0), self.size)

    @property
    def has_items(self) -> bool:
        return self._item_indexes is not None

    @cached_property
    def choices(self) -> NDArray[np.int16]:
        """For each entry, which of its OpenAI line's `n` it is."""
        return np.asarray(self._column("choice"))

    def of_kind(self, kind: Kind) -> Mask:
        return np.asarray(self._kinds == kind)

    def units_with(self, mask: Mask) -> list[int]:
        return [
            n for n, start in enumerate(self.starts[:-1]) if mask[start : self.starts[n + 1]].any()
        ]

    def entries_of(self, cells: range) -> range:
        if self._item_indexes is None:
            return cells
        return range(self._cell_starts[cells.start], self._cell_starts[cells.stop])

    def items(self, cells: range) -> Items:
        entries = self.entries_of(cells)
        indexes = np.full(len(entries), -1, np.int32)
        if self._item_indexes is not None:
            indexes = self._item_indexes[entries.start : entries.stop]
        is_empty = self._kinds[entries.start : entries.stop] == Kind.NO_ITEMS
        return Items(np.flatnonzero(indexes <= 0), indexes, is_empty)

    def for_entries(self, by_row: NDArray[Any]) -> NDArray[Any]:
        if self._item_indexes is None:
            return np.repeat(by_row, self.samples)
        return np.repeat(by_row, np.diff(self._cell_starts[:: self.samples]))

    def least_by_cell(self, by_entry: NDArray[Any]) -> NDArray[Any]:
        if self._item_indexes is None:
            return by_entry
        return np.minimum.reduceat(by_entry, self._cell_starts[:-1])

    def rows_with(self, mask: Mask) -> Mask:
        return np.asarray(~self.least_by_cell(~mask).reshape(-1, self.samples).all(axis=1))

    def keyed(self, files: dict[int, RequestFile]) -> str:
        """SQL for some units' requests with their whole keys. Identical greedy ones share one."""
        columns = "*"
        if any(file.any_inline_images for file in files.values()):
            # Their answers depend on the projector too. The key filter reads only the first half.
            second_half = f"left(md5(hex(request) || {literal(self._projector)}), 16)"
            mixed = f"unhex(left(hex(request), 16) || {second_half})"
            columns = f"* REPLACE (if(holds_images, {mixed}, request) AS request)"
        entries = f"""(
            SELECT {columns}, {by_file(files)} AS unit,
                   {by_file(self.starts[n] for n in files)} + place AS position,
                   if(random, (cell % {self.samples})::INTEGER, 0) AS sample
            FROM {scan(*(file.path for file in files.values()))})"""
        if not self.repeats:
            return f"(SELECT *, 0 AS repeat FROM {entries})"
        return f"""(SELECT e.*, if(random, coalesce(repeat, 0), 0) AS repeat
                    FROM {entries} e LEFT JOIN {scan(self.repeats)} USING (position))"""

    def rows_sql(self, first_rows: list[int]) -> str:
        """Each entry's `position` and `row`."""
        return f"""(SELECT {by_file(self.starts)} + place AS position,
                           {by_file(first_rows)} + cell // {self.samples} AS row
                    FROM {scan(*(file.path for file in self.files))})"""

    def _joined(
        self, columns: str, ending: str = "", units: Iterable[int] | None = None
    ) -> tuple[Path | None, dict[Path, Signature]]:
        """Each request `r` with each stored answer `a` that the present limits would not alter.

        Also returns the parts of the log that it read.
        """

        def room(max_tokens: str) -> str:
            generates = self._settings.kind.writes_text
            return f"least({max_tokens}, a.context_tokens // 2)" if generates else "0"

        truncate = self._settings.truncate
        still_right = f"""
            CASE WHEN a.output_tokens = a.max_tokens AND a.finish_reason <> 'stop'
                 THEN r.max_tokens = a.max_tokens ELSE a.output_tokens <= r.max_tokens END
            AND CASE WHEN a.truncated
                 THEN {truncate} AND {room("r.max_tokens")} = {room("a.max_tokens")}
                 ELSE NOT ({truncate} AND a.prompt_tokens + {room("r.max_tokens")}
                                          > a.context_tokens) END
            AND CASE WHEN a.cause IN {RESOURCE_CAUSES}
                 THEN a.resources = {literal(self._log.resources)} AND a.max_tokens = r.max_tokens
                 ELSE true END
            AND (a.cause IS DISTINCT FROM '{THINKING_LIMIT}' OR a.max_tokens = r.max_tokens)
            AND {_cache_bits("a.resources")} >= {_cache_bits(literal(self._log.resources))}"""

        files = {n: self.files[n] for n in (range(len(self.files)) if units is None else units)}
        counts = "NOT r.unchecked OR a.error IS NOT NULL" if self.is_checked else "true"

        def join(parts: list[Path]) -> tuple[Path | None, dict[Path, Signature]]:
            signatures = {part: signature_of(part) for part in parts}
            if not parts:
                return None, signatures
            query = f"""SELECT r.position, {columns} FROM {self.keyed(files)} r
                        JOIN {scan(*parts)} a USING (request, repeat, sample)
                        WHERE (r.kind = {Kind.SETTLED} OR {still_right}) AND ({counts}) {ending}"""
            return self._database.save(query), signatures

        return self._log.read(self.setup, join, self._filter.is_relevant)

    @cached_property
    def standing(self) -> Standing:
        bits = [f"if({is_cut}, {1 << bit}, 0)" for bit, is_cut in enumerate(_CUTS.values())]
        state = f"if(a.error IS NULL, {State.DONE}, {State.FAILED}) * {1 << len(bits)}"
        path, parts = self._joined(
            f"""({" + ".join([state, *bits])})::UTINYINT AS code, r.unit,
                a.file_index::INTEGER AS part, hash(r.place, r.repeat, a.finished_at) AS answer"""
        )
        codes = self.of_kind(Kind.NO_ITEMS) * np.uint8(State.DONE << len(bits))
        versions = np.zeros(len(self.files), np.uint64)
        holds = np.zeros((len(self.files), len(parts)), bool)
        for table in consume(path, 1 << 18) if path else ():
            position, code, unit, part, answer = (column.to_numpy() for column in table.columns)
            np.maximum.at(codes, position, code)
            np.add.at(versions, unit, answer)
            holds[unit, part] = True
        named = [(f"{self.setup}/{part.name}", signature) for part, signature in parts.items()]
        held = [dict(named[n] for n in np.flatnonzero(row)) for row in holds]
        return Standing(codes, versions.tolist(), held)

    def forget(self) -> None:
        """What it has read in the log."""
        vars(self).pop("standing", None)

    @property
    def states(self) -> NDArray[np.uint8]:
        return np.asarray(self.standing.codes >> len(_CUTS), np.uint8)

    def cuts(self, unit: int | None = None) -> dict[str, int]:
        """How many answers had each."""
        codes = self.standing.codes
        codes = codes if unit is None else codes[self.starts[unit] : self.starts[unit + 1]]
        return {name: int(np.count_nonzero(codes & 1 << n)) for n, name in enumerate(_CUTS)}

    def answered_between(self, start: float, end: float) -> Mask:
        found = np.zeros(self.size, bool)
        period = f"BETWEEN {int(start * 1e6) + 1} AND {int(end * 1e6)}"
        path, _ = self._joined("true", f"AND epoch_us(a.finished_at) {period}")
        for table in consume(path, 1 << 18) if path else ():
            found[table["position"].to_numpy()] = True
        return found

    def answers(
        self, columns: list[str], units: Iterable[int] | None = None, only_failed: bool = False
    ) -> Answers:
        """The best answer for each position: the first success, or else the latest failure."""
        special = {
            # A row's place in the inputs may have changed since it failed.
            "error": "coalesce(r.error, a.error)",
            "item": "r.item",
            "finished_at": "epoch_us(a.finished_at)",
            "reasoning_cut": f"if({_CUTS['reasoning_cut']}, true, NULL)",
        }
        selected = [f"{special.get(name, f'a.{name}')} AS {name}" for name in columns]
        if "cached_tokens" in columns:
            selected.append("hash(request, repeat, sample) AS identity")
        path, _ = self._joined(
            ", ".join(selected),
            f"""{"AND a.error IS NOT NULL" if only_failed else ""}
                ORDER BY r.position, a.error IS NOT NULL,
                         if(a.error IS NULL, 1, -1) * epoch_us(a.finished_at)""",
            units,
        )
        return Answers(path, columns)
