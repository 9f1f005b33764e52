"""An example's answer, written as the model itself must write one."""

import json
from contextlib import suppress
from typing import Any

from batchllm.errors import RowError
from batchllm.job import cells
from batchllm.job.tasks import Step
from batchllm.schemas import Schema, describe, parts_of, validator_for
from batchllm.texts import as_text, is_missing, parse_json

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def written_answer(value: Any, step: Step, labels: list[str] | None) -> str:
    """Raises RowError if the step could not give this answer."""
    if labels and step.keys.multiple:
        chosen = {_label(each, labels) for each in _as_list(value, labels)}
        return json.dumps([label for label in labels if label in chosen], ensure_ascii=False)
    if is_missing(value) or not as_text(value).strip():
        raise _wrong("is empty")
    if labels:
        return _label(value, labels)
    if not step.constraint:
        return as_text(value)
    if step.constraint.kind == "json_schema":
        return _as_json(value, step.constraint.source)
    if not _fits(step.constraint.grammar, as_text(value)):
        raise _wrong(f"{as_text(value)[:60]!r} does not fit `{step.constraint.kind}`")
    return as_text(value)


def _wrong(problem: str) -> RowError:
    return RowError("example", f"the answer {problem}")


def _label(value: Any, labels: list[str]) -> str:
    """A spreadsheet has TRUE for yes, and 1.0 for 1."""
    if (text := as_text(value)) in labels:
        return text
    for reading in (text, _SWITCHES.get(text.strip().lower(), value)):
        with suppress(ValueError):  # a label with a decimal comma, beside a number
            if len(alike := [label for label in labels if cells.equal(label, reading)]) == 1:
                return alike[0]
    raise _wrong(f"{text[:60]!r} is not among the choices: {', '.join(labels)}")


def _as_list(value: Any, labels: list[str]) -> list[Any]:
    """In a cell, several labels are JSON or stand between semicolons or commas."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [] if is_missing(value) else [value]
    if value.strip() in labels:
        return [value]
    if isinstance(listed := parse_json(value), list):
        return listed
    separator = ";" if ";" in value else ","
    return [part.strip() for part in value.split(separator) if part.strip()]


def _as_json(value: Any, source: str) -> str:
    root, validator = json.loads(source), validator_for(source)
    if isinstance(value, str) and (decoded := parse_json(value)) is not None:
        is_text = not isinstance(decoded, list | dict) and "string" in _types(parts_of(root, root))
        value = decoded if isinstance(decoded, str) or not is_text else value
    value = _shaped(value, root, root)
    try:
        validator.validate(value)
    except ValueError as error:
        raise _wrong(f"does not fit `json_schema`: {describe(error)}") from error
    return json.dumps(value, ensure_ascii=False)


def _shaped(value: Any, schema: Any, root: Schema) -> Any:
    """With its keys in the schema's order, and with the types that YAML leaves open."""
    parts = parts_of(schema, root)
    if isinstance(value, dict):
        known = {key: of for part in parts for key, of in part.get("properties", {}).items()}
        keys = [key for key in {**known, **value} if key in value]
        return {key: _shaped(value[key], known.get(key), root) for key in keys}
    if isinstance(value, list):
        items = next((part["items"] for part in parts if "items" in part), None)
        return [_shaped(item, items, root) for item in value]
    types = _types(parts) - {"null"}
    if types == {"string"} and value is not None:
        return as_text(value)
    if isinstance(value, str) and types and "string" not in types:
        if "boolean" in types and value.lower() in _SWITCHES:
            return _SWITCHES[value.lower()]
        return value if (number := parse_json(value)) is None else number
    return value


def _types(parts: list[Schema]) -> set[str]:
    types: set[str] = set()
    for part in parts:
        declared = part.get("type", [])
        types.update(declared if isinstance(declared, list) else [declared])
        if part.get("enum") and all(isinstance(value, str) for value in part["enum"]):
            types.add("string")
    return types


def _fits(grammar: str, text: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():  # it names a model's special tokens
        return True
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()
