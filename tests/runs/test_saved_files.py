"""Files and folders as their programs really write them, through the command line."""

import json
import os
import shutil
import subprocess

import openpyxl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import prompts


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("id,prompt\n" + "".join(f"{r['id']},{r['prompt']}\n" for r in rows))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("suffix", "inputs"), [("parquet", "data"), ("csv", "data/"), ("json", "data/**/*")]
)
def test_a_folder_as_spark_writes_it_is_a_data_set(project, suffix, inputs):
    data = project.folder / "data"
    save(data / f"lang=de/part-00000.{suffix}", prompts(2))
    save(project.folder / f"elsewhere/part-00000.{suffix}", prompts(1, 2))
    (data / "lang=pt%2FBR").symlink_to(project.folder / "elsewhere")
    for name in ("_SUCCESS", "._SUCCESS.crc", f"lang=de/.part-00000.{suffix}.crc"):
        (data / name).write_bytes(b"")
    save(data / f"_temporary/0/part-00000.{suffix}", prompts(2))
    project.set(inputs=inputs).cli()
    assert project.column("prompt") == [row["prompt"] for row in prompts(3)]
    assert project.column("lang") == ["de", "de", "pt/BR"]


def test_a_folder_of_both_data_and_documents_is_refused_and_a_circle_ends(project):
    save(project.folder / "data/citation.csv", prompts(1))
    save(project.folder / "data/more.json", prompts(2))
    (project.folder / "data/README.md").write_text("About")
    (project.folder / "data/again").symlink_to(project.folder / "data")
    project.set(inputs="data").cli()
    assert len(project.rows()) == 3
    (project.folder / "data/letter.txt").write_text("Dear")
    assert "format: documents" in project.cli(code=2).stderr


def test_qualtrics_headers_are_no_respondents(project):
    (project.folder / "survey.csv").write_text(
        'Status,Q1\nResponse Type,"Why, in a\nword?"\n'
        '"{""ImportId"":""status""}","{""ImportId"":""QID1_TEXT""}"\nIP Address,Because\n'
    )
    book = openpyxl.Workbook()
    for cells in (["StartDate", "Q1"], ["Start Date", "Why?"], ["2024-01-01", "#N/A"]):
        book.active.append(cells)
    book.save(project.folder / "survey.xlsx")
    project.set(inputs="survey.*", prompt="{{ Q1 }}").cli()
    assert project.column("Q1") == ["Because", "#N/A"]


def test_an_output_of_format_1_is_told_what_reads_differently(project):
    (project.folder / "a.csv").write_text("prompt\nfirst\n")
    project.set(inputs="a.csv").cli()
    manifest = json.loads((project.state / "manifest.json").read_text())
    del manifest["checksum"]
    (project.state / "manifest.json").write_text(json.dumps(manifest | {"format": 1}))
    (project.folder / "a.csv").write_text('prompt\nfirst\n"a \\"smart\\" lamp"\n')
    said = project.cli().stderr
    assert "reads a.csv differently" in said and "reading of the inputs changed: 1 of 2" in said
    os.utime(project.folder / "a.csv")
    assert "differently" not in project.cli().stderr


@pytest.mark.parametrize("end", [",", "", ', {"id": 2, "pro'])
def test_a_json_array_that_is_cut_short_leaves_the_results(project, end):
    (project.folder / "a.json").write_text(json.dumps(prompts(3)))
    project.set(inputs="a.json").run()
    (project.folder / "a.json").write_text(json.dumps(prompts(2))[:-1] + end)
    assert "ends inside its JSON array" in project.cli(code=2).stderr
    assert len(project.rows()) == 3


def test_an_export_never_becomes_an_input(project):
    project.set(inputs="*.jsonl").write(prompts(2)).run()
    project.cli("export", export := project.folder / "out.jsonl")
    export.chmod(0o600)
    shutil.copy(export, project.folder / "copy.jsonl")
    for bookkeeping in ("published.json", "exports.json", "manifest.json"):
        (project.state / bookkeeping).unlink(missing_ok=True)
    project.cli()
    assert project.column("id") == [0, 1]
    export.write_text(export.read_text() + "\n")
    assert "is an export of this job" in project.cli(code=2).stderr


def test_conditions_on_cells_and_on_labels(project):
    (project.folder / "a.csv").write_text("prompt,consent\nNo,TRUE\nb,FALSE\nc,0\nd,1\n")
    steps = [
        {"name": "judge", "prompt": "{{ prompt }}", "choices": [1, 2, 3, 4, 5]},
        {"name": "more", "prompt": "x", "when": "judge >= 1 and judge in [1, 2, 3, 4, 5]"},
    ]
    project.set(inputs="a.csv", steps=steps, when="consent").cli()
    assert [answer is not None for answer in project.column("more")] == [True, False, False, True]
    steps[1]["when"] = "judge == 6"
    assert "'judge' is never 6" in project.set(steps=steps).cli(code=2).stderr
    # Text that the prompt shows is skipped only where it is blank.
    project.set(steps=None, when="prompt").cli()
    assert project.column("finish_reason")[0] != "skipped"


def peak_memory(project):
    process, peak = project.start("run", "--limit", "4"), 0
    while process.poll() is None:
        try:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            process.wait(0.02)
        except (psutil.Error, subprocess.TimeoutExpired):
            continue
    assert process.returncode == 0, process.communicate()[1]
    return peak


@pytest.mark.parametrize("as_categories", [False, True])
def test_a_small_file_of_long_repeated_texts_is_read_in_small_batches(project, as_categories):
    documents = pa.array([f"{n} " + "words " * 8000 for n in range(10)])
    column = pa.DictionaryArray.from_arrays([n % 10 for n in range(10_000)], documents)
    table = pa.table({"document": column, "prompt": [f"question {n}" for n in range(10_000)]})
    pq.write_table(table, project.folder / "rows.parquet", store_schema=as_categories)
    assert peak_memory(project.set(inputs="rows.parquet")) < 600 << 20


def test_a_file_of_many_empty_columns_is_read_in_small_batches(project):
    header = ",".join(["prompt", *(f"c{n}" for n in range(2000))])
    rows = (f"row {n}" + "," * 2000 for n in range(12_000))
    (project.folder / "rows.csv").write_text("\n".join([header, *rows, ""]))
    assert peak_memory(project.set(inputs="rows.csv", keep="prompt")) < 600 << 20
