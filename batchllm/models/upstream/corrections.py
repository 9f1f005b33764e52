"""Where llama.cpp's converter fails on a common model, or would change its answers.

This runs in the converter's process. Each correction is tested against transformers.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partialmethod
from typing import Any

import gguf
import torch
from conversion.base import TextModel
from conversion.bert import BertModel
from conversion.gpt2 import GPT2Model
from transformers import AutoTokenizer

from batchllm.models.originals import read_json

# In a BERT cross-encoder's file: add this to the id of each token of a pair's second text.
SECOND_TEXT_OFFSET = "batchllm.second_text_offset"
SCORE_ACTIVATION = "batchllm.score_activation"
Tensors = dict[str, Callable[[], Any]]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method. The wrapper gets the instance, the old method and the arguments."""
    setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))


def install() -> None:
    # An edit of README.md must not make it another model.
    metadata: Any = gguf.Metadata
    metadata.load_model_card = staticmethod(lambda *_: {})
    wrap(TextModel, "get_vocab_base_pre", _pre_tokenizer)
    wrap(TextModel, "prepare_metadata", _score_activation)
    wrap(GPT2Model, "modify_tensors", _gpt2_tensors)
    wrap(BertModel, "set_vocab", _bert_vocabulary)
    wrap(BertModel, "prepare_tensors", _bert_classifier)
    BertModel.filter_tensors = _keeping_the_pooler(BertModel.filter_tensors.__func__)


def _pre_tokenizer(model: Any, recognize: Any, tokenizer: Any) -> Any:
    """The converter knows a tokenizer by one sample text, which misses a change in SmolLM's.

    transformers 5 trains with it, and saves it, without its rule for digits. GPT-2's is left.
    """
    if _splits_like_gpt2(read_json(model.dir_model / "tokenizer.json")) and _splits_like_gpt2(
        json.loads(tokenizer.backend_tokenizer.to_str())
    ):
        with suppress(NotImplementedError):
            if (known := recognize(model, tokenizer)) != "smollm":
                return known
        return "gpt-2"
    return recognize(model, tokenizer)


def _splits_like_gpt2(tokenizer: dict[str, Any]) -> bool:
    splitter = tokenizer.get("pre_tokenizer") or {}
    return (
        splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter.get("add_prefix_space")
        and not tokenizer.get("normalizer")
        and not tokenizer["model"].get("ignore_merges")
    )


def _score_activation(model: Any, prepare_metadata: Any, vocab_only: bool) -> None:
    """sentence-transformers puts a cross-encoder's logit through a sigmoid, unless told not to."""
    prepare_metadata(model, vocab_only)
    if not model.hf_arch.endswith("ForSequenceClassification") or hasattr(model, "lora_alpha"):
        return
    own = read_json(model.dir_model / "config_sentence_transformers.json")
    config = read_json(model.dir_model / "config.json")
    names = [own.get("activation_fn"), config.get("sentence_transformers", {}).get("activation_fn")]
    names += [config.get("sbert_ce_default_activation_function"), "Sigmoid"]
    if next(filter(None, names)).endswith("Sigmoid"):
        model.gguf_writer.add_string(SCORE_ACTIVATION, "sigmoid")


def _gpt2_tensors(model: Any, modify: Any, data: Any, name: str, block: int) -> Iterator[Any]:
    """The causal masks in GPT-2's checkpoint are no weights, and the converter fails on them."""
    if name.endswith((".attn.bias", ".attn.masked_bias")):
        return
    # It also transposes GPT-2's matrices, which an adapter has the right way round already.
    if hasattr(model, "lora_alpha") and name.endswith(
        ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    ):
        data = data.transpose(1, 0)
    yield from modify(model, data, name, block)


def _bert_vocabulary(model: Any, set_vocab: Any) -> None:
    """Multilingual embedders pair BERT with XLM-R's tokenizer, which is taken for WordPiece."""
    if read_json(model.dir_model / "tokenizer.json").get("model", {}).get("type") == "Unigram":
        model._xlmroberta_set_vocab()
    else:
        set_vocab(model)
    if _marks_the_second_text(model):
        _add_second_text_tokens(model.gguf_writer)


def _keeping_the_pooler(filter_tensors: Any) -> Any:
    def keep(cls: Any, item: tuple[str, Any]) -> Any:
        is_pooler = cls is BertModel and item[0].startswith("bert.pooler.")
        return item if is_pooler else filter_tensors(cls, item)

    return classmethod(keep)


def _bert_classifier(model: Any, prepare_tensors: Any) -> None:
    """BERT's score passes through its pooler, which the converter drops.

    The pooler is a dense layer and a tanh, just like the first half of llama.cpp's head.
    """
    tensors: Tensors = model.model_tensors
    for part in ("weight", "bias"):
        if (pooler := tensors.pop(f"bert.pooler.dense.{part}", None)) and _is_classifier(model):
            tensors[f"classifier.dense.{part}"] = pooler
            model.cls_out_labels = model.hparams["id2label"]
    if _marks_the_second_text(model):
        name = "embeddings.word_embeddings.weight"
        words = tensors[name]().float()
        types = tensors["embeddings.token_type_embeddings.weight"]().float()
        tensors[name] = lambda: torch.cat([words, words + (types[1] - types[0])])
    prepare_tensors(model)


def _is_classifier(model: Any) -> bool:
    return type(model) is BertModel and "classifier.weight" in model.model_tensors


def _marks_the_second_text(model: Any) -> bool:
    """llama.cpp gives every token type 0, and a cross-encoder needs type 1 for its second text.

    So each token gets a twin, whose embedding has the difference between the two types added.
    """
    if not _is_classifier(model):
        return False
    return 1 in AutoTokenizer.from_pretrained(model.dir_model)("a", "b").get("token_type_ids", [])


def _add_second_text_tokens(writer: Any) -> None:
    fields, keys = writer.kv_data[0], gguf.Keys.Tokenizer
    count = len(fields[keys.LIST].value)
    # No tokenizer can produce these: both of BERT's kinds leave no space in a token.
    twins = [f"[second {index}]" for index in range(count)]
    are_bytes = isinstance(fields[keys.LIST].value[0], bytes)
    fields[keys.LIST].value += [twin.encode() for twin in twins] if are_bytes else twins
    fields[keys.TOKEN_TYPE].value += [gguf.TokenType.UNUSED] * count
    if keys.SCORES in fields:
        fields[keys.SCORES].value += [0.0] * count
    writer.add_uint32(SECOND_TEXT_OFFSET, count)
