"""A request to OpenAI's `/v1/responses`, reworded as one to `/v1/chat/completions`."""

from typing import Any

from batchllm.errors import RowError
from batchllm.job.messages import Message
from batchllm.records import Row

_LOGPROBS = "message.output_text.logprobs"


def as_chat_body(body: Row) -> Row:
    """What has no counterpart is left in it, to be refused by its name."""
    body = dict(body)
    body["messages"] = _messages(body.pop("instructions", ""), body.pop("input", None))
    text, reasoning = _section(body, "text"), _section(body, "reasoning")
    if form := text.pop("format", None):
        has_schema = isinstance(form, dict) and form.get("type") == "json_schema"
        body["response_format"] = (
            {"type": "json_schema", "json_schema": form} if has_schema else form
        )
    if "verbosity" in text:
        body["verbosity"] = text.pop("verbosity")
    if "effort" in reasoning:
        body["reasoning_effort"] = reasoning.pop("effort")
    for key in ("summary", "generate_summary"):  # the export has the thoughts in full
        reasoning.pop(key, None)
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    # All else that can be included comes from tools, or from OpenAI's own storage.
    included = body.pop("include", [])
    if body.get("top_logprobs") or (isinstance(included, list) and _LOGPROBS in included):
        body["logprobs"] = True
    if body.get("n", 1) != 1:
        raise RowError("unsupported setting", "a response has one answer, and so no `n`")
    body |= {f"text.{key}": value for key, value in text.items()}
    return body | {f"reasoning.{key}": value for key, value in reasoning.items()}


def _section(body: Row, name: str) -> Row:
    section = body.pop(name, {})
    if not isinstance(section, dict):
        raise RowError("unsupported setting", f"the setting `{name}` must be an object")
    return {key: value for key, value in section.items() if value is not None}


def _messages(instructions: Any, items: Any) -> list[Message]:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items or not all(isinstance(i, dict) for i in items):
        raise RowError("bad messages", "`input` must be a text or a list of items")
    if not isinstance(instructions, str):
        raise RowError("bad messages", "`instructions` must be a text")
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate(items, 1):
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output, call_id = item.get("output"), item.get("call_id")
            messages.append({"role": "tool", "content": output, "tool_call_id": call_id})
        elif kind != "reasoning":  # the thoughts of earlier turns are not shown again
            raise RowError(
                "unsupported setting",
                f"item {number} of `input` is a {kind}; only messages and function calls are read",
            )
    return messages
