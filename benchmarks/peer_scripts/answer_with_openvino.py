"""Answer chats with OpenVINO GenAI's continuous batching and prefix cache.

python answer_with_openvino.py REQUEST.json REPLY.json
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

BLOCK_TOKENS = 32  # the prefix cache shares whole blocks


def load(folder: str, setting: dict) -> genai.ContinuousBatchingPipeline:
    """A setting's upper-case keys are OpenVINO's own properties."""
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_seqs = int(setting.get("slots", 256))
    scheduler.max_num_batched_tokens = int(setting.get("batch", 512))
    scheduler.cache_size = int(setting.get("cache_gb", 4))
    properties = {key: value for key, value in setting.items() if key.isupper()}
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def greedy_config(max_tokens: int, constraint: dict | None = None) -> genai.GenerationConfig:
    config = genai.GenerationConfig(max_new_tokens=max_tokens, do_sample=False)
    if constraint:
        config.structured_output_config = genai.StructuredOutputConfig(**constraint)
    return config


def tokenize(tokenizer: genai.Tokenizer, chat: list[dict]) -> list[int]:
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist()


def prefix_sources(prompts: list[list[int]], order: list[int]) -> dict[int, int]:
    """For each row that can reuse blocks, the earlier row that computes the last of them."""
    sources, first_with_prefix = {}, {}
    for row in order:
        for end in range(BLOCK_TOKENS, len(prompts[row]), BLOCK_TOKENS):
            first = first_with_prefix.setdefault(tuple(prompts[row][:end]), row)
            if first != row:
                sources[row] = first
    return sources


def generate(pipeline, prompts: list[list[int]], config) -> list[list[int]]:
    """Send the prompts in sorted order, each as soon as what it shares is in the cache.

    The pipeline looks into its cache only when a request is added. Prompts that were added
    together would each compute their common prefix.
    """
    handles = {}
    waiting = sorted(range(len(prompts)), key=prompts.__getitem__)
    sources = prefix_sources(prompts, waiting)

    def is_computed(row: int) -> bool:
        if row not in handles:
            return False
        return (
            handles[row].can_read() or handles[row].get_status() != genai.GenerationStatus.RUNNING
        )

    while waiting or pipeline.has_non_finished_requests():
        for row in waiting:
            if row not in sources or is_computed(sources[row]):
                tokens = openvino.Tensor(np.array([prompts[row]], np.int64))
                handles[row] = pipeline.add_request(row, tokens, config)
        waiting = [row for row in waiting if row not in handles]
        pipeline.step()
    if any(handle.get_status() == genai.GenerationStatus.IGNORED for handle in handles.values()):
        sys.exit("OpenVINO dropped a request for lack of cache. Add cache_gb=N to its setting.")
    return [handles[row].read_all()[0].generated_ids for row in range(len(prompts))]


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    pipeline = load(request["model"], request["setting"])
    tokenizer = pipeline.get_tokenizer()
    generate(pipeline, [[0, 0]], greedy_config(1))  # it finishes loading on its first request
    ready_at = time.time()
    prompts = [tokenize(tokenizer, chat) for chat in request["chats"]]
    config = greedy_config(request["max_tokens"], request.get("constraint"))
    outputs = generate(pipeline, prompts, config)
    reply = {
        "answers": tokenizer.decode(outputs),
        "prompt_tokens": sum(map(len, prompts)),
        "output_tokens": sum(map(len, outputs)),
        "ready_at": ready_at,
        "done_at": time.time(),
    }
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
