import json

import jsonschema
import pytest
import yaml
from project import ROOT

from batchllm import SpecError
from batchllm.job.json_schema import job_schema
from batchllm.job.loading import load_job

BASE = "models: hf:some/model\ninputs: rows.jsonl\noutput: out\n"
ALIAS_BOMB = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.fixture
def load(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "p", "text": "t", "Q3. Why?": "w"}\n')

    def loading(text, *settings, base=BASE):
        (tmp_path / "job.yaml").write_text(base + text)
        return load_job(tmp_path / "job.yaml", settings)

    return loading


def problems(load, *arguments, **options):
    with pytest.raises(SpecError) as caught:
        load(*arguments, **options)
    return [problem.partition("job.yaml:")[2] or problem for problem in caught.value.problems]


def test_all_mistakes_come_at_once_with_line_key_and_suggestion(load):
    found = problems(
        load,
        "temprature: 1\nprompt: 'Say {{ txet }}'\nresources:\n  slots: many\n  thread: 2\n"
        "regex: '(a'\nmax_tokens: 5\nmax_tokens: 6\n",
    )
    assert len(found) == 6
    for start, hint in [
        ("4: temprature:", "Did you mean 'temperature'?"),
        ("5: prompt:", "Did you mean 'text'?"),
        ("7: resources.slots:", "not 'many'"),
        ("8: resources.thread:", "Did you mean 'threads'?"),
        ("9: regex:", "does not compile"),
        ("11:", "set twice"),
    ]:
        assert any(line.startswith(start) and hint in line for line in found), (start, found)


def test_yaml_means_what_was_typed(load):
    job = load(
        "choices: [yes, no, 1.10, null, 007]\ntemperature: 1e-1\nslurm: {time: 12:00:00}\n"
        "models:\n  - {source: 'hf:a/b', name: 1.50, template_args: {enable_thinking: no, n: 2}}\n",
        base="inputs: rows.jsonl\noutput: out\n",
    )
    assert job.spec.choices == ["yes", "no", "1.10", "null", "007"]
    assert (job.spec.temperature, job.spec.slurm.time) == (0.1, "12:00:00")
    assert (job.tasks[0].name, job.spec.models[0].template_args) == (
        "1.50",
        {"enable_thinking": False, "n": 2},
    )


def test_an_inline_schema_gets_json_types(load):
    job = load(
        "json_schema:\n  type: object\n  additionalProperties: false\n  properties:\n"
        "    a: {enum: [yes, no, 3]}\n    b: {type: [string, null], maxLength: 4}\n"
        "    type: {type: string, enum: [1.10]}\n"
    )
    assert job.spec.json_schema == {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "a": {"enum": ["yes", "no", 3]},
            "b": {"type": ["string", "null"], "maxLength": 4},
            "type": {"type": "string", "enum": ["1.10"]},
        },
    }


@pytest.mark.parametrize(
    "line", ["{{ text }}", "{{ text }} and more", "Message: {{ text }}", "Ticket #{{ text }}"]
)
def test_an_unquoted_template_says_to_quote_it(load, line):
    assert any(p.startswith("4:") and "in quotes" in p for p in problems(load, f"prompt: {line}\n"))


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("json_schema: {type: strin}", "json_schema: does not compile"),
        ("grammar: 'start: missing'", "grammar: does not compile"),
        ("json_schema: absent.json", "cannot read"),
        ("choices: [a, a]", "listed twice"),
        ("choices: a, b", "at least two"),
        ("choices: [a, b]\nregex: a", "cannot be combined"),
        ("choices: [a, b]\nstop: b", "cannot be combined"),
        ("scores: true", "needs `choices`"),
        ("raw: true\nsystem: hello", "Put the text in `prompt`"),
        ("repeat_penalty: 1.1", "penalties: {repeat"),
        ("keep: [txt]", "Did you mean 'text'"),
        ("prompt: '{{ row[\"Q3 Why\"] }}'", "Did you mean 'Q3. Why?'"),
        ("prompt: '{{ text | nope }}'", "not valid Jinja"),
        ("when: 'text =='", "not valid Jinja"),
        ("prompt: 'Say {Text}'", "double braces, as in {{ text }}"),
        ("prompt: '{{ Q3_Why }}'", 'Write it as row["Q3. Why?"]'),
        ("prompt: '{{ Q3 Why }}'", "spaces in its name"),
        ("when: text = 'a'", "Compare with =="),
        ("json_schema: {city: string}", "not a JSON Schema"),
        ("steps: [{name: a, prompt: x, model: big}]", "steps.0.model.source: there is no"),
        ("resources: {memory: 12}", "such as 600M"),
        ("resources:\n\tslots: 1", "tabs"),
        ("prompt: “{{ text }}”", "curly quotes"),
        ("steps: [{name: a, prompt: '{{ b }}'}, {name: b, prompt: x}]", "only the steps before"),
        ("steps: [{name: a, prompt: x}, {name: a_error, prompt: x}]", "is taken"),
        (
            "steps: [{name: a, prompt: x, json_schema: {properties: {city: {}}}},"
            " {name: b, prompt: x, when: a.cty}]",
            "Did you mean 'city'",
        ),
        ("extends: job.yaml", "extends itself"),
        ("a: &a [*a]", "nested more than"),
        ("prompt: " + "[" * 5000, "nested more than"),
        (
            ALIAS_BOMB,
            "200,000 values",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_its_fix(load, text, hint):
    assert hint in " ".join(problems(load, text + "\n"))


def test_the_three_required_keys(load):
    assert len(problems(load, "", base="")) == 3


def test_extends_and_set_with_paths_that_start_at_their_own_file(load, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/model.gguf").touch()
    (tmp_path / "site/node.yaml").write_text(
        "models: model.gguf\nresources: {slots: 4, threads: 2}\nmax_tokens: 7\nseed: 3\n"
    )
    monkeypatch.chdir("/")
    job = load(
        "extends: site/node.yaml\nresources: {slots: 8}\nseed: null\n",
        "resources.device=cpu",
        "models.0.temperature=0.5",
        "prompt=Text: {{ text }}",
        "stop=[a, b]",
        base="inputs: rows.jsonl\noutput: out\n",
    )
    assert job.spec.models[0].source == str(tmp_path / "site/model.gguf")
    assert job.output == tmp_path / "out"
    assert job.spec.resources.model_dump(exclude_defaults=True) == {
        "slots": 8,
        "threads": 2,
        "device": "cpu",
    }
    settings = job.tasks[0].settings
    assert (settings.max_tokens, settings.stop, settings.sampling.seed) == (7, ("a", "b"), 0)
    assert (settings.sampling.temperature, job.spec.prompt) == (0.5, "Text: {{ text }}")
    assert problems(load, "", "resources.slot=1")[0].startswith("--set resources.slot:")


def test_default_model_names_are_made_unique(load):
    models = "models: [hf:a/m:Q8_0@v2, hf:a/b/x-00001-of-00002.gguf, hf:c/d/x.gguf, ollama:q:1b]"
    job = load(models, base="inputs: rows.jsonl\noutput: out\n")
    assert job.model_names == ["m:Q8_0", "x", "x-2", "q:1b"]


def test_a_column_that_first_shows_up_late_is_a_column(load, tmp_path):
    rows = [{"text": "t"}] * 500 + [{"text": "t", "note": "n"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert load("prompt: '{{ note }} {% if absent %}{{ absent }}{% endif %}'").columns[0] == "note"


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_spec_with_other_line_ends_and_a_byte_order_mark(load, tmp_path, line_end):
    text = BASE + "prompt: |\n  Grüße\n  {{ text }}\n"
    (tmp_path / "job.yaml").write_bytes(text.replace("\n", line_end).encode("utf-16"))
    assert load_job(tmp_path / "job.yaml").spec.prompt == "Grüße\n{{ text }}\n"


@pytest.mark.parametrize(
    "path", [*ROOT.glob("examples/*/*.yaml"), *ROOT.glob("configs/*.yaml")], ids=str
)
def test_the_editors_schema_accepts_the_shipped_files(path, load):
    validator = jsonschema.Draft202012Validator(job_schema())
    validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid({"temprature": 1})
    if path.parent.name == "configs":
        assert load(f"extends: {path}\n").spec.resources.model_fields_set
