import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from project import MINILM, prompts
from tiny_models import random_model


def export(project, name, *options, code=0):
    shown = project.cli("export", project.folder / name, *options, code=code)
    return shown.stderr if code else project.folder / name


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_formats_hold_the_same_rows_and_formulas_stay_text(project):
    texts = ["=1+1", "+cmd", "-3.5", "@SUM(A1)", " =2", 'plain, "é"\nline']
    project.write([{"prompt": text, "=head": float("nan")} for text in texts]).run()
    assert pq.read_table(export(project, "a.parquet"))["output"] == project.table()["output"]
    assert [(row["prompt"], row["=head"]) for row in lines_of(export(project, "a.jsonl"))] == [
        (t, None) for t in texts
    ]
    with export(project, "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:2] == ["prompt", "'=head"]
    assert [row[0] for row in rows] == ["'=1+1", "'+cmd", "-3.5", "'@SUM(A1)", "' =2", texts[5]]


def test_export_replaces_only_its_own_files(project):
    project.write(prompts(1)).run()
    path = export(project, "a.csv")
    export(project, "a.csv")
    path.write_text("my notes")
    assert "--force" in export(project, "a.csv", code=2)
    assert path.read_text() == "my notes"
    export(project, "a.csv", "--force")
    assert "one of the job's inputs" in export(project, "rows.jsonl", "--force", code=2)


def test_wide_has_a_column_a_model(project, tiny):
    project.write(prompts(3)).run()
    first = project.column("output")
    project.set(models=[tiny, random_model(project.folder / "id.gguf", seed=1)]).run(limit=2)
    rows = lines_of(export(project, "wide.jsonl", "--wide"))
    assert [(row["id"], row["tiny"]) for row in rows] == list(enumerate(first))
    assert [row["id_answer"] for row in rows] == [*project.column("output")[1:4:2], None]


def line(name, url, **body):
    return {
        "custom_id": name,
        "method": "POST",
        "url": f"/v1/{url}",
        "body": {"model": "x", **body},
    }


def test_openai_lines_bring_their_own_settings(project):
    hello = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    as_json = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    rows = [
        line("short", "chat/completions", messages=hello, max_tokens=2),
        line("long", "chat/completions", messages=hello, max_completion_tokens=9, n=1),
        line(
            "warm",
            "chat/completions",
            messages=hello,
            max_tokens=9,
            temperature=5,
            logprobs=True,
            top_logprobs=2,
        ),
        line("json", "chat/completions", messages=hello, max_tokens=30, response_format=as_json),
        line("raw", "completions", prompt="<|im_end|>", logprobs=1),
        line(
            "guess",
            "chat/completions",
            messages=hello,
            parallel_tool_calls=False,
            prediction={"type": "content", "content": "hi"},
        ),
        line("vector", "embeddings", input="hello"),
    ]
    project.set(keep=[]).write(rows).cli(code=3)
    assert project.run().rows == 0
    found = {
        row["custom_id"]: row
        for row in lines_of(export(project, "out.jsonl", "--format", "openai"))
    }
    chats = {
        name: ChatCompletion.model_validate(found[name]["response"]["body"], strict=True).choices[0]
        for name in ("short", "long", "warm", "json")
    }
    short, long, warm, as_json = (choice.message.content for choice in chats.values())
    assert (len(short), len(long), long[:2]) == (2, 9, short) and warm != long
    assert (
        len(chats["warm"].logprobs.content[0].top_logprobs) == 2 and chats["long"].logprobs is None
    )
    assert list(json.loads(as_json)) == ["ok"]
    raw = Completion.model_validate(found["raw"]["response"]["body"], strict=True)
    assert (raw.usage.prompt_tokens, len(raw.choices[0].logprobs.tokens)) == (10, 6)
    assert "`prediction`" in found["guess"]["error"]["message"]
    assert "/v1/embeddings" in found["vector"]["error"]["message"]


def test_openai_embedding_lines_need_no_task_key(project):
    project.set(models=MINILM).write([line("a", "embeddings", input=["hello"])]).run()
    (row,) = lines_of(export(project, "out.jsonl", "--format", "openai"))
    vector = (
        CreateEmbeddingResponse.model_validate(row["response"]["body"], strict=True)
        .data[0]
        .embedding
    )
    assert (len(vector), sum(x * x for x in vector)) == (384, pytest.approx(1))


def test_embedding_lines_embed_their_input_and_not_the_jobs_system_text(project):
    project.set(models=MINILM).write([line(text, "embeddings", input=text) for text in "ab"]).run()
    expected = project.column("embedding")
    project.set(system="Be brief.").run()
    assert np.allclose(project.column("embedding"), expected, atol=1e-3)


def test_a_lines_stop_does_not_cut_json(project):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    hello = [{"role": "user", "content": "hello"}]
    project.set(json_schema=schema, max_tokens=30)
    project.write([line("a", "chat/completions", messages=hello, stop=":")]).cli()
    assert project.column("parsed")[0]["ok"] in (True, False)


def test_embeddings_beside_a_failed_row_can_be_read(project):
    project.set(models=MINILM, task="embed").write([{"prompt": "a"}, {"id": 1}]).cli(code=3)
    assert [vector and len(vector) for vector in project.column("embedding")] == [384, None]


def test_nanoseconds_inside_lists_and_structs_survive_without_pandas(project):
    moment = pa.timestamp("ns")
    columns = {
        "prompt": ["a row"],
        "visits": pa.array([[1_000_000_001]], pa.list_(moment)),
        "first": pa.array([{"at": 2_000_000_000}], pa.struct({"at": moment})),
        "by_place": pa.array([[("home", 3)]], pa.map_(pa.string(), moment)),
    }
    pq.write_table(pa.table(columns), project.folder / "rows.parquet")
    project.set(inputs="rows.parquet").cli()
    assert project.table()["visits"].chunk(0).flatten().cast(pa.int64())[0].as_py() == 1_000_000_001
    project.cli("export", project.folder / "out.jsonl")
    row = json.loads((project.folder / "out.jsonl").read_text())
    assert row["visits"] == ["1970-01-01 00:00:01.000000001"]
    assert row["first"] == {"at": "1970-01-01T00:00:02"}


def test_an_export_says_what_it_left_out(project):
    project.write(prompts(5)).run(limit=2)
    assert "3 pending" in project.cli("export", project.folder / "part.csv").stderr
    project.run()
    assert project.cli("export", project.folder / "part.csv").stderr == ""
