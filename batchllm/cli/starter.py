"""`init`: a first job file, from an input's columns and this machine."""

import json
import os
from pathlib import Path

from batchllm.disk import replacing
from batchllm.errors import InputError, UnusableError
from batchllm.inputs.finding import find_files
from batchllm.inputs.reading import read_batches
from batchllm.inputs.remote import is_url, shown
from batchllm.inputs.text import EncodingError
from batchllm.job import openai_lines
from batchllm.job.jinja import expression_for
from batchllm.job.mistakes import Mistakes
from batchllm.planning.cpu import read_cpu
from batchllm.planning.gpus import nvidia_cards, visible_gpus
from batchllm.planning.memory import read_ram
from batchllm.records import Row
from batchllm.sizing import GIB, Build


def choose_model(threads: int, ram: int, vram: int) -> tuple[str, str]:
    """The best model that this machine can run over many rows, and why."""
    if vram >= 22 * GIB:
        return "hf:unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M", "fits this GPU; 19 GB"
    if vram >= 5 * GIB or (threads >= 8 and ram >= 8 * GIB):
        return "hf:unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", "good for its size; 2.5 GB"
    if vram >= 2 * GIB or (threads >= 4 and ram >= 3 * GIB):
        return "hf:Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M", "quick on this machine; 1.1 GB"
    return "hf:HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0", "small, as this machine is; 0.7 GB"


def write_starter(input_file: str, job_file: Path, model: str | None, encoding: str | None) -> None:
    if job_file.exists():
        raise UnusableError(f"{job_file} exists. Choose another name with -o.")
    mistakes = Mistakes({"inputs": {"path": input_file, "encoding": encoding}}, "init")
    spec = mistakes.validated()
    mistakes.raise_any()
    try:
        first = next(read_batches(find_files(spec), [], first_size=100), None)
    except EncodingError as error:
        raise InputError(f"{error} For `init`, that is --encoding cp1252.") from error
    if not first or not any(first.rows):
        problem = f" {first.problem(0, quoting=True)}" if first and 0 in first.malformed else ""
        raise InputError(f"{shown(input_file)} has no rows to make a job from.{problem}")
    folder, why = job_file.absolute().parent, "as asked"
    if not model:
        gpus = visible_gpus(Build("", (), frozenset()), nvidia_cards())
        vram = max((gpu.free for gpu in gpus if not gpu.shares_ram), default=0)
        model, why = choose_model(read_cpu().threads, read_ram().free, vram)
    elif not model.startswith(("hf:", "ollama:")) and not os.path.isabs(model):
        model = os.path.relpath(model, folder)
    is_absolute = os.path.isabs(input_file) or is_url(input_file)
    path = input_file if is_absolute else os.path.relpath(input_file, folder)
    inputs = (
        f"{{path: {_quoted(path)}, encoding: {_quoted(encoding)}}}" if encoding else _quoted(path)
    )
    name = "results" if job_file.stem == "job" else f"{job_file.stem}-results"
    lines = [
        f"# See a few answers:  batchllm try {job_file.name}",
        f"# Answer every row:   batchllm run {job_file.name}",
        f"models: {_quoted(model)}  # {why}",
        f"inputs: {inputs}  # a file, a glob or a folder",
        f"output: {_quoted(name)}",
        "",
        *_prompt_lines(first.rows),
        "thinking: false  # true, or a number of tokens, lets a reasoning model think first",
        "",
        "# To get a label and not free text:",
        "# choices: [positive, negative, neutral]",
        "# To get typed fields:",
        "# json_schema: {type: object, properties: {topic: {type: string}}, required: [topic]}",
    ]
    with replacing(job_file) as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _prompt_lines(rows: list[Row]) -> list[str]:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    listed = f"# Columns: {', '.join(map(_quoted, columns[:30]))}"
    if {"prompt", "messages", "conversations"} & set(columns) or openai_lines.is_line(rows[0]):
        return [listed, "# Each row holds its own prompt.", "max_tokens: 256"]

    def text_length(name: str) -> int:
        return sum(len(value) for row in rows if isinstance(value := row.get(name), str))

    variable = expression_for(max(columns, key=lambda name: (text_length(name), name == "text")))
    return [
        listed,
        "system: Summarise the text in one sentence.",
        f"prompt: {_quoted('Text: {{ ' + variable + ' }}')}",
        f"when: {_quoted(variable)}  # skips rows where it is blank",
        "max_tokens: 100",
        "truncate: true  # cuts a text that is too long for the model",
    ]


def _quoted(text: str) -> str:
    if '"' in text and text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return json.dumps(text, ensure_ascii=False)
