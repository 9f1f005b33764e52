"""Result rows as the output lines of OpenAI's Batch API."""

import hashlib
from collections.abc import Iterator

from batchllm.arrow_rows import rows_of
from batchllm.output.results import Results
from batchllm.records import Row


def output_lines(results: Results, raw: bool) -> Iterator[Row]:
    for row in rows_of(results):
        place = f"{row['source_file']}:{row['source_row']}"
        digest = hashlib.sha256(f"{place} {row['model']} {row['sample']}".encode()).hexdigest()[:24]
        custom_id = next((row[n] for n in ("custom_id", "id") if row.get(n) is not None), place)
        line: Row = {"id": f"batch_req_{digest}", "custom_id": str(custom_id)}
        if row["finish_reason"] in ("error", "skipped"):
            error = {"code": row["finish_reason"], "message": row["error"] or "skipped by `when`"}
            yield {**line, "response": None, "error": error}
        else:
            url = row["url"] if row.get("custom_id") and row.get("url") else None
            body = _body(row, digest, "chat" not in url if url else raw)
            response = {"status_code": 200, "request_id": f"req_{digest}", "body": body}
            yield {**line, "response": response, "error": None}


def _body(row: Row, digest: str, raw: bool) -> Row:
    usage = {
        "prompt_tokens": row["prompt_tokens"],
        "total_tokens": row["prompt_tokens"] + row["output_tokens"],
    }
    if row["output"] is None:
        data = [{"object": "embedding", "index": 0, "embedding": row["embedding"]}]
        return {"object": "list", "model": row["model"], "data": data, "usage": usage}
    usage["completion_tokens"] = row["output_tokens"]
    usage["prompt_tokens_details"] = {"cached_tokens": row["cached_tokens"]}
    logprobs = row.get("logprobs")
    choice = {"index": 0, "finish_reason": row["finish_reason"]}
    if raw:
        choice |= {"text": row["output"], "logprobs": _completion_logprobs(logprobs)}
    else:
        message = {"role": "assistant", "content": row["output"], "refusal": None}
        if row.get("reasoning"):
            message["reasoning_content"] = row["reasoning"]
        choice |= {"message": message, "logprobs": _chat_logprobs(logprobs)}
    return {
        "id": f"cmpl-{digest}" if raw else f"chatcmpl-{digest}",
        "object": "text_completion" if raw else "chat.completion",
        "created": int(row["finished_at"].timestamp()),
        "model": row["model"],
        "choices": [choice],
        "usage": usage,
    }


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
