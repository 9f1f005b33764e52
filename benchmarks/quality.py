"""The quality gate for our CPU kernels, on real models. The exit code is 1 if a format fails it.

    python benchmarks/quality.py WORKLOADS [--instructions AVX2] [--parts kl labels embeddings]

kl: the next token's distribution, against the unquantized model's in F32. Under our kernels the
KL divergence may be a tenth above what the same file has under ggml, or else under 0.005.
labels: accuracy may not fall by more than noise. embeddings: every cosine is at least 0.9995.
llama.cpp's log goes to stderr.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
import workloads

import batchllm
from batchllm.engine.llama.model import Model
from batchllm.engine.sequence import Run, Sequence
from batchllm.job.loading import load_job
from batchllm.planning.cpu import read_cpu
from batchllm.planning.kernels import best_instructions, with_products
from batchllm.records import Key, ModelFiles, Request, Settings
from batchllm.sizing import KernelChoice, WorkerPlan
from batchllm.workers.kernel_cache import kernel_code
from batchllm.workers.loading import load_engines
from batchllm.workers.protocol import Assignment

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
FORMATS = ("BF16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0")
EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
PASSAGES, FIRST_POSITION, POSITIONS = 24, 24, 40
LABELLED_ROWS = 400
CUISINES = ["Chinese", "English", "Fast food", "French", "Indian", "Italian", "Japanese"]


def located(source: str, **keys) -> tuple[str, str]:
    """A model's file, and the format of most of its weights."""
    with tempfile.TemporaryDirectory() as folder:
        workload = workloads.Workload("", {"prompt": "{{ text }}", **keys}, [{"text": "Hello"}])
        plan = batchllm.plan(workload.write_job(Path(folder), models=source))["models"][0]
    return plan["path"], plan["weight_format"]


def engine_for(path: str, kernels: KernelChoice | None, settings: Settings):
    code = kernel_code(kernels.instructions) if kernels else b""
    plan = WorkerPlan(read_cpu().threads, 64, 16384, 1024, kernels=kernels)
    return load_engines(Assignment(ModelFiles(path), [settings], datetime.now(), code), plan)[0]


def logprobs(path: str, kernels: KernelChoice | None, passages: list[list[int]]) -> np.ndarray:
    """After a prompt, and then token by token, so that both kinds of batch count."""
    found = []
    with closing(engine_for(path, kernels, Settings(max_tokens=1)).context) as context:
        for end in range(FIRST_POSITION, FIRST_POSITION + POSITIONS):
            start = 0 if end == FIRST_POSITION else end - 1
            sequences = (Sequence(text[:end], end, slot=n) for n, text in enumerate(passages))
            context.compute(batch := [Run(sequence, start, end) for sequence in sequences])
            found += [logits - logits.max() for logits in context.outputs(batch)]
    return found - np.log(np.exp(found).sum(axis=1, keepdims=True))


def answers(workload: workloads.Workload, path: str, kernels: KernelChoice | None) -> list:
    with tempfile.TemporaryDirectory() as folder:
        settings = load_job(workload.write_job(Path(folder), models=path)).tasks[0].settings
    engine, found = engine_for(path, kernels, settings), {}
    for ticket, messages in enumerate(workload.messages()):
        engine.requests.append(Request(ticket, Key("", b"", ticket, 0), 0, json.dumps(messages)))
    while engine.busy:
        found |= engine.step()
    engine.context.close()
    return [found[ticket] for ticket in sorted(found)]


def kl(folder: Path, instructions: str) -> Iterator[tuple[str, bool]]:
    texts = list(dict.fromkeys(row["passage"] for row in workloads.load(folder, "qa").rows))
    for repository in MODELS:
        exact, _ = located(f"hf:{repository}:F32")
        with closing(Model(exact)) as model:
            chats = (f"<|im_start|>user\n{text}" for text in texts[::7])
            tokenized = [model.vocabulary.tokenize(chat, control=True) for chat in chats]
        passages = [t for t in tokenized if len(t) >= FIRST_POSITION + POSITIONS][:PASSAGES]
        reference = logprobs(exact, None, passages)
        for name in FORMATS:
            path, weight_format = located(f"hf:{repository}:{name}")
            kernels = with_products(instructions, weight_format, embeds=False)
            theirs, ours = (
                (np.exp(reference) * (reference - logprobs(path, each, passages))).sum(1).mean()
                for each in (None, kernels)
            )
            line = f"{repository} {name}: KL {theirs:.4f} under ggml, {ours:.4f} under ours"
            yield line, ours <= 1.1 * theirs or ours < 0.005


def labels(folder: Path, instructions: str) -> Iterator[tuple[str, bool]]:
    pairs = [
        (row["text"], label)
        for row in workloads.load(folder, "extract").rows
        for label in CUISINES
        if f"food[{label}]" in row["attributes"]
    ]
    texts, gold = zip(*pairs[:LABELLED_ROWS], strict=True)
    prompt = "{{ text }}\nWhat kind of food does it serve? Options: " + ", ".join(CUISINES)
    settings = {"prompt": prompt, "choices": CUISINES}
    workload = workloads.Workload("cuisine", settings, [{"text": text} for text in texts])
    for source in (f"{MODELS[0]}:Q8_0", f"{MODELS[1]}:Q4_K_M"):
        path, weight_format = located(f"hf:{source}")
        theirs, ours = (
            np.array([answer.output for answer in answers(workload, path, kernels)]) == gold
            for kernels in (None, with_products(instructions, weight_format, embeds=False))
        )
        # McNemar's test: only the rows that one side alone has right tell them apart.
        noise = 2 * math.sqrt((ours != theirs).sum()) / len(gold)
        line = f"{source}: accuracy {theirs.mean():.3f} under ggml, {ours.mean():.3f} under ours"
        yield f"{line} (noise {noise:.3f})", ours.mean() >= theirs.mean() - noise


def embeddings(folder: Path, instructions: str) -> Iterator[tuple[str, bool]]:
    columns = {"classify": "text", "extract": "text", "generate": "question", "qa": "passage"}
    rows = [
        {"text": row[column][:1000]}
        for name, column in columns.items()
        for row in workloads.load(folder, f"{name}:200").rows
    ]
    workload = workloads.Workload("embed", {"task": "embed", "prompt": "{{ text }}"}, rows)
    for repository in EMBEDDERS:
        path, weight_format = located(f"hf:{repository}", task="embed")
        theirs, ours = (
            np.array([answer.embedding for answer in answers(workload, path, kernels)])
            for kernels in (None, with_products(instructions, weight_format, embeds=True))
        )
        cosines = (ours * theirs).sum(axis=1)
        line = f"{repository} {weight_format}: cosine {cosines.mean():.5f}, at least"
        yield f"{line} {cosines.min():.5f}", cosines.min() >= 0.9995


PARTS = {part.__name__: part for part in (kl, labels, embeddings)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instructions", default=best_instructions(read_cpu().features))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options, failed = parser.parse_args(), False
    for name in options.parts:
        for line, passes in PARTS[name](options.folder, options.instructions):
            print(f"{'pass' if passes else 'FAIL'}  {line}", flush=True)
            failed |= not passes
    sys.exit(failed)


if __name__ == "__main__":
    main()
