"""A line for each run that has ended, and a small file for each that is going on."""

import json
import logging
import os
import time
from contextlib import suppress
from datetime import datetime
from operator import itemgetter
from typing import Any

from batchllm.disk import LEASE_SECONDS, lease, read_note, sealed, unsealed
from batchllm.layout import OutputLayout
from batchllm.records import Shard

log = logging.getLogger("batchllm")
RunRecord = dict[str, Any]


def append_history(layout: OutputLayout, entry: RunRecord) -> None:
    # Appends from several nodes can overwrite each other on NFS, hence the lock.
    with lease(layout.lock("history")).acquire(timeout=5), layout.history.open("a+b") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        after_a_cut_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * after_a_cut_line + json.dumps(sealed(entry)).encode() + b"\n")


def read_history(layout: OutputLayout) -> list[RunRecord]:
    entries = []
    with suppress(FileNotFoundError), layout.history.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                entry = unsealed(line)
                itemgetter("exit_code", "shard", "finished", "models", "rows")(entry)
                entries.append(entry)
            except (ValueError, KeyError, TypeError):  # perhaps cut short by a kill or a full disk
                log.info(f"{layout.history}:{number} is damaged, and is ignored.")
    return entries


def last_report(layout: OutputLayout, shard: Shard) -> float:
    """When the last run on these rows ended that came as far as to weigh its failures."""
    ended = (entry for entry in reversed(read_history(layout)) if entry["exit_code"] in (0, 3))
    for entry in ended:
        if shard.overlaps(Shard(*map(int, entry["shard"].split("/")))):
            return datetime.fromisoformat(entry["finished"]).timestamp()
    return 0.0


def live_runs(layout: OutputLayout) -> list[RunRecord]:
    notes = (read_note(layout.progress(shard)) for shard in layout.claims().values())
    return [note for note in notes if note and time.time() - note["updated"] < LEASE_SECONDS]
