"""Each example, run from a copy, with a check that its answers make sense."""

import runpy
import shutil

import numpy as np
import pytest
from project import ROOT, Project
from tiny_models import CHAT_TEMPLATE, scripted_model


@pytest.fixture
def example(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "all", ignore=shutil.ignore_patterns("results"))

    def running(name, *settings):
        project = Project(tmp_path / "all" / name)
        project.cli("run", *(word for setting in settings for word in ("--set", setting)))
        return project

    return running


def test_quickstart(example):
    answers = {row["term"]: row["output"].lower() for row in example("quickstart").rows()}
    assert "plants" in answers["photosynthesis"] and "price" in answers["inflation"]


def test_labels(example):
    rows = example("labels").rows()
    assert sum(row["output"] == row["expected"] for row in rows) >= 9
    for row in rows:
        assert sum(row["scores"].values()) == pytest.approx(1, abs=1e-5)
        assert row["confidence"] == row["scores"][row["output"]] >= 0.5


def test_cascade(example):
    rows = example("cascade").rows()
    unsure = [row for row in rows if row["quick_confidence"] < 0.6]
    assert 0 < len(unsure) < len(rows) and unsure == [row for row in rows if row["careful"]]
    assert sum((row["careful"] or row["quick"]) == row["expected"] for row in rows) >= 9


def test_extraction(example):
    assert example("extraction").column("parsed")[0] == {"city": "Lisbon", "price": 12}


def test_patterns(example):
    row = example("patterns").rows()[0]
    assert row["year"] == "1923" == "".join(entry["token"] for entry in row["year_logprobs"])
    assert row["verdict"] in ("It is about a library.", "It is about a bridge.")


def test_reasoning_with_a_scripted_model(example, tmp_path):
    script = [b"\n", b"<think>", b"h", b"m", b"</think>"]
    model = scripted_model(tmp_path / "m.gguf", script, template=CHAT_TEMPLATE + "{# </think> #}")
    row = example("reasoning", f"models.0.source={model}").rows()[0]
    assert row["reasoning"] == "hm" and row["output"] in ("yes", "no")


def test_embeddings(example):
    beans, insurance, tomatoes = np.array(example("embeddings").column("embedding"))
    assert beans @ tomatoes > beans @ insurance + 0.2


def test_steps(example):
    rows = example("steps").rows()
    assert [row["mood"] for row in rows] == ["Negative", "Positive", "Negative"]
    assert "kettle" in rows[0]["facts"]["product"].lower() and "kettle" in rows[0]["reply"].lower()
    assert rows[1]["reply"] is None


def test_openai(example):
    assert "Paris" in example("openai").column("output")[0]


def test_lora(example, tmp_path):
    runpy.run_path(str(tmp_path / "all/lora/make_adapter.py"))
    outputs = example("lora").column("output")
    changed = [plain != adapted for plain, adapted in zip(outputs[::2], outputs[1::2], strict=True)]
    assert sum(changed) > len(changed) / 2  # rounding alone changes a few
