"""One task's requests, set against the answer log: what is done, and with which answer."""

import pickle
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchllm.records import (
    CUT_OFF,
    LOSSY_CACHES,
    RESOURCE_CAUSES,
    THINKING_LIMIT,
    THOUGHTS_CUT,
    RequestBatch,
    Settings,
)
from batchllm.store.answer_log import AnswerLog
from batchllm.store.answers import Answers
from batchllm.store.database import Database, consume, literal, scan
from batchllm.store.long_texts import MAX_INLINE_CHARACTERS, LongTexts, sort_key

Mask = NDArray[np.bool_]


class State(IntEnum):
    """Ordered so that the least of a row's steps is the row's state."""

    PENDING = 0
    FAILED = 1
    DONE = 2


class Kind(IntEnum):
    FOR_THE_MODEL = 0
    SETTLED = 1  # skipped, or failed before it reached the model
    WAITING = 2  # for an earlier step


_CUTS = {
    "cut_off": f"a.finish_reason = 'length' OR a.cause = '{CUT_OFF}'",
    "truncated": "a.truncated AND a.error IS NULL",
    "reasoning_cut": f"a.cause IN {THOUGHTS_CUT}",
}
_STAGED = pa.schema(
    {
        "position": pa.int64(),  # row * samples + sample
        "request": pa.binary(16),
        "kind": pa.int8(),
        "random": pa.bool_(),
        "max_tokens": pa.int32(),
        "origin": pa.binary(16),
        "images": pa.string(),
        "tail": pa.string(),
        "long_at": pa.int64(),
        "long_size": pa.int64(),
        "extras": pa.binary(),
        "cause": pa.string(),
        "error": pa.string(),
    }
)


def _cache_bits(resources: str) -> str:
    """SQL. A quantized KV cache changes answers, so those hold only while it is asked for."""
    cases = (f"WHEN contains({resources}, '\"{kind}\"') THEN {kind[1]}" for kind in LOSSY_CACHES)
    return f"CASE {' '.join(cases)} ELSE 16 END"


class Ledger:
    def __init__(
        self, database: Database, log: AnswerLog, setup: str, settings: Settings, samples: int
    ) -> None:
        self.setup, self.samples = setup, samples
        self.head = ""  # what each request's messages start with
        self.size = 0
        self.cuts = dict.fromkeys(_CUTS, 0)  # how many answers had each, at the last `states`
        self.staged = database.new_file()
        self.long_texts = LongTexts(database.new_file(".txt"))
        self._database, self._log, self._settings = database, log, settings
        self._writer = pq.ParquetWriter(self.staged, _STAGED, use_dictionary=False)
        self._kinds: list[NDArray[np.int8]] = []
        self._any_random = False

    def add(self, batch: RequestBatch) -> None:
        count = len(batch.hashes)
        kind = np.zeros(count, np.int8)
        random = np.full(count, self._settings.is_random)
        max_tokens = np.full(count, self._settings.max_tokens, np.int32)
        sparse: dict[str, list[Any]] = {name: [None] * count for name in _STAGED.names[5:]}
        for at, extras in batch.extras.items():
            sparse["extras"][at] = pickle.dumps(extras)
            sparse["images"][at] = "".join(image.digest for image in extras.images) or None
            if extras.settings:
                random[at], max_tokens[at] = extras.settings.is_random, extras.settings.max_tokens
        for at, answer in batch.settled.items():
            kind[at], random[at] = Kind.SETTLED if answer else Kind.WAITING, False
            if answer:
                sparse["cause"][at], sparse["error"][at] = answer.cause, answer.error
        tails = list(batch.tails)
        for at in [at for at, tail in enumerate(tails) if len(tail) > MAX_INLINE_CHARACTERS]:
            sparse["long_at"][at], sparse["long_size"][at] = self.long_texts.add(tails[at])
            tails[at] = sort_key(tails[at])
        columns = {
            "position": np.arange(self.size, self.size + count),
            "request": batch.hashes,
            "kind": kind,
            "random": random,
            "max_tokens": max_tokens,
            **sparse,
            "tail": tails,
            "origin": batch.origins or sparse["origin"],
        }
        self._writer.write_table(pa.table(columns, _STAGED))
        self._kinds.append(kind)
        self._any_random |= bool(random.any())
        self.size += count

    def close(self) -> None:
        self._writer.close()

    def of_kind(self, kind: Kind) -> Mask:
        return np.concatenate([np.zeros(0, bool), *(kinds == kind for kinds in self._kinds)])

    @cached_property
    def keyed(self) -> str:
        """The staged requests with their whole keys. Identical greedy ones have the same key."""
        sample = f"(position % {self.samples})::INTEGER"
        columns = f"*, if(random, {sample}, 0) AS sample"
        if not self._any_random:
            return f"(SELECT {columns}, 0 AS repeat FROM {scan(self.staged)})"
        repeats = self._database.save(
            f"""SELECT if(random, row_number() OVER (
                           PARTITION BY coalesce(origin, request), {sample} ORDER BY position
                       ) - 1, 0)::INTEGER AS repeat
                FROM {scan(self.staged)} ORDER BY position"""
        )
        return f"(SELECT {columns} FROM {scan(self.staged)} POSITIONAL JOIN {scan(repeats)})"

    def _joined(self, columns: str, ending: str = "") -> Path | None:
        """Each request `r` with each stored answer `a` that the present limits would not alter."""

        def room(max_tokens: str) -> str:
            generates = self._settings.task == "generate"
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

        def join(parts: list[Path]) -> Path | None:
            if not parts:
                return None
            return self._database.save(
                f"""SELECT r.position, {columns} FROM {self.keyed} r JOIN {scan(*parts)} a
                    USING (request, repeat, sample)
                    WHERE (r.kind = {Kind.SETTLED} OR {still_right}) {ending}"""
            )

        return self._log.read(self.setup, join)

    def states(self) -> NDArray[np.uint8]:
        # One byte an answer: its state, and below that a bit for each kind of cut.
        bits = [f"if({is_cut}, {1 << bit}, 0)" for bit, is_cut in enumerate(_CUTS.values())]
        state = f"if(a.error IS NULL, {State.DONE}, {State.FAILED}) * {1 << len(bits)}"
        path = self._joined(f"({' + '.join([state, *bits])})::UTINYINT AS code")
        codes = np.zeros(self.size, np.uint8)
        for table in consume(path, 1 << 18) if path else ():
            np.maximum.at(codes, table["position"].to_numpy(), table["code"].to_numpy())
        self.cuts = {name: int(np.count_nonzero(codes & 1 << n)) for n, name in enumerate(_CUTS)}
        codes >>= len(bits)
        return codes

    def answered_since(self, moment: float) -> Mask:
        recent = np.zeros(self.size, bool)
        path = self._joined("true", f"AND epoch_us(a.finished_at) > {int(moment * 1e6)}")
        for table in consume(path, 1 << 18) if path else ():
            recent[table["position"].to_numpy()] = True
        return recent

    def answers(self, columns: list[str], only_failed: bool = False) -> Answers:
        """The best answer for each position: the first success, or else the latest failure."""
        special = {
            # A row's place in the inputs may have changed since it failed.
            "error": "coalesce(r.error, a.error)",
            "finished_at": "epoch_us(a.finished_at)",
            "reasoning_cut": f"if({_CUTS['reasoning_cut']}, true, NULL)",
        }
        selected = [f"{special.get(name, f'a.{name}')} AS {name}" for name in columns]
        if "cached_tokens" in columns:
            selected.append("hash(request, repeat, sample) AS identity")
        path = self._joined(
            ", ".join(selected),
            f"""{"AND a.error IS NOT NULL" if only_failed else ""}
                ORDER BY r.position, a.error IS NOT NULL,
                         if(a.error IS NULL, 1, -1) * epoch_us(a.finished_at)""",
        )
        return Answers(path, columns)
