"""How single values of a job file are read: paths, sizes, schemas and the like."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)

from batchllm.errors import SpecError
from batchllm.inputs.remote import is_url, shown
from batchllm.job.yaml_source import Text, as_json, read_text

T = TypeVar("T")
_SCHEMA_KEYWORDS = {
    "type",
    "properties",
    "items",
    "prefixItems",
    "enum",
    "const",
    "pattern",
    "$ref",
}
_SCHEMA_KEYWORDS |= {"anyOf", "oneOf", "allOf", "additionalProperties", "patternProperties"}


def folder_of(value: Any) -> Path:
    return value.place.folder if isinstance(value, Text) else Path.cwd()


def _path(value: Any) -> Any:
    if not isinstance(value, str | Path) or value == "":
        raise ValueError("expected a path")
    if is_url(value):
        raise ValueError(
            f"{shown(str(value))} is a URL. Name a local path, or a folder where it is mounted"
        )
    return os.path.normpath(folder_of(value) / os.path.expanduser(value))


def model_source(value: Any) -> Any:
    return (
        value if isinstance(value, str) and value.startswith(("hf:", "ollama:")) else _path(value)
    )


def inline_or_file(inline: str, value: Any) -> Any:
    if not isinstance(value, str | Path) or re.search(inline, str(value)):
        return value
    return _file_text(_path(value))


def _file_text(path: str) -> str:
    try:
        return read_text(Path(path))
    except SpecError as error:
        raise ValueError(str(error).rstrip(".")) from error


def named_file(value: Any) -> str | None:
    """The path in `{file: PATH}`."""
    name = value["file"] if isinstance(value, dict) and list(value) == ["file"] else value
    is_a_name = isinstance(name, Path) or (name is not value and isinstance(name, str) and name)
    return str(folder_of(name) / os.path.expanduser(name)) if is_a_name else None


def template_or_file(value: Any) -> Any:
    if path := named_file(value):
        return _file_text(os.path.normpath(path))
    if isinstance(value, str) and os.path.isfile(folder_of(value) / os.path.expanduser(value)):
        raise ValueError(
            f"the model would be sent just this file's name. For its text, write {{file: {value}}}"
        )
    return value


def as_typed(value: Any) -> Any:
    """A row in a job file. `7` and `true` get their types, while `1.10` and `no` stay text."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, list | tuple):
        return list(map(as_typed, value))
    if isinstance(value, dict):
        return {str(key): as_typed(item) for key, item in value.items()}
    if not isinstance(value, Text):
        return value
    typed = as_json(value)
    return typed if typed is None or json.dumps(typed) == value else str(value)


def schema_or_file(value: Any) -> Any:
    if isinstance(value, BaseModel):
        raise ValueError(f"pass the class {type(value).__name__}, and not an instance of it")
    if isinstance(value, type) or get_origin(value):  # such as Review, or list[Review]
        try:
            return TypeAdapter(value).json_schema()
        except PydanticUserError as error:
            raise ValueError(f"pydantic has no schema for it: {error.message}") from error
    if not isinstance(value, str | Path):
        return _unwrapped(as_json(value))
    try:
        return _unwrapped(json.loads(inline_or_file(r"^\s*\{", value)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from error


def _unwrapped(schema: Any) -> Any:
    """OpenAI wraps a schema in `{name, strict, schema}`, and that in a `response_format`."""
    for key in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(key), dict):
            is_wrapper = schema.get("type", "json_schema") == "json_schema"
            if is_wrapper and schema.keys() & _SCHEMA_KEYWORDS <= {"type"}:
                schema = schema[key]
    return schema


def says_something(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema ignores unknown keys, so `{city: string}` would allow any answer."""
    if schema and not schema.keys() & _SCHEMA_KEYWORDS:
        raise ValueError(
            "this is not a JSON Schema. Write it as in "
            "{type: object, properties: {city: {type: string}}, required: [city]}"
        )
    return schema


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("unknown encoding; try cp1252, latin-1, utf-16 or shift_jis") from None
    return codecs.lookup(name).name


def size_in_bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(?:i?B)?", value, re.IGNORECASE)):
        raise ValueError("expected a size with a unit, such as 600M or 32G")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1))


def switch_or_budget(value: Any) -> Any:
    text = str(value).lower()
    if text.isdecimal():
        return int(text) or False
    try:
        return TypeAdapter(bool).validate_python(text)
    except ValidationError:
        raise ValueError("expected false, true or a number of tokens") from None


def _one_or_many(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


Many = Annotated[list[T], BeforeValidator(_one_or_many)]
FilePath = Annotated[str, BeforeValidator(_path)]
NonEmpty = Annotated[str, Field(min_length=1)]
TemplateText = Annotated[str, BeforeValidator(template_or_file)]
Count = Annotated[int, Field(ge=1)]
