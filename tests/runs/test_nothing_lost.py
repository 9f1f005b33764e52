"""Replaced models, suspended runs, damaged files and shared outputs, through the command line."""

import hashlib
import json
import shutil
import signal

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import IN_A_STEP, SLOW, SUSPENDED
from project import ROOT, Project, prompts, wait_for
from tiny_models import random_model

import batchllm

pytestmark = pytest.mark.slow


def flip_a_bit(path, share=0.3):
    data = bytearray(path.read_bytes())
    data[int(len(data) * share)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("which", ["first", "second"])
def test_a_model_that_is_replaced_during_the_run_stores_nothing_under_the_old_hash(project, which):
    models = [random_model(project.folder / f"{n}.gguf", seed=len(n)) for n in ("first", "second")]
    other, target = (
        random_model(project.folder / "other.gguf", seed=9),
        project.folder / f"{which}.gguf",
    )
    project.set(models=models, output="expected").write(prompts(4)).run()
    original = target.read_bytes()
    swap = f"if b'row' in text and os.path.exists('{other}'): os.replace('{other}', '{target}')"
    project.set(output="results").inject(IN_A_STEP.format(swap))
    assert f"{target} changed during the run" in project.cli(code=75).stderr
    target.write_bytes(original)
    project.cli()
    expected = pq.read_table(project.folder / "expected/results.parquet")
    assert project.table()["output"] == expected["output"]


def suspended_at(project, word, *arguments, fault=SUSPENDED):
    """A run that stops itself just before it gives such a file its name."""
    project.inject(fault)
    project.env["SUSPEND_AT"] = word
    process = project.start("run", *arguments)
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    project.env["SUSPEND_AT"] = "nothing"
    return process


def continued(process):
    process.send_signal(signal.SIGCONT)
    message = process.communicate(timeout=60)[1]
    assert "Traceback" not in message
    return process.returncode, message


@pytest.mark.parametrize("word", ["rows-", "part-", "manifest"])
def test_a_shard_that_was_suspended_past_its_lease_overwrites_nothing(project, word):
    project.set(inputs="inbox/*", accumulate=True).write(prompts(8), "inbox/a.jsonl")
    first = suspended_at(project, word, "--shard", "0/2")
    project.write(prompts(8, 8), "inbox/b.jsonl").cli("run", "--shard", "1/2")
    for file in (project.folder / "inbox").iterdir():
        file.unlink()
    code, message = continued(first)
    if code:
        assert code == 75 and "another has taken over" in message
        project.cli("run", "--shard", "0/2")
    assert (project.column("id"), project.previous()) == (list(range(16)), [])


SUSPENDED_WHILE_CLAIMING = """
from filelock import SoftFileLease
enter = SoftFileLease.__enter__
def entering(self):
    enter(self)
    if os.environ["SUSPEND_AT"] == os.path.basename(self.lock_file):
        os.environ["SUSPEND_AT"] = "nothing"
        os.kill(os.getpid(), signal.SIGSTOP)
SoftFileLease.__enter__ = entering
"""


def test_a_run_that_was_suspended_while_claiming_its_rows_goes_on(project):
    project.write(prompts(3))
    first = suspended_at(project, "claims.lock", fault=SUSPENDED + SUSPENDED_WHILE_CLAIMING)
    project.cli("run")
    assert continued(first)[0] == 0 and project.column("id") == [0, 1, 2]


REMOVED_AS_IT_IS_OPENED = """
import os, sys
openings = iter(range(1, 100))
def removing(event, arguments):
    if event == "open" and str(arguments[0]).endswith("a.jsonl") and next(openings) == {}:
        os.unlink(arguments[0])
sys.addaudithook(removing)
"""


@pytest.mark.parametrize("moment", ["the check", "the listing", "the reading"])
def test_a_file_that_leaves_the_inbox_during_a_run_stops_no_other(project, moment):
    project.set(inputs="inbox/*", accumulate=True)
    project.write(prompts(2), "inbox/a.jsonl").write(prompts(2, 2), "inbox/b.jsonl")
    if moment == "the listing":
        process = suspended_at(project, "manifest")
        (project.folder / "inbox/a.jsonl").unlink()
        assert continued(process)[0] == 0
    else:
        project.inject(REMOVED_AS_IT_IS_OPENED.format(1 if moment == "the check" else 2))
        project.cli("run")
    assert project.column("id") == [2, 3]


def test_a_suspended_run_does_not_publish_over_a_later_one(project):
    first = suspended_at(project.write(prompts(2)), "results.parquet")
    project.write(prompts(5))
    wait_for(lambda: project.start().wait() == 0)  # once the first one's claim has run out
    assert continued(first)[0] == 75 and len(project.rows()) == 5


def test_a_damaged_file_of_kept_rows_is_named_and_removing_it_costs_no_other(project):
    project.set(inputs="inbox/*", accumulate=True)
    project.inject("import batchllm.store.kept_files as k; k._SMALL_FILE_ROWS = 0")
    for start in (0, 2):
        project.write(prompts(2, start), "inbox/a.jsonl").cli()
    first, _ = sorted((project.state / "rows").iterdir())
    flip_a_bit(first)
    assert f"{first} is damaged" in project.cli(code=2).stderr
    first.unlink()
    project.write(prompts(2, 4), "inbox/a.jsonl").cli()
    assert project.column("id") == [2, 3, 4, 5]
    assert [row["id"] for row in project.previous()] == [0, 1]


@pytest.mark.parametrize("share", [0.2, 0.9])
def test_a_damaged_part_is_never_exported_and_its_answers_are_computed_again(project, share):
    project.write(prompts(40)).run(limit=30)
    (part,) = project.parts()
    project.run()
    expected = project.column("output")
    flip_a_bit(part, share)
    assert f"{part} is damaged" in project.cli("export", project.folder / "out.parquet").stderr
    assert pq.read_table(project.folder / "out.parquet")["output"].to_pylist() == expected[30:]
    assert f"{part} is damaged" in project.cli().stderr
    assert project.column("output") == expected and len(list(project.state.glob("damaged/*"))) == 1


@pytest.mark.parametrize(
    "name", ["results.parquet", "published.json", "history.jsonl", "manifest.json"]
)
def test_any_other_damaged_file_is_named(project, name):
    project.write(prompts(30)).run()
    (path,) = project.output.rglob(name)
    flip_a_bit(path, 0.05 if name == "results.parquet" else 0.5)
    said = project.write(prompts(31)).cli(code=2 * (name == "manifest.json")).stderr
    assert str(path) in said and "damaged" in said
    assert not project.previous() and (name == "manifest.json" or len(project.rows()) == 31)


def test_results_with_a_damaged_footer_are_written_anew(project):
    project.write(prompts(3)).run()
    path = project.output / "results.parquet"
    for count, word in enumerate((b"batchllm", b"prompt"), 4):
        before, _, after = path.read_bytes().rpartition(word)
        path.write_bytes(before + word.upper() + after)
        assert f"{path} was damaged" in project.write(prompts(count)).cli().stderr
        assert len(project.rows()) == count and not project.previous()


def test_answers_from_a_quantized_cache_hold_only_while_it_is_asked_for(project):
    assert project.set(resources={"kv_type": "q4_0"}).write(prompts(4)).run().rows == 4
    assert "kv_type changed: 4 of 4" in project.set(resources=None).cli().stderr
    assert project.set(resources={"kv_type": "q8_0"}).run().rows == 0


@pytest.mark.parametrize(("name", "start"), [("a.csv", "prompt\nfine\n"), ("a.txt", "fine\n")])
def test_a_line_caught_halfway_gives_way_to_the_whole_one(project, name, start):
    (inbox := project.folder / "inbox").mkdir()
    project.set(inputs="inbox/*", accumulate=True)
    for line in ("I would", "I would not rec", "I would not recommend it\nlast"):
        (inbox / name).write_text(start + line)
        project.cli()
    (inbox / name).write_text(start.replace("fine", "next"))
    project.cli()
    assert project.column("prompt") == ["fine", "I would not recommend it", "last", "next"]


def test_whole_lines_with_no_line_end_are_not_taken_for_each_other(project):
    (inbox := project.folder / "inbox").mkdir()
    for name, text in zip("abc", ("Good value", "Good", "Good"), strict=True):
        (inbox / f"{name}.txt").write_text(text)
    (inbox / "d.csv").write_text("id,prompt\n1,ok")
    project.set(inputs="inbox/*", accumulate=True).cli()
    (inbox / "d.csv").write_text("id,prompt\n12,ok\n")
    project.cli()
    assert project.column("prompt") == ["Good value", "Good", "Good", "ok", "ok"]


def test_a_cell_of_several_lines_caught_halfway_gives_no_rows(project):
    (file := project.folder / "a.csv").write_text(
        'id,prompt\n1,hi\n2,"Dear Sir,\nWell, I would\nnot rec'
    )
    project.set(inputs="a.csv", accumulate=True).cli()
    file.write_text(file.read_text() + 'ommend it"\n')
    project.cli()
    assert project.column("id") == ["1", "2"]


def test_rows_that_format_1_read_otherwise_are_replaced_and_not_doubled(project):
    (project.folder / "day=1").mkdir()
    (project.folder / "day=1/a.csv").write_text('prompt\nplain\n"a \\"smart\\" lamp"\n')
    project.set(inputs="day=1/*.csv", accumulate=True)
    old = [{"prompt": "plain"}, {"prompt": r'"a \"smart\" lamp"'}]
    digests = (hashlib.sha256(json.dumps([row, []]).encode()).digest() for row in old)
    kept = {
        "identity": pa.array([int.from_bytes(digest[:8]) for digest in digests], pa.uint64()),
        "source_file": ["day=1/a.csv"] * 2,
        "source_row": [2, 3],
        "images": ["{}"] * 2,
        "values": list(map(json.dumps, old)),
    }
    (project.state / "rows").mkdir(parents=True)
    pq.write_table(pa.table(kept), project.state / "rows/rows-00000000.parquet")
    (project.state / "manifest.json").write_text('{"format": 1}')
    for _ in range(2):
        project.cli()
        assert project.column("prompt") == ["plain", 'a "smart" lamp']
        (project.folder / "day=1/a.csv").touch()


@pytest.mark.parametrize("inputs", ["inbx", "inbx.27", "inbx/*.csv", "inbx/new.csv"])
def test_an_inbox_that_does_not_exist_is_an_error(project, inputs):
    (project.folder / "inbox").mkdir()
    said = project.set(inputs=inputs, accumulate=True).cli(code=2).stderr
    assert "no folder" in said and "Did you mean 'inbox'" in said
    project.set(inputs=inputs.replace("inbx", "inbox").removesuffix(".27")).cli()


def test_two_accumulating_jobs_cannot_share_an_output(project):
    project.set(accumulate=True).write(prompts(2)).write(prompts(2, 2), "other.jsonl").run()
    first, project.job = project.job, project.folder / "second.yaml"
    project.set().run()  # a copy on the same inputs
    assert "`output` of its own" in project.set(inputs="other.jsonl").cli(code=2).stderr
    first.unlink()  # so it was only renamed
    project.cli()
    assert project.column("id") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("values", "leaving"),
    [([1, 2, "n/a"], [3]), ([1, 2, 3.5], [3]), ([None] * 3, [1, 2, 3]), ([], [1, 2, 3])],
)
def test_a_carried_value_that_changes_its_type_or_goes_reaches_previous(project, values, leaving):
    def with_scores(scores):
        return [row | {"score": score} for row, score in zip(prompts(3), scores, strict=True)]

    project.write(with_scores([1, 2, 3])).run()
    project.write(with_scores(values) if values else prompts(3)).cli()
    assert [row["score"] for row in project.previous()] == leaving


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_failures_before_a_signal_give_exit_3_once(project, how):
    project.set(resources={"slots": 4, "workers": 1}, checkpoint_seconds=0.2).inject(SLOW)
    process = project.write([{"prompt": "a" * 600}, *prompts(200)]).start()
    wait_for(lambda: project.logged() > 5)
    process.send_signal(how)
    process.communicate()
    project.env.clear()
    assert "1 row failed in a run that was stopped" in project.cli("run", "-q", code=3).stderr
    assert project.cli("run", "-q").stderr == ""


@pytest.mark.parametrize(("max_failed", "code"), [(0.9, 0), (0, 3)])
def test_one_bad_document_with_many_questions_stops_no_other_row(project, max_failed, code):
    bad = [{"prompt": "a" * 600 + str(n)} for n in range(450)]
    project.set(max_failed=max_failed, resources={"slots": 16}).write([*bad, *prompts(300)])
    project.cli(code=code)
    assert (project.column("error").count(None), project.logged()) == (300, 750)


def test_a_prompt_of_the_whole_row_spreads_over_the_shards(project):
    project.set(prompt="{{ row | tojson }}", slurm={"shards": 4}).write(prompts(200))
    assert min(json.loads(project.cli("plan", "--json").stdout)["shards"]) > 25


def test_slurm_options_add_to_the_gpu_request(project):
    project.write(prompts(1)).set(slurm={"gpus": 1, "options": {"gres": "lscratch:10"}})
    assert "#SBATCH --gres=gpu:1,lscratch:10\n" in project.cli("slurm").stdout
    project.set(slurm={"gpus": 1, "options": {"gres": "gpu:2"}})
    assert "Keep `gpus`" in project.cli("slurm", code=2).stderr


def test_a_url_is_no_output(project):
    project.write(prompts(1))
    refused = project.cli("report", "s3://bucket/x.html", code=2, cwd=project.folder)
    assert "is a URL" in refused.stderr
    assert "is a URL" in project.set(output="s3://bucket/x").cli(code=2).stderr
    assert not (project.folder / "s3:").exists()


def test_the_shipped_nightly_config_is_silent_without_a_gpu(project):
    project.set(extends=ROOT / "configs/nightly-workstation.yaml").write(prompts(2))
    assert project.cli("run", "--quiet").stderr == ""


def test_format_2_opens_whole_and_resumes(tmp_path):
    """The stored folder stands for users' results: it must never be regenerated."""
    project = Project(shutil.copytree(ROOT / "tests/stored/format_2", tmp_path / "job"))
    expected = project.table()
    assert batchllm.results(project.job).equals(expected)
    random_model(project.folder / "tiny.gguf")
    project.write([{"id": "9", "text": "one more"}], "inbox/more.jsonl")
    assert project.run().rows == 2
    assert project.table()[: len(expected)].equals(expected) and not project.previous()
