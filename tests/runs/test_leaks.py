"""What a job is not to keep, or only its owner is to read, stays so."""

import stat

import pytest
from project import prompts, wait_for


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "id,prompt,gold\n1,SECRET,m\n2,SECRET,m,extra\n"),
        ("rows.jsonl", '{"id": 1, "prompt": "SECRET", "gold": "m"}\n{"prompt": "SECRET" oops}\n'),
        ("rows.jsonl", '{"id": 1, "prompt": "a", "gold": "m"}\n{"id": 2, "key": "SECRET"}\n'),
    ],
)
def test_columns_that_are_not_kept_reach_no_error_report_or_mail(project, name, content):
    (project.folder / name).write_text(content)
    project.set(inputs=name, keep="id", prompt="{{ row[key] if key else prompt }}")
    mail = project.cli("run", "--quiet", code=3).stderr
    project.cli("report", report := project.folder / "report.html", "--gold", "gold")
    assert f"{name}:" in mail
    assert "SECRET" not in mail + str(project.rows()) + report.read_text()


def test_results_and_exports_keep_their_permissions(project):
    project.write(prompts(2)).run()
    project.cli("export", export := project.folder / "out.csv")
    private = [project.output / "results.parquet", export]
    for path in private:
        path.chmod(0o600)
    project.write(prompts(2, 1)).cli()
    project.cli("export", export)
    paths = [*private, *project.output.glob("previous/*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600] * 3


@pytest.mark.parametrize("arguments", [("export", "out.csv"), ("report", "out.html"), ("status",)])
def test_a_signal_leaves_no_rows_behind(project, arguments):
    (scratch := project.folder / "tmp").mkdir()
    project.write(prompts(2)).inject(
        "import time, batchllm.pipeline.rendering as r\nr.Renderer.add = lambda *_: time.sleep(600)"
    )
    project.env["TMPDIR"] = str(scratch)
    process = project.start(*arguments, cwd=project.folder)
    wait_for(lambda: list(scratch.glob("*/*/*.arrow")))
    process.terminate()
    assert process.wait(30) == 75
    assert not [*scratch.iterdir(), *project.folder.glob("*out.*")]
