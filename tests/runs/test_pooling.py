"""`pooling`, and a decoder as a reranker, against llama-cpp-python's own class."""

import gguf
import llama_cpp
import numpy as np
import pytest
from tiny_models import random_model

import batchllm

TEXTS = ["a short text", "another {query}, and a longer one"]


def pooled(path, pooling, texts):
    model = llama_cpp.Llama(str(path), embedding=True, pooling_type=pooling, verbose=False)
    return np.array([model.embed(text) for text in texts])


def test_an_embedder_with_no_pooling_takes_the_job_s(project, tiny):
    project.write([{"prompt": text} for text in TEXTS]).set(task="embed")
    with pytest.raises(batchllm.ModelError, match="pooling: mean"):
        project.run()
    for name, kind in (("mean", gguf.PoolingType.MEAN), ("Last", gguf.PoolingType.LAST)):
        project.set(models={"source": tiny, "pooling": name}).run()
        expected = pooled(tiny, kind, TEXTS)
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        assert np.allclose(project.column("embedding"), expected, atol=0.002)


def test_a_decoder_scores_through_its_template_and_a_later_step_reads_that(project, tiny):
    def as_a_reranker(writer):
        writer.add_string("tokenizer.chat_template.rerank", "Q: {query}\nD: {document}\n")
        writer.add_classifier_output_labels(["yes", "no"])
        head = np.random.default_rng(3).normal(size=(2, 64)) / 8
        writer.add_tensor("cls.output.weight", head.astype(np.float32))

    rank = gguf.PoolingType.RANK
    path = random_model(project.folder / "r.gguf", "qwen3", pooling=rank, change=as_a_reranker)
    expected = pooled(path, rank, [f"Q: why?\nD: {text}\n" for text in TEXTS])[:, 0]
    steps = [
        {"name": "fit", "task": "rerank", "model": path, "query": "why?", "prompt": "{{ text }}"},
        {"name": "reply", "prompt": "{{ text }}", "when": f"fit > {expected.mean():f}"},
    ]
    project.write([{"text": text} for text in TEXTS]).set(steps=steps).run()
    assert project.column("fit") == pytest.approx(expected.tolist(), abs=0.005)
    assert [bool(reply) for reply in project.column("reply")] == list(expected > expected.mean())

    with pytest.raises(batchllm.ModelError, match="not a reranker"):
        project.set(steps=[steps[0] | {"model": tiny}]).run()
