"""Write a transformers model with a Llama GGUF's shape, tokenizer and template, and random weights.

python write_random_llama.py MODEL.gguf FOLDER
"""

import sys

import gguf
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

# How Llama 3 splits text before it merges bytes. A GGUF only names this rule.
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_of(file: gguf.GGUFReader) -> PreTrainedTokenizerFast:
    def read(key: str):
        return file.fields[f"tokenizer.{key}"].contents()

    tokens = read("ggml.tokens")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in read("ggml.merges")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    kinds = zip(tokens, read("ggml.token_type"), strict=True)
    tokenizer.add_special_tokens([token for token, kind in kinds if kind == gguf.TokenType.CONTROL])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=tokens[read("ggml.bos_token_id")],
        eos_token=tokens[read("ggml.eos_token_id")],
        chat_template=read("chat_template"),
    )


def config_of(file: gguf.GGUFReader, tokenizer: PreTrainedTokenizerFast) -> LlamaConfig:
    def read(key: str):
        return file.fields[f"llama.{key}"].contents()

    return LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=read("block_count"),
        hidden_size=read("embedding_length"),
        intermediate_size=read("feed_forward_length"),
        num_attention_heads=read("attention.head_count"),
        num_key_value_heads=read("attention.head_count_kv"),
        head_dim=read("attention.key_length"),
        max_position_embeddings=read("context_length"),
        rope_theta=read("rope.freq_base"),
        tie_word_embeddings=all(tensor.name != "output.weight" for tensor in file.tensors),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


@torch.no_grad()
def random_model(config: LlamaConfig):
    with torch.device("meta"):  # skips the library's own random numbers, which take minutes
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.tie_weights()
    torch.manual_seed(0)
    for weights in model.parameters():
        if weights.ndim == 1:
            weights.fill_(1)
        else:
            limit = (3 / weights.shape[1]) ** 0.5  # keeps the size of the activations
            weights.uniform_(-limit, limit)
    return model


def main(path: str, folder: str) -> None:
    file = gguf.GGUFReader(path)
    if file.fields["general.architecture"].contents() != "llama":
        sys.exit("Only Llama shapes can be exported. Leave OpenVINO out with --peers.")
    tokenizer = tokenizer_of(file)
    tokenizer.save_pretrained(folder)
    random_model(config_of(file, tokenizer)).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
