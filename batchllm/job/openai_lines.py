"""Rows that are lines of an OpenAI batch file, each with its own settings."""

from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from batchllm.errors import RowError
from batchllm.job.grammars import constraint_from
from batchllm.job.items import MAX_ITEMS
from batchllm.job.messages import Chat, read_chat
from batchllm.job.openai_responses import as_chat_body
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
    "best_of": 1,
    "stream": False,
    "echo": False,
    "tools": [],
    "tool_choice": "none",
    "modalities": ["text"],
    "encoding_format": "float",
    "verbosity": "medium",
    "truncation": "disabled",
    "background": False,
}
_NO_EFFORTS = ("none", "minimal")
_EFFORTS = (*_NO_EFFORTS, "low", "medium", "high", "xhigh", "max")
_MAX_CHOICES, _MAX_BIAS = 128, 100  # as at OpenAI


class Line(NamedTuple):
    chats: list[Chat]  # one for each text in `input` or `prompt`
    choices: int  # of each
    settings: Settings


def is_line(row: Row) -> bool:
    return "custom_id" in row and "url" in row and "body" in row


def endpoint(row: Row) -> str:
    return str(row["url"]).rstrip("/").rpartition("/v1/")[2].lstrip("/")


def read_line(row: Row, defaults: Settings) -> Line:
    if not isinstance(row["body"], dict):
        raise RowError("malformed line", "`body` must be an object")
    body = {key: value for key, value in row["body"].items() if value is not None}
    kind = endpoint(row)
    if not task_for(kind):
        raise _unsupported(f"the url {row['url']} is not supported")
    if task_for(kind) != defaults.task:
        raise _unsupported(f"the url {row['url']} needs a job and a model of its own")
    if kind == "responses":
        body = as_chat_body(body)
    settings, choices = replace(defaults, raw=kind == "completions"), 1
    if kind in ("chat/completions", "responses"):
        chats = [read_chat(body.pop("messages", None))]
        settings = _with_effort(settings, body.pop("reasoning_effort", None))
    else:
        chats = [Chat([{"role": "user", "content": text}]) for text in _texts(body, kind)]
    if defaults.kind.writes_text:
        settings = _with_format(_with_sampling(settings, body), body.pop("response_format", {}))
        settings = replace(settings, logit_bias=_logit_bias(body.pop("logit_bias", {})))
        choices = _count("n", body.pop("n", 1), _MAX_CHOICES)
    elif "dimensions" in body:
        settings = replace(settings, dimensions=_count("dimensions", body.pop("dimensions")))
    if len(chats) * choices > MAX_ITEMS:
        raise _unsupported(f"the line asks for more than the limit of {MAX_ITEMS:,} answers")
    if body.get("tool_choice") == "auto":  # among no tools
        del body["tool_choice"]
    for key, value in body.items():
        if key not in _IGNORED and (key not in _NEUTRAL or _NEUTRAL[key] != value):
            raise _unsupported(f"the setting `{key}` is not supported")
    return Line(chats, choices, settings)


def _unsupported(message: str) -> RowError:
    return RowError("unsupported setting", message)


def _texts(body: Row, kind: str) -> list[str]:
    key = "input" if kind == "embeddings" else "prompt"
    value = body.pop(key, None)
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise _unsupported(f"`{key}` must be a text or a list of texts; token ids are not read")
    blank = [index for index, text in enumerate(texts) if not text.strip()]
    if blank and len(texts) > 1:
        raise RowError("missing value", f"item {blank[0]} of `{key}` is empty")
    return texts


def _count(name: str, value: Any, most: int = 1 << 20) -> int:
    # A data frame turns whole numbers into floats where a column has gaps.
    if type(value) not in (int, float) or not 1 <= value <= most or value != int(value):
        raise _unsupported(f"the setting `{name}` must be a whole number from 1 to {most:,}")
    return int(value)


def _with_effort(settings: Settings, effort: Any) -> Settings:
    if effort is None:
        return settings
    if effort not in _EFFORTS:
        raise _unsupported(f"the reasoning effort must be one of {', '.join(_EFFORTS)}")
    thinks = effort not in _NO_EFFORTS
    budget = settings.thinking_budget if thinks else None
    return replace(settings, reasoning_effort=effort, thinking=thinks, thinking_budget=budget)


def _logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    """Only the worker knows whether the ids are in the vocabulary."""
    wrong = _unsupported(
        f"the setting `logit_bias` must map token ids to numbers from -{_MAX_BIAS} to {_MAX_BIAS}"
    )
    try:
        # In a Parquet file, each row has the other rows' ids too, with nulls.
        biases = {int(token): float(b) for token, b in dict(value).items() if b is not None}
    except (TypeError, ValueError, OverflowError) as error:
        raise wrong from error
    if not all(abs(bias) <= _MAX_BIAS for bias in biases.values()):
        raise wrong
    return tuple(sorted(biases.items()))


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
