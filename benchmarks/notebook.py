"""What `batchllm.apply` costs beside its model, which here is a tiny one that writes one token.

python benchmarks/notebook.py 10 100000
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from tiny import tiny_model

import batchllm


def main(counts: list[int], folder: Path) -> None:
    os.environ["BATCHLLM_CACHE"] = str(folder)
    job = {"models": tiny_model(folder), "max_tokens": 1, "progress": False}
    for count in counts:
        frame = pd.DataFrame({"text": [f"Order {number} is late." for number in range(count)]})
        for label in ("first", "again"):
            started = time.perf_counter()
            batchllm.apply(frame, prompt="Message: {{ text }}", **job)
            print(f"{count:,} rows, {label}: {time.perf_counter() - started:.2f} s", flush=True)
        batchllm.clear_answer_cache()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(list(map(int, sys.argv[1:])), Path(scratch))
