"""Reading a user's JSON Schema: its references, its parts, and whether a value fits it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

if TYPE_CHECKING:
    from jsonschema_rs import Validator

Schema = dict[str, Any]
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ONE_OR_MANY = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def referred_to(schema: Schema, root: Schema) -> Any:
    """What a schema's `$ref` points to, if that is a path within the same document."""
    reference = schema.get("$ref")
    if not isinstance(reference, str):
        return None
    reference = reference.removeprefix(root.get("$id", ""))
    if reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for part in reference.split("/")[1:]:
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def children(schema: Schema) -> list[Schema]:
    """The schemas directly inside this one that say what to write."""
    found = [child for key in _BY_NAME for child in schema.get(key, {}).values()]
    for key in _ONE_OR_MANY:
        value = schema.get(key)
        found += value if isinstance(value, list) else [value]
    return [child for child in found if isinstance(child, dict)]


def walk(schema: Schema) -> Iterator[Schema]:
    yield schema
    for child in children(schema):
        yield from walk(child)


def parts_of(node: Any, root: Schema) -> list[Schema]:
    """The node, and every other schema that describes the same value."""
    found: dict[int, Schema] = {}

    def visit(part: Any) -> None:
        if isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            others = [referred_to(part, root), part.get("then"), part.get("else")]
            others += (
                member for key in ("allOf", "anyOf", "oneOf") for member in part.get(key, [])
            )
            for other in [*others, *part.get("dependentSchemas", {}).values()]:
                visit(other)

    visit(node)
    return list(found.values())


def validator_for(source: str) -> Validator:
    """Raises ValueError if this is no schema. It never fetches a `$ref`."""
    import jsonschema_rs

    schema = json.loads(source)
    with suppress(AttributeError):  # no schema, as the validator will say
        _spell_out_numbered_keys(schema)
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        problem = error
    # Schemas in an older dialect often do not say so.
    schema.pop("$schema", None)
    for draft in (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator):
        try:
            return draft(schema, validate_formats=False, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError):
            continue
    raise ValueError(describe(problem))


def _spell_out_numbered_keys(root: Schema) -> None:
    """pydantic lists the keys of a `dict[IntEnum, ...]` as numbers, which no JSON key is."""
    for node in walk(root):
        if isinstance(names := node.get("propertyNames"), dict):
            listed = (referred_to(names, root) or names).get("enum", [])
            if any(not isinstance(name, str) for name in listed):
                node["propertyNames"] = {"enum": list(map(str, listed))}


def describe(error: Exception) -> str:
    """A validation error in one line, with its place."""
    place = ".".join(map(str, getattr(error, "instance_path", ())))
    message = str(getattr(error, "message", error))
    return f"{place}: {message}"[:300] if place else message[:300]
