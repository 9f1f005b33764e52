"""A row's own `messages`, or ShareGPT's `conversations`, checked and brought into one form."""

import hashlib
import json
from typing import Any, NamedTuple

from batchllm.errors import RowError
from batchllm.job.data_urls import image_bytes
from batchllm.records import Place, Row
from batchllm.texts import as_text, is_missing

Message = dict[str, Any]
CONVERSATIONS = "conversations"
_SHAREGPT_NAMES = {
    "system": ("system",),
    "user": ("human", "user"),
    # A call stays the text that it was published as: many chat templates would drop `tool_calls`.
    "assistant": ("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response"),
}
_SHAREGPT_ROLES = {name: role for role, names in _SHAREGPT_NAMES.items() for name in names}
_SHAREGPT_ROLES["tool_call"] = "assistant"
_IMAGE_PARTS = ("image_url", "input_image", "image")


class InlineImage(NamedTuple):
    place: Place
    data: bytes
    digest: str


class Chat(NamedTuple):
    """Each message's `content` is a text, and the images know their places in it."""

    messages: list[Message]
    images: tuple[InlineImage, ...] = ()


def chat_column(row: Row) -> str | None:
    """The column with the row's messages. A `prompt` goes before `conversations`."""
    for name in ("messages", "prompt", CONVERSATIONS):
        if not is_missing(row.get(name)) and row[name] != "":
            return None if name == "prompt" else name
    return None


def chat_in(row: Row, column: str) -> Chat:
    """ShareGPT's data sets may have the system message in a column of its own."""
    chat, system = read_chat(row[column], column), row.get("system")
    has_one = chat.messages[0]["role"] == "system"
    if column != CONVERSATIONS or has_one or not (isinstance(system, str) and system.strip()):
        return chat
    turns = json.loads(row[column]) if isinstance(row[column], str) else row[column]
    return read_chat([{"role": "system", "content": system}, *turns], column)


def read_chat(value: Any, name: str = "messages") -> Chat:
    if isinstance(value, str):  # from a CSV cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RowError("bad messages", f"`{name}` is not valid JSON: {error}") from error
    if not isinstance(value, list) or not value:
        form = "{from, value}" if name == CONVERSATIONS else "{role, content}"
        raise RowError("bad messages", f"`{name}` must be a list of {form} objects")
    images: list[InlineImage] = []
    messages = [_message(item, index, images) for index, item in enumerate(value)]
    return Chat(messages, tuple(images))


def _message(item: Any, index: int, images: list[InlineImage]) -> Message:
    """Its images are added to `images`."""
    text_key = "content"
    if isinstance(item, dict) and item.get("role") is None and item.get("from") is not None:
        item, text_key = _from_sharegpt(item, index), "value"
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise RowError("bad messages", f"message {index + 1} has no `role` or `from`")
    content = item.get("content")
    if content is None and item.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = _joined(content, index, images)
    if not isinstance(content, str):
        raise RowError("bad messages", f"message {index + 1} has no text in `{text_key}`")
    role = "system" if item["role"] == "developer" else item["role"]
    others = {key: item[key] for key in sorted(item) if item[key] is not None}
    return {"role": role, "content": content} | {
        key: value for key, value in others.items() if key not in ("role", "content")
    }


def _from_sharegpt(turn: Row, index: int) -> Message:
    """Other fields, such as `weight` and `markdown`, are not for the model."""
    role = _SHAREGPT_ROLES.get(str(turn["from"]).strip().lower().replace("-", "_"))
    if not role:
        raise RowError(
            "bad messages",
            f"message {index + 1} is from {str(turn['from'])[:40]!r}; `from` must be one of "
            f"{', '.join(_SHAREGPT_ROLES)}",
        )
    value = turn.get("value")
    return {"role": role, "content": as_text(value) if isinstance(value, dict) else value}


def _joined(parts: list[Any], index: int, images: list[InlineImage]) -> str:
    """A line break goes between two texts, and nothing beside an image."""
    pieces, length, separator = [], 0, ""
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind in _IMAGE_PARTS:
            url = part.get("image_url") or part.get("image") or part.get("url")
            url = url.get("url") if isinstance(url, dict) else url
            data = image_bytes(url, f"an image in message {index + 1}")
            images.append(InlineImage(Place(index, length), data, hashlib.sha256(data).hexdigest()))
            separator = ""
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            pieces.append(separator + part["text"])
            length, separator = length + len(pieces[-1]), "\n"
        else:
            raise RowError(
                "unsupported setting",
                f"message {index + 1} has a part of type {kind}; only text and images are read",
            )
    return "".join(pieces)
