"""What a run does when something has changed since the last one."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import ROOT, prompts
from tiny_models import CHAT_TEMPLATE, random_model

import batchllm


@pytest.fixture
def done(project):
    project.write(prompts(10)).run()
    return project


def snapshot(project):
    files = (path for path in project.output.rglob("*") if path.is_file())
    return {path: path.stat().st_mtime_ns for path in files if path.name != "history.jsonl"}


def test_nothing_changed(done):
    before = snapshot(done)
    # No child lives, so no model can load.
    done.inject("import os, sys\nif 'child_main' in sys.orig_argv[-1]: os._exit(1)")
    assert done.cli("run", "--quiet").stderr == ""
    assert snapshot(done) == before
    os.utime(done.folder / "rows.jsonl")
    assert done.run().rows == 0
    assert (
        snapshot(done)[done.output / "results.parquet"] == before[done.output / "results.parquet"]
    )


def test_limit_and_added_rows_files_and_models(project, tiny):
    assert project.write(prompts(10)).run(limit=4).rows == 4
    assert project.column("id") == [0, 1, 2, 3]
    assert project.run(limit=100).rows == 6
    project.write(prompts(12)).write(prompts(3, 20), "more.jsonl")
    assert project.set(inputs="*.jsonl").run().rows == 5
    assert (
        project.set(models=[tiny, random_model(project.folder / "b.gguf", seed=1)]).run().rows == 15
    )
    assert (len(project.rows()), project.previous()) == (30, [])


def test_changes_that_shape_no_answer_cost_nothing(done, tiny):
    before = done.rows()
    rows = [{**row, "note": "new"} for row in reversed(prompts(10))]
    moved = shutil.copy(tiny, done.folder / "tiny.gguf")
    done.write(rows, "renamed.jsonl").set(
        inputs="renamed.jsonl", models=moved, resources={"slots": 2}, top_k=3
    )
    assert done.run(shard=(1, 3)).rows == 0
    assert done.column("finished_at") == [row["finished_at"] for row in reversed(before)]
    assert (done.column("note"), done.previous()) == (["new"] * 10, [])


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"prompt": "Say {{ prompt }}"}, "prompt"),
        ({"temperature": 1}, "temperature"),
        ({}, "weights"),
    ],
)
def test_a_change_is_named_with_its_cost_and_changing_back_is_free(done, tiny, change, word):
    before, spec = done.rows(), done.spec
    done.set(**(change or {"models": random_model(done.folder / "tiny.gguf", seed=5)}))
    assert f"{word} changed: 10 of 10 answers to compute" in done.cli().stderr
    assert done.previous() == before
    done.spec = spec
    assert done.set().run().rows == 0
    assert done.rows() == before


def test_an_edited_row_and_a_removed_row(done):
    before, rows = done.rows(), prompts(9)
    rows[2]["prompt"] = "edited"
    assert "1 of 9 answers" in done.write(rows).cli().stderr
    assert done.previous() == [before[2], before[9]]
    assert done.column("prompt")[2] == "edited"


def test_max_tokens_recomputes_only_what_it_would_alter(project):
    project.set(max_tokens=10, stop=["e", "k", "t"]).write(prompts(40)).run()
    before = project.rows()
    cut = sum(row["finish_reason"] == "length" for row in before)
    longer = sum(row["output_tokens"] > 3 for row in before)
    assert 0 < cut < longer < 40
    assert project.set(max_tokens=20).run().rows == cut
    assert project.set(max_tokens=3).run().rows == longer
    assert max(project.column("output_tokens")) == 3
    assert project.set(max_tokens=10).run().rows == 0
    assert project.rows() == before


def test_failed_rows_stay_until_truncate_or_a_retry(project):
    project.write([*prompts(3), {"prompt": "x" * 900}])
    assert project.run().failed == 1
    assert project.set(max_tokens=6, resources={"slots": 1}).run().rows == 0
    assert project.run(retry_failed=True).rows == 1
    assert project.set(truncate=True).run().answered == 1
    assert project.column("truncated") == [False, False, False, True]
    assert project.set(truncate=None).run().rows == 0
    assert project.column("finish_reason")[3] == "error"


def test_an_inbox_that_gets_emptied(project):
    project.set(inputs="inbox/*", accumulate=True)
    (project.folder / "inbox").mkdir()
    assert project.run().rows == 0
    project.write(prompts(3), "inbox/new.jsonl").run(limit=2)
    project.write([{"id": 3, "prompt": "row 0 of the corpus"}], "inbox/new.jsonl")
    pq.write_table(pa.Table.from_pylist(prompts(1, 4)), project.folder / "inbox/typed.parquet")
    assert project.run().rows == 2
    shutil.rmtree(project.folder / "inbox")
    (project.folder / "inbox").mkdir()
    assert project.run().rows == 0
    assert (project.column("id"), project.previous()) == ([0, 1, 2, 3, 4], [])
    assert project.set(system="New rules").run().rows == 5  # settings are never mixed


@pytest.mark.parametrize("content", [None, b"", b"\xff\xff\xff\n", b"<html>\n"])
def test_a_missing_empty_or_unreadable_input_leaves_the_results(done, content):
    before = done.rows()
    (done.folder / "rows.jsonl").unlink()
    if content is not None:
        (done.folder / "rows.jsonl").write_bytes(content)
    with pytest.raises(batchllm.InputError):
        done.run()
    assert done.rows() == before


def test_a_half_written_line_is_answered_once_it_is_whole(done):
    with (done.folder / "rows.jsonl").open("a") as file:
        print('{"id": 10, "prom', end="", file=file, flush=True)
        assert done.run().rows == 0
        print('pt": "late"}', file=file, flush=True)
    assert (done.run().answered, len(done.rows())) == (1, 11)


def test_a_file_that_we_did_not_write_is_not_overwritten(project):
    project.output.mkdir()
    pq.write_table(pa.table({"mine": [1]}), project.output / "results.parquet")
    assert "not written by batchllm" in project.write(prompts(1)).cli(code=2).stderr
    assert project.rows() == [{"mine": 1}]


@pytest.mark.parametrize("output", ["results", "."])
def test_results_and_exports_are_not_fed_back_in(project, output):
    pq.write_table(pa.Table.from_pylist(prompts(3)), project.folder / "rows.parquet")
    project.set(inputs="**/*.parquet", output=output).run()
    project.cli("export", project.folder / "copy.parquet")
    project.set(system="changed").run()
    assert batchllm.status(project.job).total == 3


def test_a_newer_format_is_named(done):
    (done.state / "manifest.json").write_text('{"format": 3}')
    assert "newer batchllm" in done.cli(code=2).stderr


def test_format_1_opens_whole_and_resumes(tmp_path):
    """The stored folder stands for users' results: it must never be regenerated."""
    folder = shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "job")
    model = random_model(folder / "tiny.gguf", template=CHAT_TEMPLATE)
    expected = pq.read_table(folder / "results/results.parquet")
    assert json.loads((folder / "results/_batchllm/manifest.json").read_text())["format"] == 1
    model.rename(folder / "away")
    assert batchllm.results(folder / "job.yaml").equals(expected)
    (folder / "away").rename(model)
    with (folder / "rows.jsonl").open("a") as file:
        file.write('{"id": 9, "text": "one more"}\n')
    assert batchllm.run(folder / "job.yaml", progress=False).rows == 2 * 3
    assert batchllm.results(folder / "job.yaml")[: len(expected)].equals(expected)


def test_kept_rows_follow_the_spelling_of_a_new_prompt(project):
    (project.folder / "in.csv").write_text("Text,Lang\na,en\nb,fr\n")
    project.set(inputs="in.csv", accumulate=True, prompt="{{ text }}").run()
    assert project.set(prompt="{{ text }} {{ lang }}").run().answered == 2
    assert project.column("lang") == ["en", "fr"]
