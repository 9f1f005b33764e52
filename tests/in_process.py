"""The engine in the test's own process, and a one-sequence reference to hold it against."""

import hashlib
import json
import re
from datetime import datetime

import llama_cpp
import numpy as np
from tiny_models import TOKEN

from batchllm.engine.intake import Intake
from batchllm.engine.scheduler import Limits
from batchllm.errors import RowError
from batchllm.records import Extras, Key, ModelFiles, Request, Settings
from batchllm.sizing import WorkerPlan
from batchllm.workers.kernel_cache import kernel_code
from batchllm.workers.loading import load_engines
from batchllm.workers.protocol import Assignment

TODAY = datetime(2020, 2, 3)


def engines_for(
    path, settings=None, slots=8, cells=2048, batch=32, kv_type="f32", threads=1, **plan
):
    files = path if isinstance(path, ModelFiles) else ModelFiles(str(path))
    code = kernel_code(plan["kernels"].instructions) if plan.get("kernels") else b""
    assignment = Assignment(files, [settings or Settings(max_tokens=8)], TODAY, code)
    return load_engines(assignment, WorkerPlan(threads, slots, cells, batch, kv_type, **plan))


def engine_for(*arguments, **options):
    return engines_for(*arguments, **options)[0]


def request(prompt, ticket=0, sample=0, spans=None):
    messages = json.dumps(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )
    key = Key("setup", hashlib.sha256(messages.encode()).digest()[:16], 0, sample)
    return Request(ticket, key, 0, messages, Extras(spans and tuple(spans)))


def answer_all(engine, prompts):
    requests = [p if isinstance(p, Request) else request(p) for p in prompts]
    engine.requests += (each._replace(ticket=n) for n, each in enumerate(requests))
    answers = []
    while engine.busy:
        answers += engine.step()
    assert sorted(ticket for ticket, _ in answers) == list(range(len(prompts)))
    return [answer for _, answer in sorted(answers, key=lambda pair: pair[0])]


def dictated(model, settings, text, prompt="go"):
    """The answer of a model that wants to write this text, markers and all, and then to end."""
    vocabulary = model.vocabulary
    work = Intake(model, [settings], TODAY, Limits(1, 1 << 20, 512)).accept(request(prompt))
    sequence, logits = work.sequence, np.empty(vocabulary.size, np.float32)
    while not work.done:
        written = b"".join(map(vocabulary.piece, sequence.tokens[sequence.prompt_length :]))
        rest = text.encode().removeprefix(written)
        if not text.encode().startswith(written):  # markers were written with other whitespace
            letters = (re.escape(bytes([byte])) for byte in b"".join(written.split()))
            matched = re.match(rb"\s*".join([b"", *letters, b""]), text.encode())
            rest = text.encode()[matched.end() :] if matched else b""
        logits[:] = 0
        logits[vocabulary.tokenize_within(rest.decode(), control=True)[:1] or vocabulary.eos] = 30
        work.scan(logits)
        try:
            work.read(logits)
        except RowError as error:
            work.fail(error.cause, str(error))
    return work.answer


class Reference:
    """llama-cpp-python's own one-sequence class."""

    def __init__(self, path):
        f32 = llama_cpp.GGML_TYPE_F32
        self.llama = llama_cpp.Llama(
            str(path), n_ctx=512, logits_all=True, type_k=f32, type_v=f32, n_threads=1,
            n_threads_batch=1, flash_attn=True, verbose=False,
        )  # fmt: skip

    def chat_tokens(self, prompt, system=None):
        text = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
        text += f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        return self.llama.tokenize(text.encode(), add_bos=False, special=True)

    def logprobs(self, tokens):
        """A row for each position, computed from an empty cache."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama.ctx), True)
        self.llama.reset()
        self.llama.eval(tokens)
        logits = self.llama.scores[: len(tokens)].astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def worst_gap(path, answers, prompts):
    """How far answers of eight tokens stray from the reference, in log probability."""
    reference, gaps = Reference(path), []
    for prompt, answer in zip(prompts, answers, strict=True):
        before = reference.chat_tokens(prompt)
        generated = [TOKEN[entry["token"].encode()] for entry in answer.logprobs]
        expected = reference.logprobs(before + generated)[len(before) - 1 : -1]
        assert len(generated) == 8
        # Each token must be the reference's best, with the same probability.
        gaps += list(abs(expected.max(axis=1) - [entry["logprob"] for entry in answer.logprobs]))
        gaps += list(expected.max(axis=1) - expected[np.arange(8), generated])
    return max(gaps)
