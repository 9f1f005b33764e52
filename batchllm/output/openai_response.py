"""A result row as the body that OpenAI's `/v1/responses` gives."""

import re

from batchllm.records import Row

_STRAY_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")  # how a token spells a part of a character


def response_body(row: Row, digest: str) -> Row:
    is_whole = row["finish_reason"] == "stop"
    status = "completed" if is_whole else "incomplete"
    text = {"type": "output_text", "text": row["output"], "annotations": []}
    text["logprobs"] = [
        {**_token(entry), "top_logprobs": list(map(_token, entry["top"]))}
        for entry in row.get("logprobs") or []
    ]
    message = {"id": f"msg_{digest}", "type": "message", "role": "assistant", "status": status}
    output: list[Row] = [{**message, "content": [text]}]
    if row.get("reasoning"):
        thoughts = [{"type": "reasoning_text", "text": row["reasoning"]}]
        item = {"id": f"rs_{digest}", "type": "reasoning", "summary": [], "content": thoughts}
        output.insert(0, item)
    return {
        "id": f"resp_{digest}",
        "object": "response",
        "created_at": int(row["finished_at"].timestamp()),
        "model": row["model"],
        "status": status,
        "error": None,
        "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
        "output": output,
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
        "usage": _usage(row),
    }


def _token(entry: Row) -> Row:
    data = _STRAY_BYTE.sub(lambda match: bytes([int(match[1], 16)]), entry["token"].encode())
    return {"token": entry["token"], "logprob": entry["logprob"], "bytes": list(data)}


def _usage(row: Row) -> Row:
    # The log counts thoughts and answer together, so this goes by their lengths.
    thoughts = len(row.get("reasoning") or "")
    share = thoughts / max(1, thoughts + len(row["output"]))
    return {
        "input_tokens": row["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": row["cached_tokens"], "cache_write_tokens": 0},
        "output_tokens": row["output_tokens"],
        "output_tokens_details": {"reasoning_tokens": round(share * row["output_tokens"])},
        "total_tokens": row["prompt_tokens"] + row["output_tokens"],
    }
