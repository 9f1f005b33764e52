"""Gathers answers, and writes them to the log at least every `checkpoint_seconds`."""

import time
from collections.abc import Callable

from batchllm.records import Answer, Key
from batchllm.store.answer_log import AnswerLog, LogEntry

_MAX_BUFFERED_BYTES = 32 << 20


class Checkpoints:
    def __init__(self, log: AnswerLog, seconds: float, check: Callable[[], None]) -> None:
        """`check` raises if the answers must not be stored."""
        self._log, self._seconds, self._check = log, seconds, check
        self._entries: list[LogEntry] = []
        self._size = 0
        self._oldest = 0.0

    def add(self, key: Key, answer: Answer) -> None:
        if not self._entries:
            self._oldest = time.monotonic()
        self._entries.append(LogEntry(key, answer, time.time()))
        token_bytes = 8 + (300 * (1 + len(answer.logprobs[0]["top"])) if answer.logprobs else 0)
        vector_bytes = 0 if answer.embedding is None else answer.embedding.nbytes
        self._size += 600 + token_bytes * answer.output_tokens + vector_bytes

    def write_if_due(self) -> None:
        # The caller comes by a few times a second, so being due early keeps the promise.
        due = time.monotonic() - self._oldest >= max(self._seconds - 0.25, self._seconds / 2)
        if self._entries and (due or self._size > _MAX_BUFFERED_BYTES):
            self.write(merge=True)

    def write(self, merge: bool = False) -> None:
        setups = {entry.key.setup for entry in self._entries}
        self._check()
        self._log.append(self._entries)
        self._entries, self._size = [], 0
        for setup in setups if merge else ():
            self._log.merge_small_parts(setup)
