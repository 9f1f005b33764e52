"""`batchllm.apply`, and results read back into a notebook."""

import datetime
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from project import prompts

import batchllm
from batchllm.workers.pool import Pool

TEXTS = ["one", "second text", "and the third text"]


@pytest.fixture
def apply(tiny):
    job = {"models": tiny, "prompt": "Say {{ text }}", "max_tokens": 3, "progress": False}
    return lambda data, **keys: batchllm.apply(data, **job | keys)


def test_each_kind_comes_back_as_it_was_and_is_computed_once(apply, monkeypatch):
    rows = apply(TEXTS)
    assert [row["text"] for row in rows] == TEXTS
    lengths = [row["prompt_tokens"] - len(row["text"]) for row in rows]
    assert len(set(lengths)) == 1  # a token a byte, so each answer is beside its own row
    outputs = [row["output"] for row in rows]
    monkeypatch.setattr(Pool, "__init__", None)

    frame = pd.DataFrame({"text": ["left out", *TEXTS], "model": pd.Categorical(list("abab"))})
    frame[7], frame["output"] = [object(), {1}, None, 2], datetime.date(2020, 1, 2)
    for chosen in (frame[1:], frame.iloc[[3, 1, 1, 2]], frame[1:].set_index(["model", "text"])):
        before, answered = chosen.copy(), apply(chosen)
        own = answered.iloc[:, : chosen.shape[1]].rename(columns={"input_output": "output"})
        pd.testing.assert_frame_equal(own, before)
        pd.testing.assert_frame_equal(chosen, before)
        texts = chosen.reset_index()["text"]
        assert answered["output"].tolist() == [outputs[TEXTS.index(text)] for text in texts]
    assert apply(frame["text"][2:].rename("other"))["output"].to_dict() == {
        2: outputs[1], 3: outputs[2],
    }  # fmt: skip

    columns = {"text": TEXTS, "day": [datetime.date(2020, 1, 2)] * 3}
    polars = pl.DataFrame(columns)
    assert (
        apply(polars)
        .select("text", "day", "output")
        .equals(polars.with_columns(output=pl.Series(outputs)))
    )
    table = apply(pa.table(columns), keep="day")
    assert table.column_names[:2] == ["day", "output"] and table["output"].to_pylist() == outputs
    dicts = [{"text": TEXTS[0], "id": 2**70}, {"text": TEXTS[1], "id": "x"}, {"id": None}]
    first, _, last = answered = apply(dicts)
    assert all(row.items() >= own.items() for row, own in zip(answered, dicts, strict=True))
    assert first["output"] == outputs[0] and "text" in last["error"] and "text" not in last
    assert apply([]) == [] and apply(frame[:0])["output"].tolist() == []


def test_several_answers_share_their_row_s_index_and_the_cache_can_be_cleared(apply):
    frame = pd.DataFrame({"text": TEXTS[:2]}, index=["b", "a"])
    schema = {
        "type": "object",
        "properties": {
            "n": {
                "type": "array",
                "items": {"type": "integer", "enum": [1]},
                "minItems": 1,
                "maxItems": 1,
            }
        },
        "required": ["n"],
    }
    answered = apply(frame, samples=2, json_schema=schema, max_tokens=20)
    assert list(answered["sample"].items()) == [("b", 0), ("b", 1), ("a", 0), ("a", 1)]
    assert answered["parsed"].tolist() == [{"n": [1]}] * 4
    cache = batchllm.answer_cache()
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700 and not list(cache.glob("*/*.parquet"))
    batchllm.clear_answer_cache()
    assert not cache.exists()


def test_a_row_s_prompt_depends_on_no_other_row_or_column(apply):
    spelled = [({"a": 1}, '{"a": 1}'), ({"bb": 2}, '{"bb": 2}'), (1, "1"), (2.5, "2.5")]
    spelled += [(np.float32(0.1), "0.1"), (pd.Period("2020-01"), "2020-01"), ("a\ud800", "a?")]
    spelled += [(2**70, str(2**70)), ({2, 1}, "[1, 2]"), (["x", 1], '["x", 1]')]
    values, texts = map(list, zip(*spelled, strict=True))
    expected = [row["finished_at"] for row in apply(texts)]  # the same requests have these too
    frame = pd.DataFrame({"text": [*values, pd.NA, pd.NaT]}, index=[0, *"abcdefghijk"])
    frame["unused"] = pd.arrays.SparseArray([0] * 12)
    answered = apply(frame)
    assert answered["finished_at"][:-2].tolist() == expected
    assert answered["error"][-2:].str.contains("text").all()
    viewed = pa.table({"text": pa.array(texts, pa.string_view())})
    assert apply(viewed)["finished_at"].to_pylist() == expected

    items = apply(
        pd.DataFrame({"c": [["1", "2.5"], [], ["0.1"]]}), each="c", prompt="Say {{ item }}"
    )
    assert items.index.tolist() == [0, 0, 1, 2]
    assert items["finished_at"].dropna().tolist() == expected[2:5]
    labels = apply(["a"], choices=pd.Series(["p", "q", "p"]).unique(), scores=True)
    assert list(labels[0]["scores"]) == ["p", "q"]


def test_two_at_once_take_turns(apply):
    with ThreadPoolExecutor() as threads:
        answered = list(threads.map(apply, [["first at once"], ["second at once"]]))
    assert all(row["output"] for (row,) in answered)


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ("rows.csv", {}, "give files to `run`"),
        (TEXTS, {"inputs": "a.csv"}, "takes no `inputs`"),
        (TEXTS, {"max_token": 1}, "max_tokens"),
        (TEXTS, {"keep": "txt"}, "Did you mean 'text'"),
        ([{"txt": "a"}], {}, "'text' is not a column"),
        (pd.DataFrame([[1, 2]], columns=["text", "text"]), {}, "two columns called"),
    ],
)
def test_a_mistake_is_named(apply, data, keys, message):
    with pytest.raises(batchllm.UnusableError, match=message):
        apply(data, **keys)


def test_results_keep_a_frame_s_index_and_come_from_a_folder_too(project):
    frame = pd.DataFrame(prompts(4))
    job = project.spec | {"inputs": frame[2:], "output": project.output}
    batchllm.run(job, progress=False)
    assert batchllm.results(job).to_pandas()["id"].to_dict() == {2: 2, 3: 3}
    assert batchllm.results(job | {"keep": "prompt"}).to_pandas().index.tolist() == [2, 3]
    assert batchllm.results(project.output).to_pylist() == project.rows()

    project.write(prompts(1, 2), "a.jsonl").write([prompts(1, 3)[0] | {"id": "x"}], "b.jsonl")
    project.set(inputs="?.jsonl", publish="per_file").run()
    assert batchllm.results(str(project.output))["id"].to_pylist() == ["2", "x"]
    with pytest.raises(batchllm.InputError, match="no results yet"):
        batchllm.results(project.folder)
