"""How a context sums up a text, and whether its model can do that."""

import llama_cpp

from batchllm.engine.llama.gguf_header import read_tensors
from batchllm.engine.llama.model import Model
from batchllm.errors import ModelError

POOLING_TYPES = {
    None: llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED,  # as the file has it
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
    "rank": llama_cpp.LLAMA_POOLING_TYPE_RANK,
}
_HEAD = {"cls.weight", "cls.output.weight"}


def check_embedder(model: Model, pooling_type: int) -> None:
    if pooling_type == llama_cpp.LLAMA_POOLING_TYPE_RANK or model.second_text_offset:
        raise ModelError(f"{model.path} is a reranker. Set `task: rerank` and a `query`.")
    if pooling_type == llama_cpp.LLAMA_POOLING_TYPE_NONE:
        raise ModelError(
            f"{model.path} is not an embedding model, or does not say how it is pooled. If it is "
            "one, give the model `pooling: mean`, `cls` or `last`, as its card says. Or else use "
            "one such as hf:sentence-transformers/all-MiniLM-L6-v2."
        )


def check_reranker(model: Model, parts: list[str]) -> None:
    head = _HEAD & {tensor.name for part in parts for tensor in read_tensors(part)}
    if not head:
        raise ModelError(
            f"{model.path} is not a reranker: it has no layer that gives a score. For "
            "`task: rerank`, use one such as hf:cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    if model.rerank_template:
        return
    if (labels := llama_cpp.llama_model_n_cls_out(model.handle)) > 1:
        raise ModelError(f"{model.path} is a classifier with {labels} labels, and gives no score.")
    has_types = int(model.metadata("tokenizer.ggml.token_type_count") or 1) > 1
    is_complete = model.second_text_offset or head == _HEAD
    if model.architecture == "bert" and has_types and not is_complete:
        raise ModelError(
            f"{model.path} lacks BERT's pooler and cannot tell the query from the document, so its "
            "scores would be wrong. Name the original repository, which batchllm converts in full."
        )
