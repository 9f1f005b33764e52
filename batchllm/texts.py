"""A value as text, alike in prompts, columns, exports and on the screen; and back."""

import json
import os
from collections.abc import Callable
from typing import Any


def as_text(value: Any, scalar: Callable[[Any], str] = str) -> str:
    """Lists, objects, booleans and None are JSON. `scalar` spells the rest, such as a date."""
    if isinstance(value, dict | list | bool | None):
        return json.dumps(value, ensure_ascii=False, default=scalar)
    return value if isinstance(value, str) else scalar(value)


def well_formed(text: str) -> str:
    """A JSON escape or a Python string may hold half of a character, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def path_as_text(path: str) -> str:
    """A file's name may have bytes that are no text."""
    return os.fsencode(path).decode(errors="backslashreplace")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def parse_json(text: str | None) -> Any:
    """None if it is not JSON, so that no stored answer can stop the others from being read."""
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        return None
