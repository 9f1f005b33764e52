"""The `parsed` column: answers in their schema's Arrow type. What has no one type is JSON text."""

import json
from collections.abc import Iterable
from decimal import Decimal
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchllm.schemas import Schema, referred_to
from batchllm.texts import parse_json

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_JSON_TEXT = pa.large_string()  # told apart from a string field while converting
_LONG_INTEGER = pa.decimal128(38, 0)
_MAY_OVERFLOW = r"\d{19}|\d[eE]"
_MAX_EXPANDED = 5000  # schemas behind references; types that refer to each other have no end
_MAX_REFERENCE_DEPTH = 16


class _TooLargeError(Exception):
    pass


def parsed_type(json_schema: str, outputs: Iterable[pa.ChunkedArray]) -> pa.DataType:
    """The schema's type, in which an integer field is wider if one of the outputs needs that."""
    root = json.loads(json_schema)
    for depth in range(_MAX_REFERENCE_DEPTH, -1, -1):
        try:
            kind = _Typing(root, depth).of(root, ())
            break
        except _TooLargeError:
            continue
    for column in outputs if "int64" in str(kind) else ():
        for text in column.filter(pc.match_substring_regex(column, _MAY_OVERFLOW)).to_pylist():
            kind = _widened(kind, parse_json(text))
    return kind


def parsed_column(outputs: list[str | None], kind: pa.DataType) -> pa.Array:
    return pa.array([_fitted(parse_json(text), kind) for text in outputs], kind)


class _Typing:
    def __init__(self, root: Schema, reference_depth: int) -> None:
        self._root, self._depth, self._expanded = root, reference_depth, count()

    def of(self, schema: Any, followed: tuple[str, ...]) -> pa.DataType:
        if followed and next(self._expanded) > _MAX_EXPANDED:
            raise _TooLargeError
        if not isinstance(schema, dict):
            return _JSON_TEXT
        if reference := schema.get("$ref"):
            if reference in ("#", *followed) or len(followed) == self._depth:
                return _JSON_TEXT
            return self.of(referred_to(schema, self._root), (*followed, reference))
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if options and "type" not in schema and "properties" not in schema:
            present = (option for option in options if option != {"type": "null"})
            return _one_of({self.of(option, followed) for option in present})
        if "enum" in schema or "const" in schema:
            names = {_NAMES.get(type(value)) for value in schema.get("enum", [schema.get("const")])}
        else:
            declared = schema.get("type", "object" if "properties" in schema else None)
            names = set(declared) if isinstance(declared, list) else {declared}
        names -= {"null"}
        if names == {"object"} and schema.get("properties"):
            properties = schema["properties"].items()
            return pa.struct({name: self.of(item, followed) for name, item in properties})
        if names == {"array"} and "prefixItems" not in schema:
            return pa.list_(self.of(schema.get("items"), followed))
        return _one_of({_SCALARS.get(str(name), _JSON_TEXT) for name in names})


def _one_of(types: set[pa.DataType]) -> pa.DataType:
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    return types.pop() if len(types) == 1 else _JSON_TEXT


def _widened(kind: pa.DataType, value: Any) -> pa.DataType:
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return pa.struct(
            {field.name: _widened(field.type, value.get(field.name)) for field in kind}
        )
    if isinstance(value, list) and pa.types.is_list(kind):
        for item in value:
            kind = pa.list_(_widened(kind.value_type, item))
    elif type(value) in (int, float) and kind in (pa.int64(), _LONG_INTEGER):
        if abs(value) >= 10**_LONG_INTEGER.precision:
            return _JSON_TEXT
        if not -(2**63) <= value < 2**63:
            return _LONG_INTEGER
    return kind


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if kind.id == _JSON_TEXT.id:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
    if isinstance(value, list) and pa.types.is_list(kind):
        return [_fitted(item, kind.value_type) for item in value]
    if isinstance(value, str) and pa.types.is_string(kind):
        return value.encode(errors="replace")  # an escape may be half of a character
    if type(value) in (int, float) and pa.types.is_floating(kind):
        return float(str(value))
    if type(value) in (int, float) and (pa.types.is_integer(kind) or pa.types.is_decimal(kind)):
        return int(Decimal(str(value)))
    # Anything else comes from an OpenAI line with a schema of its own.
    return value if isinstance(value, bool) and pa.types.is_boolean(kind) else None
