"""The JSON Schema of job files, with the short forms that the spec's types do not show."""

from typing import Any

from batchllm.job.spec import TEMPLATE_KEYS, Spec

_TEXT = {"type": "string"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_SHORT_FORMS = ("#/$defs/ModelSpec", "#/$defs/InputSpec")
_ALSO_TEXT = ("json_schema", "memory")
_FILE = {"type": "object", "properties": {"file": _TEXT}, "required": ["file"]}
_OTHER_FORMS = {
    **dict.fromkeys((*TEMPLATE_KEYS, "examples"), _FILE),
    "choices": {"type": "object", "additionalProperties": {"type": [*_SCALAR["type"], "null"]}},
}


def job_schema() -> dict[str, Any]:
    schema = _as_typed(Spec.model_json_schema())
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "batchllm job",
    }


def _as_typed(node: Any, key: str = "") -> Any:
    if isinstance(node, list):
        return [_as_typed(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {name: _as_typed(value, name) for name, value in node.items() if name != "title"}
    notes = {name: node.pop(name) for name in ("description", "default") if name in node}
    if "oneOf" in node:  # with their short forms, the members overlap
        node = {"anyOf": node["oneOf"]}
    elif key in _OTHER_FORMS:
        node = {"anyOf": [*node["anyOf"], _OTHER_FORMS[key]]}
    elif node.get("$ref") in _SHORT_FORMS or key in _ALSO_TEXT:
        node = {"anyOf": [node, _TEXT]}
    elif node.get("type") == "array":
        node = {"anyOf": [node, node["items"]]}
    elif node.get("type") == "string" and "enum" not in node:
        node |= _SCALAR  # an editor reads `1.10` or `true` as other types; we keep them as text
    return {**notes, **node}
