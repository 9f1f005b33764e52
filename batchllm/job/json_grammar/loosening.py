"""Rewrite what llguidance cannot compile as the nearest thing that it can."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from batchllm.schemas import Schema, referred_to, walk

EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles
IN_ANY_ORDER = "x-any-order"  # marks an object whose keys have no order that a model could know
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def loosen(root: Schema) -> None:
    """Changes the schema in place."""
    for node in walk(root):
        _name_the_keys(node, root)
        _drop_huge_bounds(node)
        if "pattern" in node:
            pattern = _without_lookarounds(node.pop("pattern"))
            if _compiles({"type": "string", "pattern": pattern}):
                node["pattern"] = pattern


def _name_the_keys(node: Schema, root: Schema) -> None:
    """`propertyNames`, as pydantic writes it for `dict[Enum, ...]`."""
    names = node.get("propertyNames")
    if not isinstance(names, dict) or "patternProperties" in node:
        return
    names = referred_to(names, root) or names
    values = node.get("additionalProperties", True)
    if listed := [names["const"]] if "const" in names else names.get("enum"):
        known = node.get("properties", {})
        node["properties"] = {str(name): known.get(name, values) for name in listed}
        node["additionalProperties"] = False
        node[IN_ANY_ORDER] = True
    elif "pattern" in names and _compiles({"type": "string", "pattern": names["pattern"]}):
        node["patternProperties"] = {names["pattern"]: values}
        node["additionalProperties"] = False


def _drop_huge_bounds(node: Schema) -> None:
    for key, direction in _BOUNDS.items():
        if abs(bound := node.get(key, 0)) > EXACT_INTEGERS:
            del node[key]
            if bound * direction > 0:  # the sign still holds
                node[key] = 0


def _without_lookarounds(pattern: str) -> str:
    kept, depth = [], 0
    for piece in _PATTERN_PIECE.findall(pattern):
        if piece in _LOOKAROUNDS or (depth and piece == "("):
            depth += 1
        elif depth:
            depth -= piece == ")"
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def _compiles(schema: Any) -> bool:
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema))
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]
