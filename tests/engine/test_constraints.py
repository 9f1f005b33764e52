import json
import re

import jsonschema
import numpy as np
import pytest
from in_process import Reference, answer_all, engine_for
from tiny_models import TOKEN

from batchllm.job.grammars import constraint_from
from batchllm.records import Sampling, Settings

PROMPTS = [f"row {n} " * (1 + n % 3) for n in range(12)]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "kind": {"enum": ["pub", "café"]},
        "open": {"type": "boolean"},
    },
    "required": ["name", "kind", "open"],
    "additionalProperties": False,
}


def constrained(path, kind, value, prompts=PROMPTS, **settings):
    engine = engine_for(
        path, Settings(constraint=constraint_from(kind, value), **{"max_tokens": 80, **settings})
    )
    return engine, answer_all(engine, prompts)


@pytest.mark.parametrize("temperature", [0, 3])
def test_json_is_valid_with_fixed_whitespace(tiny, temperature):
    engine, answers = constrained(tiny, "json_schema", SCHEMA, sampling=Sampling(temperature))
    for answer in answers:
        jsonschema.validate(json.loads(answer.output), SCHEMA)
        assert re.fullmatch(r'\{"name": ".*", "kind": "\w+", "open": \w+\}', answer.output)
    decoded_one_by_one = engine.counters.computed_tokens - engine.counters.fed_tokens
    assert decoded_one_by_one < engine.counters.output_tokens / 4


def test_json_cut_off_by_max_tokens_fails_and_keeps_its_text(tiny):
    for answer in constrained(tiny, "json_schema", SCHEMA, max_tokens=20)[1]:
        assert (answer.finish_reason, answer.output_tokens) == ("error", 20)
        assert answer.output.startswith('{"name": "') and "max_tokens" in answer.error


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", r"[0-9]{3}-[a-z]{2}"),
        ("grammar", 'start: /[0-9]{3}/ "-" /[a-z]{2}/'),
        ("grammar", 'root ::= [0-9] [0-9] [0-9] "-" [a-z] [a-z]'),
    ],
)
def test_regexes_and_grammars(tiny, kind, value):
    answers = constrained(tiny, kind, value)[1]
    assert all(re.fullmatch(r"\d{3}-[a-z]{2}", answer.output) for answer in answers)
    assert len({answer.output for answer in answers}) > 1


def test_an_answer_that_is_wholly_forced_is_not_computed(tiny):
    engine, answers = constrained(tiny, "regex", "always the same")
    assert {(a.output, a.finish_reason) for a in answers} == {("always the same", "stop")}
    assert engine.counters.computed_tokens == 0


def test_logprobs_cover_forced_tokens_and_alternatives(tiny):
    reference = Reference(tiny)
    (answer,) = constrained(tiny, "regex", "x[m-p]z", ["go"], logprobs=3)[1]
    before, tokens = reference.chat_tokens("go"), list(answer.output.encode())
    rows = reference.logprobs(before + tokens)[len(before) - 1 : -1]
    for entry, token, row in zip(answer.logprobs, tokens, rows, strict=True):
        assert entry["logprob"] == pytest.approx(row[token], abs=0.01)
        assert [TOKEN[top["token"].encode()] for top in entry["top"]] == list(np.argsort(-row)[:3])
