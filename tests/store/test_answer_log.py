import random
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from batchllm.layout import OutputLayout
from batchllm.pipeline.request_files import RequestBatch, RequestWriter, open_requests
from batchllm.pipeline.request_table import RequestTable, State
from batchllm.records import Answer, Key, Settings, Shard
from batchllm.store.answer_log import MAX_SMALL_PARTS, AnswerLog, LogEntry
from batchllm.store.database import Database
from batchllm.store.multiset import Multiset


def entry(number, at=0.0, failed=False):
    answer = Answer("stop", f"{number} at {at}", max_tokens=1024)
    return LogEntry(
        Key("s", number.to_bytes(16), 0, 0), answer.fail("x", "no") if failed else answer, at
    )


def table_of(folder, log, numbers):
    scratch, keys, prompts = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(3))
    writer = RequestWriter(keys, prompts, Settings())
    writer.add(RequestBatch([number.to_bytes(16) for number in numbers], [""] * len(numbers)))
    writer.close()
    return RequestTable(Database(scratch), log, "s", Settings(), 1, [open_requests(keys)])


@settings(max_examples=25)
@given(
    writes=st.lists(
        st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1, max_size=5), max_size=40
    ),
    asked=st.lists(st.integers(0, 35), min_size=1, max_size=40),
)
def test_each_request_gets_its_first_success_or_else_its_last_failure(writes, asked):
    with tempfile.TemporaryDirectory() as folder:
        log, best, clock = (
            AnswerLog(OutputLayout(Path(folder)), Path(folder)),
            {},
            iter(range(10**6)),
        )
        for part in writes:
            entries = [entry(number, next(clock), failed) for number, failed in part]
            log.append(entries)
            log.merge_small_parts("s")
            for (number, _), made in zip(part, entries, strict=True):
                if number not in best or best[number].error:
                    best[number] = made.answer
        assert len(log.parts("s")) <= MAX_SMALL_PARTS
        table = table_of(folder, log, asked)
        answers = table.answers(["output"])
        found = [
            text
            for size in (1, len(asked) - 1)
            for text in answers.take(size)["output"].to_pylist()
        ]
        assert found == [best[n].output if n in best else None for n in asked]
        states = [
            State.PENDING if n not in best else State.FAILED if best[n].error else State.DONE
            for n in asked
        ]
        assert table.states.tolist() == states


def test_merging_writers_disturb_neither_each_other_nor_a_reader(tmp_path):
    written = []

    def write(first):
        log = AnswerLog(OutputLayout(tmp_path), tmp_path)
        for number in range(first, first + 80):
            log.append([entry(number)])
            written.append(number)
            log.merge_small_parts("s")

    writers = [threading.Thread(target=write, args=(first,)) for first in (0, 80, 160)]
    log = AnswerLog(OutputLayout(tmp_path), tmp_path)
    table = table_of(tmp_path, log, range(240))
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        before = list(written)
        table.forget()
        assert (table.states[before] == State.DONE).all()
    log.merge_small_parts("s")
    assert sum(pq.read_metadata(part).num_rows for part in log.parts("s")) == 240
    assert len(log.parts("s")) <= MAX_SMALL_PARTS


def test_a_merge_that_was_cut_short_doubles_nothing(tmp_path):
    log = AnswerLog(OutputLayout(tmp_path), tmp_path)
    for number in range(MAX_SMALL_PARTS + 1):
        log.append([entry(number)])
    originals = {part: part.read_bytes() for part in log.parts("s")}
    log.merge_small_parts("s")
    for part, content in originals.items():
        part.write_bytes(content)
    log.merge_small_parts("s")
    assert [pq.read_metadata(part).num_rows for part in log.parts("s")] == [len(originals)]


@given(held=st.lists(st.integers(0, 9)), asked=st.lists(st.integers(0, 11)), seed=st.integers(0, 9))
def test_a_multiset_gives_each_copy_out_once(held, asked, seed):
    multiset, cut = Multiset(np.array(held, np.uint64)), random.Random(seed).randint(0, len(asked))
    found = [
        bool(s)
        for part in (asked[:cut], asked[cut:])
        for s in multiset.surplus(np.array(part, np.uint64))
    ]
    assert found == [
        asked[: at + 1].count(value) > held.count(value) for at, value in enumerate(asked)
    ]


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 143), st.integers(0, 143))
def test_shards_overlap_exactly_if_they_can_share_a_row(count, other_count, first, second):
    one, other = Shard(first % count, count), Shard(second % other_count, other_count)
    shared = any(n % count == one.index and n % other_count == other.index for n in range(144))
    assert one.overlaps(other) == shared
