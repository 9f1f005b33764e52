"""Embed or rerank texts with sentence-transformers, which sorts them by length by itself.

python ask_sentence_transformers.py REQUEST.json REPLY.json
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    setting = request["setting"]
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    number_format = {"dtype": getattr(torch, setting.get("dtype", "float32"))}
    kind = CrossEncoder if "queries" in request else SentenceTransformer
    model = kind(request["model"], device="cpu", model_kwargs=number_format)
    if "queries" in request:
        ask, inputs = model.predict, list(zip(request["queries"], request["texts"], strict=True))
    else:
        ask, inputs = model.encode, request["texts"]
    ask(inputs[:1])  # it finishes loading on its first request
    ready_at = time.time()
    answers = ask(inputs, batch_size=int(setting.get("batch", 32)))
    done_at = time.time()
    reply = {"answers": answers.tolist(), "ready_at": ready_at, "done_at": done_at}
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
