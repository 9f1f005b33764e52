"""The accuracy of `choices` on labelled public tasks, beside other rules on transformers' figures.

    python benchmarks/labels.py WORKLOADS CLONES .venv-convert/bin/python [--rows 120]

label_tasks.py says what CLONES must hold. The exit code is 1 if a target is missed.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from label_tasks import Task, tasks
from llama_source import CACHE

import batchllm

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
CUISINE_TARGET = 0.6  # for the larger model
ROUNDING = 0.005  # what our kernels and F32 may differ by in the mean


def reference(python: str, model: str, task: Task) -> list[list[dict]]:
    asked = json.dumps({"model": model, "chats": task.chats, "labels": task.choices})
    kept = CACHE / f"labels-{hashlib.sha256(asked.encode()).hexdigest()[:16]}.json"
    if not kept.exists():
        command = [python, Path(__file__).with_name("label_reference.py")]
        CACHE.mkdir(parents=True, exist_ok=True)
        kept.write_text(subprocess.check_output(command, input=asked, text=True))
    return json.loads(kept.read_text())


def tokens_that_set_apart(labels: list[list[str]], whole_word: bool) -> list[int]:
    counts = []
    for pieces in labels:
        count = 1
        while count < len(pieces) and sum(other[:count] == pieces[:count] for other in labels) > 1:
            count += 1
        while whole_word and count < len(pieces):
            if pieces[count - 1][-1].isalnum() and not pieces[count][0].isalnum():
                break
            count += 1
        counts.append(count)
    return counts


def picks_by_rule(rows: list[list[dict]]) -> dict[str, np.ndarray]:
    pieces = [label["pieces"] for label in rows[0]]
    word, token = (tokens_that_set_apart(pieces, whole_word) for whole_word in (True, False))
    rules = {
        "our rule": lambda label, _: sum(label["logprobs"]) + min(0, label["end"] + np.log(2)),
        "whole label": lambda label, _: sum(label["logprobs"]),
        "and its end": lambda label, _: sum(label["logprobs"]) + label["end"],
        "to the word": lambda label, at: sum(label["logprobs"][: word[at]]),
        "to the token": lambda label, at: sum(label["logprobs"][: token[at]]),
        "mean a token": lambda label, _: np.mean(label["logprobs"]),
    }
    return {
        name: np.argmax([[rule(label, at) for at, label in enumerate(row)] for row in rows], axis=1)
        for name, rule in rules.items()
    }


def our_picks(model: str, task: Task, scores: bool) -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as output:
        job = {"models": f"hf:{model}", "inputs": pa.table({"messages": task.chats})}
        job |= {"choices": task.choices, "scores": scores, "output": output}
        batchllm.run(job, progress=False)
        results = batchllm.results(job)
    picks = [task.choices.index(label) for label in results["output"].to_pylist()]
    return np.array(picks), results["confidence"].to_numpy()


def main(options: argparse.Namespace) -> bool:
    accuracies, agreements, shortfalls = {}, [], []
    for model in MODELS:
        for task in tasks(options.workloads, options.clones, options.rows):
            picks = {}
            picks["batchllm"], confidence = our_picks(model, task, scores=False)
            picks["scores: true"], exact = our_picks(model, task, scores=True)
            agreements += list(picks["batchllm"] == picks["scores: true"])
            shortfalls += list(exact - confidence)
            picks |= picks_by_rule(reference(options.python, model, task))
            gold = [task.choices.index(label) for label in task.gold]
            row = {name: np.mean(found == gold) for name, found in picks.items()}
            if not accuracies:
                print(f"{'':42}", *(f"{name:>13}" for name in row))
            accuracies[model, task.name] = row
            title = f"{model.split('-')[1]} {task.name}"
            print(f"{title:42}", *(f"{value:13.3f}" for value in row.values()), flush=True)
    means = {name: np.mean([each[name] for each in accuracies.values()]) for name in row}
    print(f"{'mean':42}", *(f"{value:13.4f}" for value in means.values()))
    print(f"The two modes agree on {sum(agreements):,} of {len(agreements):,} rows.")
    print(
        f"The default's confidence is {np.mean(shortfalls):.3f} lower on average, and at most "
        f"{-min(shortfalls):.3f} higher (rounding differs between the two runs)."
    )
    # The rules are compared on the same figures, and batchllm must follow its rule.
    is_the_best = round(means["our rule"] - max(means["whole label"], means["to the word"]), 9) >= 0
    follows_it = abs(means["batchllm"] - means["our rule"]) < ROUNDING
    return (
        accuracies[MODELS[1], "cuisine"]["batchllm"] >= CUISINE_TARGET
        and is_the_best
        and follows_it
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("clones", type=Path)
    parser.add_argument("python", help="one that has PyTorch and transformers")
    parser.add_argument("--rows", type=int, default=120)
    sys.exit(not main(parser.parse_args()))
