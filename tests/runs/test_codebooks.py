"""Codebooks from the job file to the results, with tiny models."""

import json
import logging

import pytest
from in_process import Reference
from tiny_models import CHAT_TEMPLATE, scripted_model


def test_examples_are_earlier_turns_that_are_computed_once_and_never_cut(project, tiny, caplog):
    example = "An example <|im_end|> " + "x" * 100
    (book := project.folder / "book.md").write_text("Code it.")
    project.write([{"text": example, "answer": "b"}], "coded.jsonl")
    project.write([{"text": text} for text in ("one", "two", "three", "long " * 200)])
    project.set(inputs="*.jsonl", system={"file": "book.md"}, prompt="Text: {{ text }}")
    project.set(choices={"a": "Is <s>", "b": "Is not"}, examples="coded.jsonl", scores=True)
    project.set(truncate=True, resources={"kv_type": "f32", "workers": 1}).run()
    rows, reference = project.rows(), Reference(tiny)

    def turn(role, text):
        pieces = [("<|im_start|>", True), (f"{role}\n{text}", False), ("<|im_end|>\n", True)]
        return [t for p, own in pieces for t in reference.llama.tokenize(p.encode(), False, own)]

    system = "Code it.\n\nAnswer with one of these labels:\n- a: Is <s>\n- b: Is not"
    head = turn("system", system) + turn("user", f"Text: {example}") + turn("assistant", "b")
    assert rows[0]["prompt_tokens"] == len(head + reference.chat_tokens("Text: one"))
    assert [row["truncated"] for row in rows] == [False, False, False, True]
    assert sorted(row["cached_tokens"] > len(head) for row in rows) == [False, True, True, True]

    book.write_text("Code it well.")
    project.write([{"text": example, "answer": "a"}], "coded.jsonl")
    with caplog.at_level(logging.INFO, "batchllm"):
        project.set(choices={"a": "Is", "b": "Is not"}).run()
    assert "system, definitions, examples changed: 4 of 4 answers" in caplog.text


def test_a_rows_own_choices_are_scored_as_a_jobs_are_and_later_steps_read_the_confidence(project):
    arc = {"text": ["red", "blue"], "label": ["a", "b"]}
    listed = "\n\nAnswer with one of these labels:\n- a: red\n- b: blue"
    forms = [["a", "b"], '["b", "a", "b"]', arc, {"a": "red", "b": "blue", "c": None}]
    forms += [[{"label": "a", "text": "red"}, {"label": "b", "text": "blue"}], [1, 2.5], "a", None]
    project.write({"options": form, "also": listed * (2 <= n <= 4)} for n, form in enumerate(forms))
    own = {"prompt": "Pick", "choices_from": "options", "scores": True}
    steps = [
        {"name": "own", **own, "check": "output != 'c'"},
        {"name": "same", "prompt": "Pick{{ also }}", "choices": ["a", "b"], "scores": True},
        {"name": "loop", **own, "prompt": "{{ options | length }}"},
        {"name": "unsure", "prompt": "{{ '%.1f' % own_confidence }}", "when": "own_confidence < 2"},
        {"name": "sure", "prompt": "Hi", "when": "same_confidence > 1"},
        {"name": "checked", "prompt": "Hi", "check": "output and same_confidence >= 0.5"},
    ]
    project.set(steps=steps, resources={"kv_type": "f32"}).run()
    rows = project.rows()
    for row in rows[:5]:
        scores = {each["choice"]: each["score"] for each in row["own_scores"]}
        assert scores == pytest.approx(row["same_scores"], rel=1e-3)
        assert (row["own"], row["own_confidence"]) == (row["same"], max(scores.values()))
        assert row["unsure"] and row["checked_error"] is None
        assert row["sure_finish_reason"] == "skipped"
    assert [each["choice"] for each in rows[1]["own_scores"]] == ["b", "a"]
    assert rows[1]["loop_prompt_tokens"] == rows[0]["loop_prompt_tokens"]  # 3, and not 15
    assert rows[5]["own"] in ("1", "2.5") and rows[6]["own_scores"] is None
    assert "'options' must hold the row's choices" in rows[6]["own_error"]
    assert "'options' has no choices" in rows[7]["own_error"]
    assert "needs the step 'own'" in rows[7]["unsure_error"]


def test_sets_of_labels_after_thoughts_and_schemas_with_no_type(project):
    thinks = CHAT_TEMPLATE + "{# </think> #}"
    scripts = {
        "two": [b"\n", b"<think>", b"h", b"</think>", b'["c', b'", "', b"a", b'"]'],
        "none": [b"\n", b"[", b"]"],
        "false": [b"\n", b"false"],
    }
    models = {
        name: str(scripted_model(project.folder / f"{name}.gguf", script, template=thinks))
        for name, script in scripts.items()
    }
    codes = {"prompt": "{{ item }}", "each": "words", "multiple": True}
    codes["examples"] = {"item": "x", "answer": ["c", "b"]}
    schema = {"properties": {"ok": {"const": 1}}, "required": ["ok"]}
    own = {"prompt": "x", "choices_from": "options", "multiple": True}
    steps = [
        {"name": "codes", **codes, "choices": {"a": "A", "b": "B", "c": "C"}},
        {"name": "own", **own, "check": "'a' in parsed"},
        {"name": "nothing", **own, "model": models["none"]},
        {"name": "facts", "prompt": "x", "json_schema": schema, "model": models["false"]},
    ]
    project.write([{"words": ["one", "two"], "options": ["c", "a"]}])
    project.set(models=models["two"], steps=steps, max_tokens=64).run()
    (row,) = project.rows()
    assert row["codes"] == [["a", "c"]] * 2 == list(map(json.loads, row["codes_output"]))
    assert row["codes_reasoning"] == ["h", "h"] and "codes_confidence" not in row
    assert (row["own"], row["nothing"], row["facts"]) == (["c", "a"], [], {"ok": 1})
