"""Schemas as people and libraries write them, held against the jsonschema and pydantic packages."""

import enum
import json
from decimal import Decimal
from pathlib import Path

import jsonschema
import pydantic
import pytest
from in_process import answer_all, dictated, engine_for
from llguidance import LLMatcher, LLTokenizer

from batchllm.engine.llama.model import Model
from batchllm.job.grammars import constraint_from
from batchllm.records import Sampling, Settings

BYTES = LLTokenizer("byte")
LONG = 1234567890123456789


def allows(schema, value):
    matcher = LLMatcher(BYTES, constraint_from("json_schema", schema).grammar, log_level=0)
    text = json.dumps(value, ensure_ascii=False)
    return matcher.consume_tokens(BYTES.tokenize_str(text)) and matcher.is_accepting()


def with_keys(*keys, **others):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}, **others}


def unique(count, **others):
    return {"type": "array", "items": {"enum": [*range(count)]}, "uniqueItems": True, **others}


A, AB, ABZ = {"a": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "z": 3}
BASE, TO_BASE = {"$defs": {"base": with_keys("a")}}, {"$ref": "#/$defs/base"}
TREE = {"properties": {"tags": unique(3), "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (with_keys("a", "b"), [AB, A, {}], [ABZ]),
        (with_keys("a", required=["b"]), [AB], [ABZ]),
        (with_keys("a", additionalProperties=True), [ABZ], []),
        ({"type": "object", "properties": {}}, [ABZ], []),
        ({"type": "array", "items": TO_BASE, **BASE}, [[A]], [[AB]]),
        ({"allOf": [with_keys("a"), with_keys("b")]}, [AB], [ABZ]),
        ({"allOf": [TO_BASE, with_keys("b")], **BASE}, [AB], [ABZ]),
        ({"oneOf": [with_keys("a"), with_keys("b")]}, [A, {"b": 1}], [AB]),
        (with_keys("a", anyOf=[with_keys("b"), with_keys("c")]), [AB], [ABZ]),
        (
            {"properties": {"x": TO_BASE, "y": {**TO_BASE, **with_keys("b")}}, **BASE},
            [{"x": A, "y": AB}],
            [{"x": AB}, {"y": ABZ}],
        ),
        ({"properties": {"properties": with_keys("a")}}, [{"properties": A}], [{"properties": AB}]),
        ({"const": {"properties": A}}, [{"properties": A}], [{}]),
        ({"enum": [LONG, 1, "é"]}, [LONG, 1, "é"], [1234567890123456768]),
        (
            {
                "properties": {"a": {"type": "integer"}, "id": {"const": -(10**25)}},
                "required": ["id"],
            },
            [{"a": 1, "id": -(10**25)}, {"id": -(10**25)}],
            [A, {"id": 1 - 10**25}],
        ),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, [10**19 + 1, -1], [1.5]),
        ({"type": "number", "minimum": 0, "maximum": 1e300}, [1.5], [-1]),
        (unique(3), [[], [2, 0, 1]], [[0, 0], [0, 1, 0], [3]]),
        (unique(64, minItems=2, maxItems=3), [[63, 0], [1, 2, 3]], [[1], [1, 2, 3, 4], [63, 63]]),
        (unique(77), [[], [76, 12, 0], [*range(20)]], [[70, 70], [*range(12), 5]]),
        (unique(300, minItems=2, maxItems=3), [[299, 0]], [[1], [1, 2, 3, 4], [7, 8, 7]]),
        (unique(70, maxItems=1), [[], [5]], [[1, 2]]),
        (unique(2, type=["array", "null"]), [None, [1, 0]], [[1, 1]]),
        ({"type": "array", "items": unique(2), "maxItems": 2}, [[[0], [0]]], [[[0, 0]], [[]] * 3]),
        (
            {"type": "object", "additionalProperties": unique(2)},
            [{"a": [0], "b": []}],
            [{"a": [0, 0]}],
        ),
        (TREE, [{"tags": [1], "next": {"next": None}}], [{"next": {"tags": [1, 1]}}, A]),
        ({"properties": {"s": unique(2), "o": TO_BASE}, **BASE}, [{"o": A}], [{"o": AB}]),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, [AB, {"b": 1, "a": 2}], [ABZ]),
        (
            {"prefixItems": [unique(2), {"const": LONG}], "minItems": 2, "maxItems": 2},
            [[[1, 0], LONG]],
            [[[0, 0], LONG], [[]]],
        ),
        (
            {
                "$id": "urn:a:b",
                "properties": {"s": unique(2), "o": {"$ref": "urn:a:b#/$defs/base"}},
                **BASE,
            },
            [{"o": A}],
            [{"o": AB}],
        ),
        ({"type": "object", "propertyNames": {"pattern": "^[ab]$"}}, [AB], [ABZ]),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5"], ["x"]),
        ({"type": "string", "format": "path"}, ["/a"], [1]),
        ({"type": "array", "items": [{"type": "integer"}]}, [[1]], [["a"]]),
    ],
)
def test_what_the_grammar_allows(schema, allowed, refused):
    assert [value for value in allowed if not allows(schema, value)] == []
    assert [value for value in refused if allows(schema, value)] == []


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Order(pydantic.BaseModel):
    colours: set[Colour] = pydantic.Field(min_length=2)
    sizes: set[bool]
    price: Decimal
    receipt: Path
    stock: dict[Colour, bool]


def test_pydantics_schemas_give_answers_that_pydantic_reads(smol):
    schema = Order.model_json_schema()
    settings = Settings(constraint=constraint_from("json_schema", schema), max_tokens=120)
    prompt = (
        'Repeat this JSON exactly: {"colours": ["red", "red"], "sizes": [true], "price": 1.5, '
        '"receipt": "/a/b", "stock": {"green": true}, "extra": 1}'
    )
    (answer,) = answer_all(engine_for(smol, settings), [prompt])
    assert answer.error is None
    jsonschema.validate(json.loads(answer.output), schema)
    assert Order.model_validate_json(answer.output).price == Decimal("1.5")


def test_a_dict_may_have_numbers_for_keys(tiny):
    schema = pydantic.RootModel[dict[enum.IntEnum("Level", "LOW HIGH"), bool]].model_json_schema()
    settings, text = (
        Settings(constraint=constraint_from("json_schema", schema)),
        '{"2": true, "1": false}',
    )
    answer = dictated(Model(str(tiny)), settings, text)
    assert (answer.output, answer.error) == (text, None)


def test_random_sets_never_repeat_an_item(tiny):
    letters = {"type": "array", "items": {"enum": list("mnop")}, "uniqueItems": True, "minItems": 3}
    settings = Settings(constraint=constraint_from("json_schema", letters), sampling=Sampling(2))
    for answer in answer_all(engine_for(tiny, settings), [f"row {n}" for n in range(20)]):
        jsonschema.validate(json.loads(answer.output), letters)


@pytest.fixture(scope="module", params=["tiny", "smol"])
def either(request):
    return Model(str(request.getfixturevalue(request.param)))


def test_a_real_model_repeats_an_escape(smol):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    settings = Settings(constraint=constraint_from("json_schema", schema), max_tokens=30)
    prompt = r'Repeat this JSON exactly: {"city": "Z\u00fcrich"}'
    (answer,) = answer_all(engine_for(smol, settings), [prompt])
    assert json.loads(answer.output) == {"city": "Zürich"}


@pytest.mark.parametrize("temperature", [0, 0.5])
@pytest.mark.parametrize("keys", [{}, {"maxLength": 9}, {"pattern": "^[^x]+$"}])
@pytest.mark.parametrize(
    "text", [r'"Z\u00fcrich\u007f"', r'"a\/b\\/\"\n"', r'"\ud83d\ude00\u0022"']
)
def test_every_valid_escape_stays_as_the_model_wrote_it(either, temperature, keys, text):
    constraint = constraint_from("json_schema", {"type": "string", **keys})
    settings = Settings(constraint=constraint, sampling=Sampling(temperature))
    answer = dictated(either, settings, text)
    assert (answer.output, answer.error) == (text, None)


@pytest.mark.parametrize(
    ("schema", "text", "problem"),
    [
        ({"type": "array", "uniqueItems": True}, '["m", "m"]', "non-unique"),
        ({"properties": {"a": {"not": {"const": 3}}}}, '{"a": 3}', "a: "),
        ({"type": "string", "pattern": "^(?!no).*$"}, '"nope"', "does not match"),
        ({"type": "string", "pattern": r"^[\w\s]+$"}, r'"a\u2014', "forbids"),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**63), "maximum"),
    ],
)
def test_an_answer_that_breaks_the_rest_of_the_schema_fails(tiny, schema, text, problem):
    settings = Settings(constraint=constraint_from("json_schema", schema))
    answer = dictated(Model(str(tiny)), settings, text)
    assert (answer.output, answer.cause) == (text, "schema") and problem in answer.error
    whole = text + '"' * (text.count('"') % 2)
    assert not jsonschema.Draft202012Validator(schema).is_valid(json.loads(whole))


@pytest.mark.parametrize(
    "schema",
    [{"type": "strin"}, {"properties": []}, {"not": {"$ref": "other.json"}, "type": "null"}],
)
def test_what_is_no_schema_is_refused(schema):
    with pytest.raises(ValueError, match=r"\w"):
        constraint_from("json_schema", schema)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda schema: {"name": "n", "strict": True, "schema": schema},
        lambda schema: {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    ],
)
def test_openais_wrapper_and_long_integers_through_a_job(project, wrapped):
    fields = {"id": {"enum": [LONG]}, "big": {"const": 10**19 + 1}}
    schema = {"type": "object", "properties": fields, "required": ["id", "big"]}
    project.set(json_schema=wrapped(schema), max_tokens=80).write([{"prompt": "go"}]).cli()
    assert project.column("parsed") == [{"id": LONG, "big": 10**19 + 1}]
