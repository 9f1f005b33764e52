"""Files as the unit of staging: what is read, by whom and how often, and `publish: per_file`."""

import json
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import SLOW
from hypothesis import given
from hypothesis import strategies as st
from project import prompts, wait_for

import batchllm
from batchllm.inputs import parts
from batchllm.pipeline import key_filter, shards, units
from batchllm.pipeline.rendering import Renderer
from batchllm.pipeline.request_table import RequestTable
from batchllm.store import answer_log


@pytest.fixture
def rendered(monkeypatch):
    """How often a step has rendered a file's rows. Small files count as large ones."""
    counts, add = Counter(), Renderer.add

    def counting(self, batch, *others):
        counts.update(
            (self._step.name, name) if self._step.name else name for name in batch.sources
        )
        add(self, batch, *others)

    monkeypatch.setattr(Renderer, "add", counting)
    monkeypatch.setattr(units, "_GROUP_BYTES", 1)
    monkeypatch.setattr(shards, "SMALL_JOB_BYTES", 1)
    monkeypatch.setattr(key_filter, "SMALL_PART_BYTES", 0)
    return counts


def corpus(project, files=4, rows=5):
    for n in range(files):
        project.write(prompts(rows, 100 + n * rows), f"in/{n}.jsonl")
    return project.set(inputs="in/*")


def by_file(project):
    tables = map(pq.read_table, project.output.glob("results/*"))
    return {table["source_file"][0].as_py(): table["id"].to_pylist() for table in tables}


def test_a_file_is_rendered_once_until_it_or_the_job_changes(project, rendered):
    corpus(project).run(limit=7)
    project.run()
    assert batchllm.status(project.job).done == len(batchllm.results(project.job)) == 20
    assert set(rendered.values()) == {5}
    rendered.clear()
    project.write(prompts(2), "in/1.jsonl").write(prompts(3, 10), "in/new.jsonl").run()
    assert rendered == {"in/1.jsonl": 2, "in/new.jsonl": 3} and len(project.rows()) == 20
    assert len(list(project.state.glob("staged/*"))) == 5
    assert not list(project.state.glob("staged/*/*prompts*"))
    assert project.set(system="Other").run().rows == 20


def test_each_step_is_rendered_once_a_run(project, rendered):
    steps = [{"name": "a", "prompt": "{{ prompt }}"}, {"name": "b", "prompt": "{{ a }}"}]
    corpus(project).set(steps=[*steps, {"name": "c", "prompt": "{{ b }}!"}]).run()
    assert len(rendered) == 12 and set(rendered.values()) == {5}
    rendered.clear()
    project.write(prompts(3), "in/new.jsonl").run()
    assert rendered == {(step, "in/new.jsonl"): 3 for step in "abc"} and len(project.rows()) == 23


def test_the_cache_may_be_damaged_or_deleted_and_the_log_too(project, rendered):
    corpus(project).run()
    before = project.rows()
    for path in project.state.glob("staged/*/*"):
        data = bytearray(path.read_bytes())
        data[random.Random(path.name).randrange(len(data))] ^= 4
        path.write_bytes(data)
    assert batchllm.results(project.job).to_pylist() == before and project.run().rows == 0
    shutil.rmtree(project.state / "staged")
    assert project.run().rows == 0 and project.rows() == before
    shutil.rmtree(project.state / "answers")
    assert batchllm.status(project.job).pending == project.run().rows == 20


def test_columns_that_are_not_kept_are_not_cached(project):
    project.set(keep="id").write([{"id": n, "prompt": f"SECRET{n}"} for n in range(4)]).run(limit=1)
    files = [path for path in project.output.rglob("*") if path.is_file()]
    assert not any(b"SECRET" in path.read_bytes() for path in files) and project.run().rows == 3


@pytest.mark.parametrize(("count", "files_read"), [(2, 2), (4, 1), (8, 1)])
def test_a_shard_reads_only_its_own_files_and_the_last_publishes(
    project, rendered, count, files_read
):
    corpus(project, rows=20)
    for index in range(count - 1):
        rendered.clear()
        assert not project.run(shard=(index, count)).published
        assert len(rendered) == (files_read if index < 4 else 0)
    status = batchllm.status(project.job)
    assert [shard["pending"] for shard in status.shards[:-1]] == [0] * (count - 1)
    assert project.run(shard=(count - 1, count)).rows == status.shards[-1]["pending"] > 0
    assert (project.column("id"), project.logged()) == (list(range(100, 180)), 80)


def test_files_keep_their_shard_when_the_inputs_grow(project, rendered):
    corpus(project).run(shard=(0, 2))
    project.write(prompts(5), "in/00.jsonl").write(prompts(5, 5), "in/01.jsonl")
    assert [project.run(shard=(index, 2)).rows for index in (1, 0)] == [15, 5]
    assert len(project.rows()) == 30


def test_equal_sampled_rows_in_different_shards_get_answers_of_their_own(project, rendered):
    for n in range(3):
        project.write([{"prompt": "the same"}] * 4, f"in/{n}.jsonl")
    project.set(inputs="in/*", temperature=5)
    assert [project.run(shard=(index, 3)).rows for index in (2, 0, 1)] == [4, 4, 4]
    assert len(set(project.column("output"))) == 12
    shutil.rmtree(project.state / "staged")
    assert project.run().rows == 0


@given(st.lists(st.integers(1, 1 << 28), min_size=1, max_size=60), st.integers(1, 64))
def test_lanes_divide_the_shards_and_are_about_even(sizes, count):
    lanes = shards.count_lanes(list(range(len(sizes))), sizes, count)
    assert count % lanes == 0
    assert max(sum(sizes[lane::lanes]) for lane in range(lanes)) <= 2 * sum(sizes) / lanes


def test_lanes_for_a_thousand_files():
    def lanes(count):
        return shards.count_lanes(list(range(1000)), [12 << 20] * 1000, count)

    assert list(map(lanes, (8, 997, 1000, 2000))) == [8, 997, 1000, 1000]


@pytest.mark.parametrize("kind", ["jsonl", "txt", "parquet"])
def test_a_large_file_in_parts_gives_the_same_rows(project, rendered, monkeypatch, kind):
    rows, path = prompts(90), project.folder / f"large.{kind}"
    lines = [json.dumps(row) if kind == "jsonl" else row["prompt"] for row in rows]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=10)
    else:
        ends = ["\n", "\r\n", "\n\n", "\r"]
        path.write_bytes("".join(line + ends[n % 4] for n, line in enumerate(lines)).encode())
    project.set(inputs=path.name, max_tokens=1).run()
    whole = project.rows()
    shutil.rmtree(project.state / "staged")
    monkeypatch.setattr(parts, "PART_BYTES", 300)
    rendered.clear()
    project.run(shard=(0, 3))
    assert 0 < rendered.total() < 45
    assert project.run().rows == 0 and batchllm.results(project.job).to_pylist() == whole
    if kind != "parquet":
        rendered.clear()
        path.write_bytes(path.read_bytes() + lines[0].replace("row", "new").encode() + b"\n")
        assert project.run().rows == 1 and rendered.total() < 20


def test_a_shard_leaves_the_parts_of_other_shards_unread(project, rendered, monkeypatch):
    corpus(project).run(shard=(0, 2))
    (others,), verified = project.parts(), []
    is_sound = answer_log.Verifier.is_sound
    monkeypatch.setattr(
        answer_log.Verifier, "is_sound", lambda self, p: verified.append(p) or is_sound(self, p)
    )
    project.set(publish="per_file").run(shard=(1, 2))
    assert verified and others not in verified


def test_each_file_is_published_when_it_is_done(project):
    corpus(project).set(publish="per_file").run(limit=12)
    assert by_file(project) == {
        f"in/{n}.jsonl": list(range(100 + 5 * n, 105 + 5 * n)) for n in (0, 1)
    }
    summary = project.run()
    assert pq.read_table(summary.results).equals(batchllm.results(project.job))
    assert not (project.output / "results.parquet").exists()

    written = {path: path.stat().st_mtime_ns for path in project.output.glob("results/[03]*")}
    (project.folder / "in/1.jsonl").unlink()
    project.write(prompts(4, 110), "in/2.jsonl").write(prompts(1), "in/new.jsonl")
    assert project.run().rows == 1 and sorted(map(len, by_file(project).values())) == [1, 4, 5, 5]
    assert sorted(row["id"] for row in project.previous()) == [*range(105, 110), 114]
    assert written == {path: path.stat().st_mtime_ns for path in written}
    project.set(publish=None).run()
    assert len(project.rows()) == 15 and not by_file(project)


def test_a_file_is_published_while_the_run_goes_on(project):
    project.write([*prompts(8), {}], "in/a.jsonl").write(prompts(2000, 8), "in/b.jsonl")
    project.set(inputs="in/*", publish="per_file", resources={"slots": 2}).inject(SLOW)
    process = project.start()
    assert wait_for(lambda: by_file(project)) == {"in/a.jsonl": [*range(8), None]}
    assert process.poll() is None
    process.kill()
    process.communicate()
    project.write(prompts(1, 8), "in/b.jsonl")
    assert "1 row failed in a run that was stopped" in project.cli(code=3).stderr


def test_an_inbox_gets_one_file_for_a_name_that_comes_again(project, monkeypatch):
    monkeypatch.setattr("batchllm.store.kept_files._SMALL_FILE_ROWS", 0)
    project.set(inputs="inbox/*", accumulate=True, publish="per_file")
    for start, name in ((0, "a"), (2, "b"), (4, "a")):
        project.write(prompts(2, start), f"inbox/{name}.jsonl").run()
        (project.folder / f"inbox/{name}.jsonl").unlink()
    assert project.run().rows == 0 and not project.previous()
    assert by_file(project) == {"inbox/a.jsonl": [0, 1, 4, 5], "inbox/b.jsonl": [2, 3]}


def test_columns_are_spelled_alike_in_all_files(project, rendered):
    project.write([{"prompt": "a", "Note": "x"}], "in/a.jsonl")
    project.write([{"prompt": "b", "note ": "y"}], "in/b.jsonl").set(inputs="in/*").run()
    assert project.column("Note") == ["x", "y"]


def test_status_sums_up_many_shards(project):
    project.write(prompts(90)).run(shard=(3, 30))
    lines = project.cli("status").stdout.splitlines()
    assert [line.split()[:3] for line in lines[-2:]] == [
        ["-", "29", f"{90 - project.logged()}"],
        ["exit", "0", "1"],
    ]


def test_an_unfinished_run_leaves_no_stale_file_and_takes_no_results_away(project):
    corpus(project, files=2).run()
    project.set(publish="per_file").write(prompts(9), "in/1.jsonl").run(limit=1)
    assert len(project.rows()) == 10 and list(by_file(project)) == ["in/0.jsonl"]
    project.run()
    project.set(system="Other").run(limit=7)
    assert by_file(project) == {"in/0.jsonl": list(range(100, 105)), "in/1.jsonl": [0, 1]}


def test_unchanged_files_are_joined_neither_for_the_one_file_nor_after_a_merge(
    project, rendered, monkeypatch
):
    corpus(project).set(each="[prompt, prompt ~ '!']", logprobs=1).run()
    joined, keyed = set(), RequestTable.keyed
    monkeypatch.setattr(RequestTable, "keyed", lambda s, f: joined.add(s.size) or keyed(s, f))
    monkeypatch.setattr(answer_log, "MAX_SMALL_PARTS", 1)
    (project.folder / "in/0.jsonl").unlink()
    for name, start in (("2", 0), ("new", 3)):
        project.write(prompts(3, start), f"in/{name}.jsonl").run()
    assert project.run().rows == 0 and joined == {6} and len(project.parts()) == 1
    assert project.rows() == batchllm.results(project.job).to_pylist()
    assert len(project.previous()) == 20
    project.write([{"prompt": "a", "note": "another column"}], "in/other.jsonl").run()
    assert project.column("note") == [None] * 32 + ["another column"] * 2
