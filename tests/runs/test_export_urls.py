import io

import pytest
from project import prompts
from python_calamine import CalamineWorkbook
from s3_server import SECRET

import batchllm
from batchllm.exported import Exported
from batchllm.inputs import remote
from batchllm.layout import OutputLayout

URL = "s3://corpus/out/a.csv"


def test_every_format_reaches_a_bucket_as_it_does_a_folder(project, s3):
    project.write(prompts(2)).run()
    for kind in ("parquet", "jsonl", "csv", "openai"):
        for target in (f"s3://corpus/{kind}", project.folder / kind):
            batchllm.export(project.job, target, format=kind)
        assert s3.get(kind) == (project.folder / kind).read_bytes()
    project.cli("export", "s3://corpus/é #1?.xlsx", cwd=project.folder)
    book = CalamineWorkbook.from_filelike(io.BytesIO(s3.get("é #1?.xlsx")))
    _, *rows = book.get_sheet_by_index(0, load_merged_cells=False).to_python()
    assert [row[1] for row in rows] == project.column("prompt")
    assert not (project.folder / "s3:").exists()


def test_an_object_is_replaced_only_if_it_is_our_unchanged_export(project, s3):
    def is_known():
        return Exported(OutputLayout(project.output)).is_object(URL, remote.version_of(URL))

    project.write(prompts(2)).run(limit=1)
    assert batchllm.export(project.job, URL) == 1
    project.run()
    assert batchllm.export(project.job, URL) == 0
    assert is_known() and b"row 1 of" in s3.get("out/a.csv")

    (project.folder / "copy.csv").write_bytes(s3.get("out/a.csv"))
    project.set(inputs="*.csv")
    with pytest.raises(batchllm.InputError, match="No input file matches"):
        batchllm.status(project.job)
    project.set(inputs="rows.jsonl")

    s3.put("out/a.csv", b"my notes")
    with pytest.raises(batchllm.UnusableError, match="--force"):
        batchllm.export(project.job, URL)
    assert not is_known() and s3.get("out/a.csv") == b"my notes"

    s3.fault = lambda method, *_: 403 if method == "PUT" else None
    with pytest.raises(batchllm.BatchllmError, match=f"Cannot write {URL}") as refused:
        batchllm.export(project.job, URL, force=True)
    assert SECRET not in str(refused.value)
    assert not is_known() and s3.get("out/a.csv") == b"my notes"

    s3.fault = lambda *_: None
    batchllm.export(project.job, URL, force=True)
    assert is_known()


def test_an_export_beside_the_inputs_neither_becomes_one_nor_replaces_one(project, s3):
    s3.put("out/rows.csv", b"prompt\nHello\n")
    project.set(inputs="s3://corpus/out/*.csv").run(limit=0)
    batchllm.export(project.job, URL)
    assert batchllm.status(project.job).total == 1
    with pytest.raises(batchllm.UnusableError, match="one of the job's inputs"):
        batchllm.export(project.job, "s3://corpus/out/rows.csv", force=True)
    s3.put("out/a.csv", b"prompt\nedited\n")
    with pytest.raises(batchllm.InputError, match="has changed since"):
        batchllm.status(project.job)


def test_a_url_that_cannot_be_written_is_refused_before_any_request(project, s3):
    project.write(prompts(1))
    signed = s3.endpoint.replace("://", "://me:hunter2@") + "/corpus/a.csv?sig=hunter2"
    for url, words in {
        signed: "Name an s3://",
        "s3://me:hunter2@corpus/a.csv": "login does not belong",
        "s4://corpus/a.csv": "starts with s3://",
        "s3://corpus/out.csv/": "Add a file's name",
        "s3://corpus": "Add a file's name",
        "s3://corpus/a.xls": r"\.xlsx",
    }.items():
        s3.requests.clear()
        with pytest.raises(batchllm.UnusableError, match=words) as refused:
            batchllm.export(project.job, url)
        assert "hunter2" not in str(refused.value) and not s3.requests
