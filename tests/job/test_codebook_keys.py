"""What the model is shown of a codebook, and the mistakes that one can have. No model runs."""

import json
from enum import Enum

import jsonschema_rs
import openpyxl
import pytest
import yaml
from pydantic import BaseModel

from batchllm import SpecError
from batchllm.inputs.finding import find_files
from batchllm.job.json_schema import job_schema
from batchllm.job.loading import load_job
from batchllm.launch.submission import _frozen
from batchllm.pipeline.messages import MessageMaker
from batchllm.pipeline.rendering import constant_head

START = "models: hf:a/b\ninputs: rows.csv\noutput: out\n"
ROW = {"text": "Late", "answer": "Late", "options": '["a", "b"]'}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "rows.csv").write_text('text,answer,options\nLate,Late,"[""a"", ""b""]"\n')

    def loading(text, *settings, **files):
        for name, content in files.items():
            (tmp_path / name.replace("_", ".")).write_text(content)
        (tmp_path / "job.yaml").write_text(START + text)
        return load_job(tmp_path / "job.yaml", settings)

    return loading


def shown(job, row=ROW, answers=None):
    messages = MessageMaker(job.tasks[-1]).messages(row, answers or {}, None)[0]
    return [message["content"] for message in messages]


def test_definitions_and_examples_are_the_head_of_every_request(load):
    text = """
system: {file: book.md}
prompt: 'Text: {{ text }}'
choices: {yes: "It is {{ so }}", no: off, 1.10: 7, null: }
examples:
  - {text: 1.10, answer: no}
  - {text: "{{ raw }}", answer: 1.10}
  - {text: x, answer: YES}
"""
    job = load(text, book_md="Code it.\n")
    assert job.steps[0].keys.choices == ["yes", "no", "1.10", "null"]
    system = "Code it.\n\nAnswer with one of these labels:\n"
    system += "- yes: It is {{ so }}\n- no: off\n- 1.10: 7\n- null"
    turns = ["Text: 1.10", "no", "Text: {{ raw }}", "1.10", "Text: x", "yes"]
    assert shown(job) == [system, *turns, "Text: Late"]
    head = json.loads(constant_head(job.tasks[0]) + '"}]')
    assert [message["content"] for message in head] == [system, *turns, "Text: "]
    assert jsonschema_rs.is_valid(job_schema(), yaml.load(START + text, yaml.BaseLoader))


def test_definitions_come_before_a_system_text_that_varies_and_after_a_rows_own(load, tmp_path):
    listed = "Answer with one of these labels:\n- a: A\n- b: B"
    job = load("system: 'On {{ text }}'\nprompt: Well?\nchoices: {a: A, b: B}")
    assert shown(job) == [f"{listed}\n\nOn Late", "Well?"]
    assert constant_head(job.tasks[0]).endswith("- b: B\\n\\nOn ")
    chat = [{"role": "system", "content": "Mine"}, {"role": "user", "content": "Hi"}]
    text = "choices: {a: A, b: B}\nexamples: {prompt: Ho, answer: b}"
    job = load(text, "inputs=chat.jsonl", chat_jsonl=json.dumps({"messages": chat}))
    assert shown(job, {"messages": chat}) == [f"Mine\n\n{listed}", "Ho", "b", "Hi"]


def test_files_are_found_beside_the_job_that_names_them_and_are_frozen(load, tmp_path):
    (base := tmp_path / "base").mkdir()
    (base / "book.md").write_text("Code it.")
    (base / "ask.txt").write_text("Text: {{ text }}\n")
    book = openpyxl.Workbook()
    for row in [("Text", "Answer"), ("Fine", True), ("Two", "no; yes"), ("None", None)]:
        book.active.append(row)
    book.save(base / "coded.xlsx")
    (base / "base.yaml").write_text(
        "system: {file: book.md}\nsteps:\n- {name: a, prompt: {file: ask.txt}, multiple: true, "
        "examples: coded.xlsx, choices: {yes: Y, no: N}}"
    )
    job = load("extends: base/base.yaml")
    turns = ["Text: Fine", '["yes"]', "Text: Two", '["yes", "no"]', "Text: None", "[]"]
    assert shown(job)[0].startswith("Code it.\n\nAnswer with a JSON list")
    assert shown(job)[1:-1] == turns
    (frozen := tmp_path / "job.frozen.json").write_text(json.dumps(_frozen(job)[0]))
    base.rename(tmp_path / "gone")
    assert shown(load_job(frozen)) == shown(job)


def test_the_jobs_own_files_are_no_inputs(load):
    text = "prompt: {file: ask.csv}\nexamples: coded.csv"
    files = {"ask_csv": "{{ text }}", "coded_csv": "text,answer\nFine,good\n"}
    for inputs in ("*.csv", "[rows.csv, c*.csv, a*]"):
        job = load(text + "\naccumulate: true", f"inputs={inputs}", **files)
        assert [file.name for file in find_files(job.spec)] == ["rows.csv"]
    assert len(_frozen(job)[0]["inputs"][1]["files"]) == 0
    assert find_files(load(text, "inputs=coded.csv").spec)[0].name == "coded.csv"  # asked for


def test_an_examples_json_is_written_as_the_model_must_write_it(load):
    job = load("""
prompt: '{{ answer }}'
json_schema:
  properties:
    ok: {type: boolean}
    zip: {type: string}
    sizes: {type: array, items: {type: number}}
    word: {enum: [yes, no]}
examples:
  - {answer: First, output: {word: no, sizes: [1.10, 2], zip: 1234, ok: yes}}
  - {answer: Second, output: '{"zip":"é"}'}
""")
    first = '{"ok": true, "zip": "1234", "sizes": [1.1, 2], "word": "no"}'
    assert shown(job) == ["First", first, "Second", '{"zip": "é"}', "Late"]


def test_examples_bring_their_own_item_earlier_answers_and_choices(load):
    text = """
steps:
  - {name: facts, prompt: '{{ text }}', json_schema: {properties: {city: {type: string}}}}
  - name: pick
    each: text.split()
    prompt: '{{ item_index }} {{ item }} {{ facts.city }}'
    choices_from: options
    examples: coded.jsonl
"""
    options = {"label": ["A", "B"], "text": ["red", "blue"]}
    row = {"item": "Sky", "facts": '{"city": "Rome"}', "options": options, "answer": "B"}
    job = load(text, coded_jsonl=json.dumps(row))
    asked = shown(job, answers={"item": "Sea", "item_index": 1, "facts": {"city": "Oslo"}})
    listed = "Answer with one of these labels:\n- A: red\n- B: blue"
    assert asked == [f"0 Sky Rome\n\n{listed}", "B", "1 Sea Oslo"]


ASK = "prompt: '{{ text }}'\n"
LABELS = ASK + "choices: [a, b]\n"
FIRST = "steps:\n- {name: one, prompt: x, choices: [a, b], multiple: true}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ASK + "system: rows.csv", "job.yaml:5: system: the model would be sent just this file's"),
        ("prompt: {file: none.md}", "prompt: cannot read"),
        ("prompt: {path: bad.md}", "prompt: expected text, or {file: PATH}"),
        ("prompt: {file: bad.md}", "bad.md:2: not valid Jinja"),
        (ASK + "choices: {a: [x], b: y}", "choices.a: expected text"),
        (ASK + "choices: [{a: x}, b]", "choices.0: expected a label. For definitions"),
        (ASK + "choices: {a: x}", "list at least two"),
        (ASK + "multiple: true", "multiple: needs `choices`"),
        (LABELS + "multiple: true\nscores: true", "scores: cannot be combined with `multiple`"),
        (LABELS + "choices_from: options", "choices_from: cannot be combined with `choices`"),
        (ASK + "choices_from: option", "choices_from: 'option' is not a column"),
        (
            LABELS + "examples:\n- {text: x, answer: a}\n- {text: x, answer: c}",
            "yaml:8: examples.1",
        ),
        (LABELS + "examples: bad.csv", "bad.csv:3: the answer 'c' is not among the choices: a, b"),
        (LABELS + "examples: none.csv", "examples: No input file matches"),
        (LABELS + "examples: many.csv", "more than the limit of 1,000"),
        (LABELS + "examples: [x]", "examples.0: expected a file's name, or rows"),
        (LABELS + "examples: [{text: x}]", "Give the example's answer under `answer`"),
        (LABELS + "examples: [{answer: a}]", "examples.0: no value for 'text'"),
        (LABELS + "examples: [{text: x, answer: a}]\nraw: true", "`raw` has none"),
        ("prompt: '{{ answer }}'\nexamples: [{answer: a}]", "answer under `output`"),
        (ASK + "regex: '[0-9]+'\nexamples: [{text: x, answer: 1a}]", "does not fit `regex`"),
        (ASK + "json_schema: {type: integer}\nexamples: {text: x, answer: a}", "fit `json_schema`"),
        (FIRST + "examples: bad.csv", "examples: a job with `steps` sets this in a step"),
        (FIRST + "- {name: two, prompt: x, when: one == 'a'}", "'one' is a list. Write 'a' in"),
        (FIRST + "- {name: two, prompt: '{{ one_confidence }}'}", "that picks one label"),
    ],
)
def test_mistakes(load, text, message):
    files = {"bad_md": "Fine\n{{ a b }}", "bad_csv": "text,answer\nx,a\ny,c\n"}
    with pytest.raises(SpecError) as raised:
        load(text, **files, many_csv="text,answer\n" + "x,a\n" * 1001)
    assert message in str(raised.value) and len(str(raised.value).splitlines()) == 1


class Mood(Enum):
    GLAD = "glad"


class Review(BaseModel):
    mood: Mood
    stars: int


def test_a_pydantic_class_is_its_schema(load, tmp_path):
    job = {"models": "hf:a/b", "inputs": tmp_path / "rows.csv", "output": tmp_path / "out"}
    review = Review(mood=Mood.GLAD, stars=5)
    step = {"prompt": "{{ text }}", "json_schema": Review}
    step["examples"] = [{"text": "Super", "answer": review}]
    for loaded in (load_job(job | step), load_job(job | {"steps": {"name": "a", **step}})):
        assert loaded.steps[0].keys.json_schema == Review.model_json_schema()
        assert Review.model_validate_json(shown(loaded)[1]) == review
    with pytest.raises(SpecError, match="pass the class Review"):
        load_job(job | {"prompt": "x", "json_schema": review})
