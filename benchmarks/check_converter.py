"""Check batchllm's small converter against llama.cpp's own, and against sentence-transformers.

It needs the environment that `make test-convert` makes:

    .venv-convert/bin/python benchmarks/check_converter.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from llama_cpp import Llama
from sentence_transformers import SentenceTransformer

import batchllm
from batchllm.models.upstream.source import llama_source

CHAT = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The quick brown fox, who's 1234 years old, jumps.",
    "  Zürich café naïve — 日本語のテキスト 🙂\n\n\tindented",
    "def f(x):\n    return x ** 2  # DON'T",
    "Where is my card? " * 30,
]


def main(folder: Path) -> None:
    (folder / "texts.jsonl").write_text("".join(json.dumps({"prompt": t}) + "\n" for t in TEXTS))
    job = {"inputs": folder / "texts.jsonl", "output": folder / "results"}
    for repository in (*CHAT, EMBEDDER):
        embeds = repository == EMBEDDER
        job |= {"models": f"hf:{repository}", "task": "embed" if embeds else "generate"}
        ours, theirs = batchllm.plan(job)["models"][0]["path"], folder / "theirs.gguf"
        source = snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])
        convert = [
            sys.executable,
            llama_source() / "convert_hf_to_gguf.py",
            source,
            "--outfile",
            theirs,
        ]
        subprocess.run(
            [*convert, "--outtype", "f32" if embeds else "bf16"], check=True, capture_output=True
        )
        found = []
        for path in (ours, theirs):
            model = Llama(str(path), logits_all=not embeds, embedding=embeds, verbose=False)
            tokens = model.tokenize(("<|im_start|>[CLS]" + "".join(TEXTS)).encode(), special=True)
            if not embeds:
                model.eval(tokens[:64])
            found.append((tokens, np.array(model.embed(TEXTS) if embeds else model.scores[:64])))
        gap = np.abs(found[0][1] - found[1][1]).max()
        print(
            f"{repository}: same token ids: {found[0][0] == found[1][0]}; outputs differ by {gap}"
        )

    batchllm.run(job, progress=False)
    vectors = np.array(batchllm.results(job)["embedding"].to_pylist())
    reference = SentenceTransformer(source).encode(TEXTS)
    print(
        f"cosine to sentence-transformers: at least {(vectors * reference).sum(axis=1).min():.6f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
