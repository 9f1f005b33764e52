"""Lark rules for what llguidance lacks in JSON: unique items, free key order, long integers.

Only the way from the root to such a value is written out. All else is handed back with `%json`.
"""

import json
import math
import re
from functools import reduce
from typing import Any

from batchllm.job.json_grammar.loosening import EXACT_INTEGERS, IN_ANY_ORDER
from batchllm.schemas import Schema, children, referred_to, walk

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_SHAPES = {"properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_PARAMETER_BITS = 64  # of a parametric rule


class Rules:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._names: dict[int, str] = {}
        self._lines: list[str] = []
        nodes = list(walk(root))
        self._ours = {id(n) for n in nodes if _has_long_integer(n) or self._unique_values(n)}
        self._ours |= {id(node) for node in nodes if IN_ANY_ORDER in node}
        while parents := {id(n) for n in nodes if self._leads_to_ours(n)} - self._ours:
            self._ours |= parents
        self.are_needed = id(root) in self._ours

    def lark(self) -> str:
        start = self._rule(self._root)
        return "\n".join([f"start: {start}", *self._lines])

    def _leads_to_ours(self, node: Schema) -> bool:
        inside = [*children(node), referred_to(node, self._root)]
        return any(id(child) in self._ours for child in inside)

    def _unique_values(self, node: Schema) -> list[str]:
        """Each item that an array of unique items can have, if they are listed."""
        listed = node.get("uniqueItems") is True and self._listed(node.get("items"), ())
        return list(dict.fromkeys(listed or []))

    def _listed(self, node: Any, followed: tuple[int, ...]) -> list[str]:
        if not isinstance(node, dict) or id(node) in followed:
            return []
        if values := _values(node):
            return list(map(_literal, values))
        members = [self._listed(m, (*followed, id(node))) for m in self._alternatives(node)]
        return [value for values in members for value in values] if all(members) else []

    def _alternatives(self, node: Schema) -> list[Any]:
        """The schemas of which this one is no more than a union."""
        if len(node.keys() & _COMBINERS) != 1 or node.keys() & _SHAPES:
            return []
        if "$ref" in node:
            return [referred_to(node, self._root)]
        if "allOf" in node:
            return list(node["allOf"]) if len(node["allOf"]) == 1 else []
        return list(node.get("anyOf") or node["oneOf"])

    def _rule(self, node: Any) -> str:
        if id(node) not in self._names:
            name = self._names[id(node)] = f"value{len(self._names)}"
            body = self._body(node, name) if id(node) in self._ours else None
            self._lines.append(f"{name}: {body or self._handed_back(node)}")
        return self._names[id(node)]

    def _body(self, node: Schema, name: str) -> str | None:
        if values := _values(node):
            return " | ".join(map(_literal, values))
        if alternatives := self._alternatives(node):
            return " | ".join(map(self._rule, alternatives))
        if node.keys() & {*_COMBINERS, "patternProperties"}:
            return None
        declared = node.get("type", "object" if "properties" in node else "array")
        bodies = []
        for kind in declared if isinstance(declared, list) else [declared]:
            if kind == "object" and IN_ANY_ORDER in node:
                pairs = [
                    f'{_literal(k)} ": " {self._rule(v)}' for k, v in node["properties"].items()
                ]
                fewest = max(node.get("minProperties", 0), len(node.get("required", [])))
                bodies.append(
                    self._each_once(f"{name}_keys", "{}", pairs, fewest, node.get("maxProperties"))
                )
            elif kind == "array" and "prefixItems" in node:
                bodies.append(self._tuple(node))
            elif kind == "object":
                bodies.append(self._object(node, name))
            elif kind == "array" and isinstance(node.get("items"), dict):
                bodies.append(self._array(node, name))
            else:
                self._lines.append(f"{name}_{kind}: {self._handed_back(node | {'type': kind})}")
                bodies.append(f"{name}_{kind}")
        return " | ".join(bodies)

    def _handed_back(self, node: Any) -> str:
        """The node as a document of its own, with the root inside for its references."""
        document = {"allOf": [node], "x-guidance": self._root["x-guidance"]}
        if '"$ref"' in json.dumps(node):
            document["$defs"] = {"root": {k: v for k, v in self._root.items() if k != "$id"}}
        own = re.escape(json.dumps(self._root.get("$id", ""))[1:-1])
        text = re.sub(f'("\\$ref": ")(?:{own})?#(?=[/"])', r"\1#/$defs/root", json.dumps(document))
        return f"%json {text}"

    def _object(self, node: Schema, name: str) -> str:
        """Two rules for each key on: one if nothing is written yet, and one that needs a comma."""
        required, others = node.get("required", []), node.get("additionalProperties", True)
        properties = node.get("properties", {})
        keys = [
            k for k in dict.fromkeys([*properties, *required]) if properties.get(k) is not False
        ]
        first = later = '""'
        if others is not False:
            self._lines.append(f"{name}_key: {self._handed_back({'type': 'string'})}")
            pair = f'{name}_key ": " {self._rule(others)}'
            first, later = f'({pair} (", " {pair})*)?', f'(", " {pair})*'
        for index, key in reversed(list(enumerate(keys))):
            pair = f'{_literal(key)} ": " {self._rule(properties.get(key, others))} {later}'
            first_rule, later_rule = f"{name}_first{index}", f"{name}_later{index}"
            is_optional = key not in required
            self._lines.append(f"{first_rule}: {pair}" + f" | {first}" * is_optional)
            self._lines.append(f'{later_rule}: ", " {pair}' + f" | {later}" * is_optional)
            first, later = first_rule, later_rule
        return f'"{{" {first} "}}"'

    def _array(self, node: Schema, name: str) -> str:
        fewest, most = node.get("minItems", 0), node.get("maxItems")
        if most == 0:
            return '"[]"'
        if values := self._unique_values(node):
            return self._each_once(name, "[]", values, fewest, most)
        item = self._rule(node["items"])
        items = f'{item} (", " {item}){{{max(0, fewest - 1)},{most - 1 if most else ""}}}'
        return f'"[" {items} "]"' + ' | "[]"' * (not fewest)

    def _tuple(self, node: Schema) -> str:
        items = list(map(self._rule, node["prefixItems"][: node.get("maxItems")]))
        is_open = node.get("items") is not False and node.get("maxItems", math.inf) > len(items)
        rest = f'(", " {self._rule(node.get("items", True))})*' if is_open else ""
        for at in reversed(range(len(items))):
            rest = ('", " ' if at else "") + f"{items[at]} {rest}"
            rest = rest if at < node.get("minItems", 0) else f"({rest})?"
        return f'"[" {rest} "]"'

    def _each_once(
        self, name: str, brackets: str, values: list[str], fewest: int, most: int | None
    ) -> str:
        most = min(len(values), most or len(values))
        items = f"{name}_item0::0" if most > 1 else f"({' | '.join(values)})"
        if most > 1:
            write = _by_bits if len(values) <= _PARAMETER_BITS else _by_numbers
            self._lines += write(name, values, fewest, most)
        return f'"{brackets[0]}" {items} "{brackets[1]}"' + f' | "{brackets}"' * (not fewest)


def _by_bits(name: str, values: list[str], fewest: int, most: int) -> list[str]:
    """The rule's parameter has a bit for each value that is used up."""
    items = (
        f"{value} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
        for bit, value in enumerate(values)
    )
    return [
        f"{name}_item0::_ : {' | '.join(items)}",
        f'{name}_rest::_ : "" %if bit_count_ge(_, {fewest})'
        f' | ", " {name}_item0::_ %if bit_count_lt(_, {most})',
    ]


def _by_numbers(name: str, values: list[str], fewest: int, most: int) -> list[str]:
    """The parameter holds the numbers of the first items, as many as fit into it."""
    width = len(values).bit_length()
    remembered = _PARAMETER_BITS // width
    last = min(most - 1, max(remembered, fewest))  # this position's rule also serves later ones
    lines = []
    for at in range(last + 1):
        fields = [f"[{n * width}:{(n + 1) * width}]" for n in range(min(at, remembered))]
        goes_on = at + 1 < most
        items = []
        for number, value in enumerate(values, 1):
            noted = f"bit_or({number << at * width})" if at < remembered else "_"
            rest = f"{name}_rest{at}::{noted}" if goes_on else ""
            unused = (f"ne({field}, {number})" for field in fields)
            condition = reduce(lambda left, right: f"and({left}, {right})", unused, "true")
            items.append(f"{value} {rest} %if {condition}")
        lines.append(f"{name}_item{at}::_ : {' | '.join(items)}")
        if goes_on:
            may_end = '"" | ' if at + 1 >= fewest else ""
            lines.append(f'{name}_rest{at}::_ : {may_end}", " {name}_item{min(at + 1, last)}::_')
    return lines


def _values(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", []))


def _has_long_integer(node: Schema) -> bool:
    numbers: list[str] = []
    json.loads(json.dumps(_values(node)), parse_int=numbers.append)  # at any depth
    return any(abs(int(number)) > EXACT_INTEGERS for number in numbers)


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)
