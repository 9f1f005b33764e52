"""The examples on a folder of documents, with the real models."""

import shutil
import subprocess
import sys

import pytest
from project import ROOT, Project


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(
        ROOT / "examples", tmp_path / "all", ignore=shutil.ignore_patterns("results")
    )


def test_the_archive_is_summarised_from_cron(examples, smol):
    project = Project(examples / "archive")
    command = project.cli("cron", "--schedule", "0 2 * * *").stdout.split(maxsplit=5)[5]
    night = subprocess.run(
        ["env", "-i", "/bin/sh", "-c", command], capture_output=True, check=False
    )
    assert (night.returncode, night.stderr) == (0, b"")
    for row, topic in zip(project.rows(), ("bridge", "library", "recycl", "water"), strict=True):
        assert topic in row["path"] and topic in row["summary"].lower()
    assert len(project.column("notes")[0]) > 1


def test_the_nearest_chunk_answers_the_question(examples):
    Project(examples / "search").run()
    command = [sys.executable, examples / "search/nearest.py", "When can I borrow books?"]
    assert subprocess.check_output(command, text=True).split()[1] == "library-minutes.docx"
