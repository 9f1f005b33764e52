import json

import pyarrow as pa
import pytest

from batchllm.output.parsed import parsed_column, parsed_type


def parsed(outputs, schema):
    kind = parsed_type(json.dumps(schema), [pa.chunked_array([outputs], pa.string())])
    return parsed_column(outputs, kind)


def test_a_schema_gives_its_arrow_type():
    properties = {
        "count": {"type": "integer"},
        "price": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "kind": {"enum": ["a", None]},
        "tags": {"type": "array", "items": {"type": "boolean"}},
        "tree": {"$ref": "#/$defs/node"},
        "either": {"type": ["string", "integer"]},
    }
    node = {"type": "object", "properties": {"child": {"$ref": "#/$defs/node"}}}
    schema = {"type": "object", "properties": properties, "$defs": {"node": node}}
    value = {
        "count": 2.0,
        "price": 3,
        "kind": "a",
        "tags": [True],
        "tree": {"child": {}},
        "either": 1,
    }
    column = parsed([json.dumps(value), '{"price": "free"}', None, '{"count": 1, "ki'], schema)
    assert [field.type for field in column.type][:4] == [
        pa.int64(),
        pa.float64(),
        pa.string(),
        pa.list_(pa.bool_()),
    ]
    first, foreign, missing, cut = column.to_pylist()
    assert first == {**value, "tree": {"child": "{}"}, "either": "1"}
    assert (foreign["price"], missing, cut) == (None, None, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (str(2**63 - 1), 2**63 - 1),
        (str(10**19 + 1), 10**19 + 1),
        ("1e30", 10**30),
        ("9" * 50, "9" * 50),
    ],
)
def test_no_integer_is_lost(text, expected):
    integer = {"type": "integer"}
    schema = {"properties": {"small": integer, "all": {"type": "array", "items": integer}}}
    column = parsed(['{"small": 1, "all": []}', f'{{"small": 2, "all": [{text}]}}'], schema)
    assert column.to_pylist()[1] == {"small": 2, "all": [expected]}
    assert column.type["small"].type == pa.int64()


@pytest.mark.parametrize("recursive", [False, True])
def test_types_that_refer_to_each_other_give_a_type_of_modest_size(recursive):
    def links(number):
        others = range(0 if recursive else number + 1, 40)
        return {f"to{n}": {"$ref": f"#/$defs/t{n}"} for n in others} | {"n": {"type": "integer"}}

    schema = {"$ref": "#/$defs/t0", "$defs": {f"t{n}": {"properties": links(n)} for n in range(40)}}
    column = parsed(['{"to1": {"to2": {"to3": {"to4": {"n": 4}}}, "n": 1}, "n": 0}'], schema)
    assert str(column.type).count(":") < 5000
    (value,) = column.to_pylist()
    assert (value["n"], value["to1"]["n"]) == (0, 1) and '{"n": 4}' in str(value)
