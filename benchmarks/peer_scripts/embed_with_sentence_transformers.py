"""Embed texts with sentence-transformers, which sorts them by length by itself.

python embed_with_sentence_transformers.py REQUEST.json REPLY.json
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    setting = request["setting"]
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    number_format = {"dtype": getattr(torch, setting.get("dtype", "float32"))}
    model = SentenceTransformer(request["model"], device="cpu", model_kwargs=number_format)
    model.encode(["a"])  # it finishes loading on its first request
    ready_at = time.time()
    vectors = model.encode(request["texts"], batch_size=int(setting.get("batch", 32)))
    done_at = time.time()
    reply = {"answers": vectors.tolist(), "ready_at": ready_at, "done_at": done_at}
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
