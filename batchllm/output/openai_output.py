"""Result rows as the output lines of OpenAI's Batch API."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from batchllm.arrow_rows import rows_of
from batchllm.job.openai_lines import endpoint
from batchllm.output.openai_response import response_body
from batchllm.output.results import Results
from batchllm.records import Row
from batchllm.task_kinds import task_for


def output_lines(results: Results, raw: bool) -> Iterator[Row]:
    """A line that asks for several answers is written once it has all of them."""
    for (number, model, sample), keyed in groupby(_keyed_rows(results), itemgetter(0)):
        rows, choices = [row for _, row in keyed], results.choices(model, number, sample)
        if len(rows) == len(choices):
            yield _line(rows, choices, raw)


def _keyed_rows(results: Results) -> Iterator[tuple[tuple[int, str, int], Row]]:
    for table, numbers in results.numbered():
        for number, row in zip(numbers.tolist(), rows_of([table]), strict=True):
            yield (number, row["model"], row["sample"]), row


def _line(rows: list[Row], choices: list[int], raw: bool) -> Row:
    first = rows[0]
    place = f"{first['source_file']}:{first['source_row']}"
    digest = hashlib.sha256(f"{place} {first['model']} {first['sample']}".encode()).hexdigest()[:24]
    custom_id = next((first[n] for n in ("custom_id", "id") if first.get(n) is not None), place)
    line: Row = {"id": f"batch_req_{digest}", "custom_id": str(custom_id)}
    for index, row in enumerate(rows):
        if row["finish_reason"] in ("error", "skipped"):
            message = row["error"] or "skipped by `when`"
            message = f"item {index}: {message}" if len(rows) > 1 else message
            error = {"code": row["finish_reason"], "message": message}
            return {**line, "response": None, "error": error}

    kind = endpoint(first) if first.get("custom_id") is not None and first.get("url") else ""
    # The choices of one prompt count its tokens once.
    prompts = [row for row, choice in zip(rows, choices, strict=True) if not choice]
    if first["output"] is None:
        body = _embeddings_body(rows)
    elif kind == "responses":
        body = response_body(first, digest)
    else:
        is_raw = kind == "completions" if task_for(kind) else raw
        body = _completion_body(rows, prompts, digest, is_raw)
    response = {"status_code": 200, "request_id": f"req_{digest}", "body": body}
    return {**line, "response": response, "error": None}


def _total(rows: list[Row], column: str) -> int:
    return sum(row[column] for row in rows)


def _embeddings_body(rows: list[Row]) -> Row:
    data = [
        {"object": "embedding", "index": index, "embedding": row["embedding"]}
        for index, row in enumerate(rows)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), _total(rows, "prompt_tokens"))
    return {"object": "list", "model": rows[0]["model"], "data": data, "usage": usage}


def _completion_body(rows: list[Row], prompts: list[Row], digest: str, raw: bool) -> Row:
    read, written = _total(prompts, "prompt_tokens"), _total(rows, "output_tokens")
    return {
        "id": f"cmpl-{digest}" if raw else f"chatcmpl-{digest}",
        "object": "text_completion" if raw else "chat.completion",
        "created": int(max(row["finished_at"] for row in rows).timestamp()),
        "model": rows[0]["model"],
        "choices": [_choice(row, index, raw) for index, row in enumerate(rows)],
        "usage": {
            "prompt_tokens": read,
            "total_tokens": read + written,
            "completion_tokens": written,
            "prompt_tokens_details": {"cached_tokens": _total(prompts, "cached_tokens")},
        },
    }


def _choice(row: Row, index: int, raw: bool) -> Row:
    logprobs = row.get("logprobs")
    choice = {"index": index, "finish_reason": row["finish_reason"]}
    if raw:
        return choice | {"text": row["output"], "logprobs": _completion_logprobs(logprobs)}
    message = {"role": "assistant", "content": row["output"], "refusal": None}
    if row.get("reasoning"):
        message["reasoning_content"] = row["reasoning"]
    return choice | {"message": message, "logprobs": _chat_logprobs(logprobs)}


def _chat_logprobs(entries: list[Row] | None) -> Row | None:
    def token(entry: Row) -> Row:
        return {"token": entry["token"], "logprob": entry["logprob"], "bytes": None}

    if entries is None:
        return None
    content = [{**token(e), "top_logprobs": list(map(token, e["top"]))} for e in entries]
    return {"content": content, "refusal": None}


def _completion_logprobs(entries: list[Row] | None) -> Row | None:
    if entries is None:
        return None
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in e["top"]} for e in entries],
    }
