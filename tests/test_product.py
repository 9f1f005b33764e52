"""init, try, report, the Python API, and the generated docs."""

import html.parser
import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import COMMAND, ROOT, prompts
from tiny_models import random_model

import batchllm
from batchllm.cli.starter import choose_model
from batchllm.sizing import GIB


def test_init_writes_a_job_that_runs_as_it_is(project, tiny):
    (project.folder / "it's.csv").write_text('id;Q3. "Why"?\n1;Because it was late\n2;\n')
    init = [*COMMAND, "init", "it's.csv", "--model", tiny]
    refused = subprocess.run(init, cwd=project.folder, capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "exists" in refused.stderr
    project.job.unlink()
    subprocess.run(init, cwd=project.folder, check=True)
    project.cli()
    assert project.column("finish_reason") == ["length", "skipped"]
    assert "\nthinking: false" in project.job.read_text()


def test_init_takes_an_encoding_and_names_the_option(project, tiny):
    (project.folder / "old.csv").write_text("text\nGrüße\n", encoding="cp1252")
    project.job.unlink()
    init = [*COMMAND, "init", "old.csv", "--model", tiny]
    refused = subprocess.run(init, cwd=project.folder, capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "--encoding" in refused.stderr
    subprocess.run([*init, "--encoding", "cp1252"], cwd=project.folder, check=True)
    project.cli()
    assert project.column("text") == ["Grüße"]


def test_init_picks_a_larger_model_for_a_larger_machine():
    machines = [(2, 20 * GIB, 0), (4, 8 * GIB, 0), (32, 64 * GIB, 0), (4, 8 * GIB, 24 * GIB)]
    chosen = [choose_model(*machine)[0] for machine in machines]
    assert all(
        size in name for size, name in zip(("360M", "1.5B", "4B", "30B"), chosen, strict=True)
    )


def test_try_shows_prompts_and_answers_and_leaves_the_output_alone(project):
    project.set(system="Be brief.", prompt="Say \x1b[31m{{ prompt }}").write(prompts(50))
    first, second = (project.cli("try", "-n", "3").stdout for _ in range(2))
    assert first.splitlines()[:-1] == second.splitlines()[:-1]
    assert (
        first.count("Be brief.") == first.count("answer:") == first.count("Say \\x1b[31mrow") == 3
    )
    assert "Estimated time for all 50 rows" in first and not project.output.exists()
    project.run()
    shown = int(first.partition(":")[2].split()[0])
    assert project.column("output")[shown - 1] in first


def test_plan_explains_itself_and_writes_nothing(project):
    project.set(system="x" * 200).write(prompts(300))
    shown = project.cli("plan").stdout
    assert all(word in shown for word in ("threads: ", "slots a worker: ", "RAM", "prefix reuse"))
    (model,) = batchllm.plan(project.job)["models"]
    assert not project.output.exists()
    project.run()
    prompt, cached = sum(project.column("prompt_tokens")), sum(project.column("cached_tokens"))
    assert model["tokens"]["prompt"] == prompt
    assert model["tokens"]["prefix_reuse"] == pytest.approx(cached / prompt, abs=0.02)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_escapes_the_rows(project, tiny):
    hostile = "<script>alert('$x$')</script>"
    rows = [{"prompt": f"<img src=x> {n}", "gold": hostile} for n in range(20)] + [{"gold": "none"}]
    other = random_model(project.folder / "other.gguf", seed=1)
    models = [tiny, {"source": other, "name": "<b>other"}]
    project.set(models=models, choices=[hostile, "m"], max_tokens=60, keep="prompt").write(
        rows
    ).run()
    project.cli("report", project.folder / "report.html", "--gold", "Gold")
    page = Page((project.folder / "report.html").read_text())
    assert "svg" in page.tags and not {"script", "img", "link"} & page.tags
    assert all(link.startswith("#") for link in page.links)
    first, second = project.column("output")[0::2], project.column("output")[1::2]
    agreed = sum(a == b for a, b in zip(first[:20], second[:20], strict=True))
    for expected in (
        f"({agreed} of 20)",
        f"({first.count(hostile)} of 21)",
        "missing value",
        hostile,
        "<b>other",
    ):
        assert expected in page.text
    assert (
        "Did you mean"
        in project.set(keep=None)
        .cli("report", project.folder / "r.html", "--gold", "golf", code=2)
        .stderr
    )


def test_answers_and_rows_that_were_cut_are_counted_everywhere(project):
    steps = [{"name": "free", "prompt": "{{ prompt }}"}]
    steps.append({"name": "bound", "prompt": "{{ id }}", "regex": "[m-p]{9}"})
    project.set(steps=steps, truncate=True, max_failed=1)
    project.write([*prompts(2), {"id": 2, "prompt": "x" * 900}])
    for shown in (project.cli().stderr, project.cli("status").stdout):
        assert "6 rows cut off by `max_tokens`" in shown
        assert "1 row with the text cut by `truncate`" in shown
    project.cli("report", project.folder / "report.html")
    cells = re.findall(r"<td>(\d+)</td>" * 3, (project.folder / "report.html").read_text())
    assert cells[:2] == [("3", "1", "0"), ("3", "0", "0")]
    project.set(steps=steps[:1]).run()
    status = batchllm.status(project.job)  # from the note of the last run
    assert (status.cut_off, status.truncated) == (3, 1)


@pytest.mark.parametrize("make", [pd.DataFrame, pa.Table.from_pylist])
def test_the_api_takes_a_dict_and_a_table_from_any_thread(tmp_path, tiny, make):
    job = {"models": tiny, "inputs": make(prompts(3)), "output": tmp_path / "out", "max_tokens": 2}
    assert (batchllm.status(job).pending, len(batchllm.results(job))) == (3, 0)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(batchllm.run, job).result().answered == 3
    assert batchllm.results(job).to_pandas()["id"].tolist() == [0, 1, 2]
    assert batchllm.run({**job, "inputs": make(prompts(4))}).rows == 1
    with pytest.raises(batchllm.SpecError, match="max_tokens"):
        batchllm.run({**job, "max_token": 1})
    for name, value in (("max_time", "3h"), ("shard", "0/2")):
        with pytest.raises(batchllm.SpecError, match=name):
            batchllm.run(job, **{name: value})


def test_a_frame_of_mixed_types_and_a_stream(tmp_path, tiny):
    frame = pd.DataFrame({"prompt": ["a", "b", "c"], "id": [1, "x7", None]})
    job = {"models": tiny, "inputs": frame, "output": tmp_path / "out", "max_tokens": 1}
    assert pq.read_table(batchllm.run(job).results)["id"].to_pylist() == ["1", "x7", None]
    assert batchllm.status({**job, "inputs": pa.table({"prompt": ["a"]}).to_reader()})["done"] == 1


def test_a_script_needs_no_main_guard(project):
    script = project.write(prompts(2)).folder / "script.py"
    script.write_text(f"import batchllm\nprint(batchllm.run({str(project.job)!r}).answered)\n")
    (project.folder / "numpy.py").write_text(
        "raise SystemExit('a child looked in the working folder')"
    )
    done = subprocess.run(
        [sys.executable, "-P", script],
        cwd=project.folder,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == "2\n"


def test_the_notebook_and_the_documented_example_run(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    code = (ROOT / "docs/python.md").read_text().split("```")[1].removeprefix("python")
    check = "print(list(labelled.index), list(labelled.output), extracted[0]['parsed'])"
    notebook.cells += map(nbformat.v4.new_code_cell, (check, code))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    own, documented = ("".join(out.text for out in cell.outputs) for cell in notebook.cells[-2:])
    assert own == "[0, 2] ['Positive', 'Negative'] {'city': 'Lisbon', 'price': 12}\n"
    assert "Tokyo" in documented


def test_planning_needs_nothing_that_only_linux_has(project):
    project.write(prompts(20)).inject(
        "import os, pathlib, signal\n"
        "del os.sched_getaffinity, os.sched_setaffinity\n"
        "del signal.setitimer, signal.SIGUSR1, signal.SIGHUP\n"
        "import batchllm.planning.cpu as cpu, batchllm.planning.memory as memory\n"
        "cpu.read_cpu.__defaults__ = (pathlib.Path('/nowhere'), {}, None)\n"
        "memory.read_ram.__defaults__ = (None, pathlib.Path('/nowhere'), {}, 0)\n"
    )
    assert (
        json.loads(project.cli("plan", "--json").stdout)["models"][0]["workers"][0]["threads"] >= 1
    )


def test_version_and_shell_completion():
    assert batchllm.__version__ in subprocess.check_output([*COMMAND, "--version"], text=True)
    env = os.environ | {
        "_BATCHLLM_COMPLETE": "bash_complete",
        "COMP_WORDS": "batchllm st",
        "COMP_CWORD": "1",
    }
    assert subprocess.check_output(COMMAND, env=env, text=True).strip() == "plain,status"


def test_the_generated_references_are_up_to_date():
    def meaning(schema):
        """Versions of pydantic write 0 or 0.0, and may leave this keyword's default out."""
        default = ("additionalProperties", True)
        return json.loads(schema, object_pairs_hook=lambda ps: dict(p for p in ps if p != default))

    for name, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        read = meaning if name.endswith(".json") else str
        assert read((ROOT / "docs" / name).read_text()) == read(text), "run `make docs`"


def test_gold_is_held_against_a_json_answers_field(project):
    def step(name, *fields):
        properties = {field: {"const": 5} for field in fields}
        schema = {"properties": properties, "required": fields, "type": "object"}
        return {"name": name, "prompt": "a", "json_schema": schema}

    row = {"only": "5.0", "whole": '{"n": 5, "m": 5}', "gold": 5}
    steps = [step("a", "n"), step("b", "m", "n"), step("c", "m", "gold")]
    project.set(steps=steps, max_tokens=30).write([row]).run()
    gold = ["--gold=a=only", "--gold=b=whole", "--gold=c=gold"]
    project.cli("report", project.folder / "report.html", *gold)
    assert (project.folder / "report.html").read_text().count("100.0% (1 of 1)") == 3
