"""Rows that are lines of an OpenAI batch file, each with its own settings."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from batchllm.errors import RowError
from batchllm.job.grammars import constraint_from
from batchllm.job.messages import Message, row_messages
from batchllm.job.spec import PromptKeys
from batchllm.job.tasks import with_sampling
from batchllm.records import Row, Settings
from batchllm.task_kinds import task_for

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop")
_PENALTIES = {
    "presence_penalty": "presence",
    "frequency_penalty": "frequency",
    "repetition_penalty": "repeat",
}
# These do not shape the answer. The job's `models` stand in for `model`.
_IGNORED = {"model", "user", "store", "metadata", "service_tier", "safety_identifier"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_IGNORED |= {"parallel_tool_calls"}  # `tools` itself is refused
# Settings that we lack are fine at the value that switches them off.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "stream": False,
    "echo": False,
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "modalities": ["text"],
    "encoding_format": "float",
}


def is_line(row: Row) -> bool:
    return "custom_id" in row and "url" in row and "body" in row


def endpoint(row: Row) -> str:
    return str(row["url"]).rstrip("/").rpartition("/v1/")[2].lstrip("/")


def read_line(row: Row, defaults: Settings) -> tuple[list[Message], Settings]:
    if not isinstance(row["body"], dict):
        raise RowError("malformed line", "`body` must be an object")
    body = {key: value for key, value in row["body"].items() if value is not None}
    kind = endpoint(row)
    if not task_for(kind):
        raise _unsupported(f"the url {row['url']} is not supported")
    if task_for(kind) != defaults.task:
        raise _unsupported(f"the url {row['url']} needs a job and a model of its own")
    if kind == "chat/completions":
        messages = row_messages(body.pop("messages", None))
    else:
        messages = [{"role": "user", "content": _one_text(body, kind)}]
    settings = replace(defaults, raw=kind == "completions")
    if defaults.kind.writes_text:
        settings = _with_format(_with_sampling(settings, body), body.pop("response_format", {}))
    for key, value in body.items():
        if key not in _IGNORED and (key not in _NEUTRAL or _NEUTRAL[key] != value):
            raise _unsupported(f"the setting `{key}` is not supported")
    return messages, settings


def _unsupported(message: str) -> RowError:
    return RowError("unsupported setting", message)


def _one_text(body: Row, kind: str) -> str:
    key = "input" if kind == "embeddings" else "prompt"
    text = body.pop(key, None)
    text = text[0] if isinstance(text, list) and len(text) == 1 else text
    if not isinstance(text, str):
        raise _unsupported(f"`{key}` must be one text; put each on a line of its own")
    return text


def _with_sampling(settings: Settings, body: Row) -> Settings:
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    keys = {key: body.pop(key) for key in _SAMPLING if key in body}
    if keys.get("top_k") == -1:  # vLLM's "off"
        keys["top_k"] = 0
    keys["penalties"] = {ours: body.pop(key) for key, ours in _PENALTIES.items() if key in body}
    logprobs, alternatives = body.pop("logprobs", False), body.pop("top_logprobs", 0)
    if logprobs is not False:
        keys["logprobs"] = alternatives if logprobs is True else logprobs
    try:
        checked = PromptKeys.model_validate(keys)
    except ValidationError as failure:
        error = failure.errors()[0]
        name = ".".join(map(str, error["loc"]))
        raise _unsupported(f"the setting `{name}` is invalid: {error['msg']}") from failure
    if checked.logprobs is not None:
        settings = replace(settings, logprobs=checked.logprobs)
    return with_sampling(settings, checked)


def _with_format(settings: Settings, response_format: Any) -> Settings:
    try:
        kind = response_format.get("type", "text")
        if kind == "text":
            return settings
        if kind not in ("json_object", "json_schema"):
            raise ValueError(f"unknown type {kind}")
        schema = {"type": "object"}
        if kind == "json_schema":
            schema = dict(response_format["json_schema"]["schema"])
        return replace(settings, constraint=constraint_from("json_schema", schema), scores=False)
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise _unsupported(f"the setting `response_format` cannot be used: {error}") from error
