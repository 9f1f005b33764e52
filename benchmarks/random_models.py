"""Write GGUF files that have a published model's shape, and random weights.

    python benchmarks/random_models.py qwen35-9b --layers 4

Such a file needs no download, and costs the time and memory of the real one. Its answers are
noise, so it says nothing about quality. All shapes use Llama 3's vocabulary and chat format.
"""

import argparse
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from llama_source import CACHE

from batchllm.models.upstream.source import llama_source

TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "<|start_header_id|>{{ message['role'] }}<|end_header_id|>\n\n"
    "{{ message['content'] }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
TEXT_TOKENS = 128_000  # Llama 3's special tokens follow these
FILE_TYPES = {
    "Q4_K": gguf.LlamaFileType.MOSTLY_Q4_K_S,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
}
# Drawing billions of numbers is slow, so matrices are cut from a loop of random blocks. Its length
# is a prime above any matrix's row count, so every row of a matrix starts at a different block.
LOOP_BLOCKS = 524_287
# Flat attention averages the prompt away, and every prompt would get the same answer.
QUERY_GAIN = 2.0
# Attention's output is alike for all tokens. At full strength it sends them to the same experts.
MOE_ATTENTION_GAIN = 0.3


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    hidden: int  # the feed-forward width; with experts, that of each
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope_base: float
    tied: bool = False  # the embeddings also serve as the output matrix
    experts: int = 0
    experts_used: int = 0
    window: int = 0  # the tokens that a sliding-window layer sees
    recurrent_heads: int = 0  # the value heads of a gated delta net layer
    period: int = 1  # so many layers hold one of each kind; the last has full attention
    rope: dict = field(default_factory=dict, hash=False)  # further keys under ARCH.rope


RECURRENT_HEAD_SIZE = 128
RECURRENT_KEY_HEADS = 16
CONVOLUTION_TOKENS = 4
QWEN35_ROPE = {"dimension_count": 64, "dimension_sections": [11, 11, 10, 0]}

# fmt: off
SHAPES: dict[str, Shape] = {
    "llama-8b": Shape(
        "llama", layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, head_size=128,
        vocabulary=128_256, context=131_072, rope_base=5e5,
    ),
    "llama-3b": Shape(
        "llama", layers=28, width=3072, hidden=8192, heads=24, kv_heads=8, head_size=128,
        vocabulary=128_256, context=131_072, rope_base=5e5, tied=True,
    ),
    "qwen35-9b": Shape(
        "qwen35", layers=32, width=4096, hidden=12288, heads=16, kv_heads=4, head_size=256,
        vocabulary=248_320, context=262_144, rope_base=1e7,
        recurrent_heads=32, period=4, rope=QWEN35_ROPE,
    ),
    "qwen35-0.8b": Shape(
        "qwen35", layers=24, width=1024, hidden=3584, heads=8, kv_heads=2, head_size=256,
        vocabulary=248_320, context=262_144, rope_base=1e7, tied=True,
        recurrent_heads=16, period=4, rope=QWEN35_ROPE,
    ),
    "gemma3-12b": Shape(
        "gemma3", layers=48, width=3840, hidden=15360, heads=16, kv_heads=8, head_size=256,
        vocabulary=262_208, context=131_072, rope_base=1e6, tied=True,
        window=1024, period=6, rope={"scaling.type": "linear", "scaling.factor": 8.0},
    ),
    "qwen3moe-30b-a3b": Shape(
        "qwen3moe", layers=48, width=2048, hidden=768, heads=32, kv_heads=4, head_size=128,
        vocabulary=151_936, context=40_960, rope_base=1e6, experts=128, experts_used=8,
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss", layers=24, width=2880, hidden=2880, heads=64, kv_heads=8, head_size=64,
        vocabulary=201_088, context=131_072, rope_base=1.5e5, experts=32, experts_used=4,
        window=128, period=2,
        rope={
            "scaling.type": "yarn", "scaling.factor": 32.0,
            "scaling.original_context_length": 4096,
        },
    ),
}
# fmt: on


@dataclass(frozen=True)
class Matrix:
    """Random weights, which are drawn only as they are written."""

    size: tuple[int, ...]  # the inputs come last
    gain: float = 1.0  # the size of its outputs, for inputs of size 1
    random_rows: int | None = None  # later rows are zero


Tensors = dict[str, Matrix | np.ndarray]


def _attention(shape: Shape) -> Tensors:
    query_width = shape.heads * shape.head_size
    kv_width = shape.kv_heads * shape.head_size
    gate_width = query_width if shape.arch == "qwen35" else 0
    output_gain = MOE_ATTENTION_GAIN if shape.experts else 1.0
    tensors: Tensors = {
        "attn_q.weight": Matrix((query_width + gate_width, shape.width), QUERY_GAIN),
        "attn_k.weight": Matrix((kv_width, shape.width)),
        "attn_v.weight": Matrix((kv_width, shape.width)),
        "attn_output.weight": Matrix((shape.width, query_width), output_gain),
    }
    if shape.arch == "gpt-oss":
        tensors |= _biases(tensors)
        tensors["attn_sinks.weight"] = np.zeros(shape.heads)
    elif shape.arch != "llama":
        tensors["attn_q_norm.weight"] = np.full(shape.head_size, QUERY_GAIN)
        tensors["attn_k_norm.weight"] = np.ones(shape.head_size)
    return tensors


def _delta_net(shape: Shape, random: np.random.Generator) -> Tensors:
    heads = shape.recurrent_heads
    value_width = heads * RECURRENT_HEAD_SIZE
    qkv_width = 2 * RECURRENT_KEY_HEADS * RECURRENT_HEAD_SIZE + value_width
    return {
        "attn_qkv.weight": Matrix((qkv_width, shape.width)),
        "attn_gate.weight": Matrix((value_width, shape.width)),
        "ssm_conv1d.weight": random.normal(scale=0.5, size=(qkv_width, CONVOLUTION_TOKENS)),
        "ssm_alpha.weight": Matrix((heads, shape.width)),
        "ssm_beta.weight": Matrix((heads, shape.width)),
        "ssm_a": -np.logspace(-3, 0, heads),  # the heads remember from one token to a thousand
        "ssm_dt.bias": np.zeros(heads),
        "ssm_norm.weight": np.ones(RECURRENT_HEAD_SIZE),
        "ssm_out.weight": Matrix((shape.width, value_width)),
    }


def _feed_forward(shape: Shape, random: np.random.Generator) -> Tensors:
    suffix, stack = ("_exps", (shape.experts,)) if shape.experts else ("", ())
    tensors: Tensors = {
        f"ffn_gate{suffix}.weight": Matrix((*stack, shape.hidden, shape.width)),
        f"ffn_up{suffix}.weight": Matrix((*stack, shape.hidden, shape.width)),
        f"ffn_down{suffix}.weight": Matrix((*stack, shape.width, shape.hidden)),
    }
    if shape.arch == "gpt-oss":
        tensors |= _biases(tensors)
        tensors["ffn_gate_inp.bias"] = np.zeros(shape.experts)
    if shape.experts:
        router = random.normal(size=(shape.experts, shape.width))
        tensors["ffn_gate_inp.weight"] = router / np.sqrt(shape.width)
    return tensors


def _biases(matrices: Tensors) -> Tensors:
    return {
        name.replace(".weight", ".bias"): np.zeros(matrix.size[:-1])
        for name, matrix in matrices.items()
    }


def _tensors(shape: Shape) -> Tensors:
    random = np.random.default_rng(0)
    norms = {
        "gemma3": ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"],
        "qwen35": ["attn_norm", "post_attention_norm"],
        "gpt-oss": ["attn_norm", "post_attention_norm"],
    }.get(shape.arch, ["attn_norm", "ffn_norm"])
    # Special and padding tokens get a logit of zero. They never win, so no answer ends early.
    output = Matrix((shape.vocabulary, shape.width), random_rows=TEXT_TOKENS)
    tensors: Tensors = {"token_embd.weight": output}
    if not shape.tied:
        # Entries of size 1, so that a token is still itself after the layers have added to it.
        embeddings = Matrix(output.size, gain=shape.width**0.5)
        tensors = {"token_embd.weight": embeddings, "output.weight": output}
    # With all signs equal, tied embeddings would always predict the token that was just read.
    tensors["output_norm.weight"] = np.sign(random.normal(size=shape.width))
    for index in range(shape.layers):
        recurrent = shape.recurrent_heads and (index + 1) % shape.period != 0
        layer = _delta_net(shape, random) if recurrent else _attention(shape)
        layer |= _feed_forward(shape, random)
        layer |= {f"{norm}.weight": np.ones(shape.width) for norm in norms}
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def active_weights(shape: Shape) -> int:
    """How many weights one token is multiplied by, the output matrix included."""
    total = shape.vocabulary * shape.width
    for name, tensor in _tensors(shape).items():
        if name.startswith("blk.") and isinstance(tensor, Matrix):
            copies = shape.experts_used if "_exps" in name else 1
            total += copies * prod(tensor.size[-2:])
    return total


def _format(shape: Shape, name: str, matrix: Matrix, weights: str) -> Format:
    if weights != "F16" and shape.arch == "gpt-oss" and "_exps" in name:
        return Format.MXFP4  # its experts are published in no other format
    block_weights, _ = gguf.GGML_QUANT_SIZES[Format[weights]]
    return Format[weights] if matrix.size[-1] % block_weights == 0 else Format.Q8_0


def _q4_k_blocks(random: np.random.Generator, deviation: float) -> np.ndarray:
    """The gguf package cannot quantize to Q4_K. Each weight here is step * (nibble - 7.5)."""
    layout = [("step", "<f2"), ("offset", "<f2"), ("scales", "u1", 12), ("nibbles", "u1", 128)]
    blocks = np.empty(LOOP_BLOCKS, layout)
    blocks["step"] = deviation / np.arange(16).std()
    blocks["offset"] = 7.5 * blocks["step"]
    blocks["scales"] = [0x01] * 8 + [0x11] * 4  # sixteen packed 6-bit factors, all 1
    blocks["nibbles"] = random.integers(256, size=(LOOP_BLOCKS, 128), dtype=np.uint8)
    return blocks


@cache
def _loop(kind: Format, deviation: float) -> memoryview:
    random = np.random.default_rng(zlib.crc32(f"{kind.name} {deviation}".encode()))
    if kind == Format.Q4_K:
        return memoryview(_q4_k_blocks(random, deviation).tobytes())
    block_weights, _ = gguf.GGML_QUANT_SIZES[kind]
    values = deviation * random.standard_normal((LOOP_BLOCKS, block_weights), np.float32)
    return memoryview(gguf.quantize(values, kind).tobytes())


def _pieces(name: str, matrix: Matrix, kind: Format) -> Iterator[bytes | memoryview]:
    """The bytes of a matrix, in order."""
    loop = _loop(kind, matrix.gain / matrix.size[-1] ** 0.5)
    *stack, row_bytes = gguf.quant_shape_to_byte_shape(matrix.size, kind)
    rows = prod(stack)
    random_rows = matrix.random_rows or rows
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    start = zlib.crc32(name.encode()) % LOOP_BLOCKS * block_bytes
    missing = random_rows * row_bytes
    while missing:
        piece = loop[start : start + missing]
        yield piece
        missing -= len(piece)
        start = 0
    yield bytes((rows - random_rows) * row_bytes)


def _add_shape(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(shape.rope_base)
    for key, value in shape.rope.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else None
        kind = kind or gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.arch}.rope.{key}", value, kind)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.hidden)
    if shape.recurrent_heads:
        writer.add_ssm_conv_kernel(CONVOLUTION_TOKENS)
        writer.add_ssm_state_size(RECURRENT_HEAD_SIZE)
        writer.add_ssm_group_count(RECURRENT_KEY_HEADS)
        writer.add_ssm_time_step_rank(shape.recurrent_heads)
        writer.add_ssm_inner_size(shape.recurrent_heads * RECURRENT_HEAD_SIZE)
        writer.add_uint32(f"{shape.arch}.full_attention_interval", shape.period)


@cache
def _read_vocabulary(path: Path) -> tuple[list, ...]:
    fields = gguf.GGUFReader(path).fields
    keys = ("tokens", "token_type", "merges")
    return tuple(fields[f"tokenizer.ggml.{key}"].contents() for key in keys)


def _add_vocabulary(writer: gguf.GGUFWriter, path: Path, size: int) -> None:
    tokens, token_types, merges = _read_vocabulary(path)
    unused = range(size - len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens + [f"<|unused_{number}|>" for number in unused])
    writer.add_token_types(token_types + [gguf.TokenType.UNUSED.value for _ in unused])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|begin_of_text|>"))
    writer.add_eos_token_id(tokens.index("<|eot_id|>"))
    writer.add_chat_template(TEMPLATE)


def _write(path: Path, shape: Shape, weights: str, vocabulary: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.arch)
    writer.add_file_type(FILE_TYPES[weights])
    _add_shape(writer, shape)
    _add_vocabulary(writer, vocabulary, shape.vocabulary)
    contents = []
    for name, tensor in _tensors(shape).items():
        if isinstance(tensor, Matrix):
            kind = _format(shape, name, tensor, weights)
            size = gguf.quant_shape_to_byte_shape(tensor.size, kind)
            writer.add_tensor_info(name, size, np.dtype(np.uint8), prod(size), kind)
            contents.append(_pieces(name, tensor, kind))
        else:
            values = tensor.astype(np.float32)
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
            contents.append([values.tobytes()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    # The writer would want each tensor whole in memory, which costs a copy of every byte.
    with path.open("ab") as file:
        for pieces in contents:
            writer.write_padding(file, file.tell())
            file.writelines(pieces)
        writer.write_padding(file, file.tell())


def random_gguf(
    name: str, weights: str = "Q4_K", layers: int | None = None, vocabulary: Path | None = None
) -> Path:
    """The file for one of SHAPES, which is written if the cache lacks it.

    `vocabulary` is a copy of llama.cpp's ggml-vocab-llama-bpe.gguf, for a host with no network.
    """
    shape = replace(SHAPES[name], layers=layers or SHAPES[name].layers)
    path = CACHE / f"random-{name}-{shape.layers}-layers-{weights}.gguf"
    if not path.exists():
        vocabulary = vocabulary or llama_source() / "models" / "ggml-vocab-llama-bpe.gguf"
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        try:
            _write(unfinished, shape, weights, vocabulary)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="+", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    add("--weights", choices=FILE_TYPES, default="Q4_K")
    add("--layers", type=int, help="fewer than the published model has")
    add("--vocabulary", type=Path, help="ggml-vocab-llama-bpe.gguf, on a host with no network")
    options = parser.parse_args()
    for name in options.names:
        print(random_gguf(name, options.weights, options.layers, options.vocabulary), flush=True)


if __name__ == "__main__":
    main()
