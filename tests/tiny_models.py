"""Tiny GGUF models for real llama.cpp: random ones of several architectures, and scripted ones."""

from itertools import pairwise

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
CONTROL = ["<s>", "<|im_start|>", "<|im_end|>"]
WORDS = ["ab", "abc", "EN", "END!"]
MARKERS = ["<think>", "</think>"]
PIECES = [bytes([byte]) for byte in range(256)] + [t.encode() for t in CONTROL + WORDS + MARKERS]
TOKEN = {piece: index for index, piece in enumerate(PIECES)}
BOS, END = TOKEN[b"<s>"], TOKEN[b"<|im_end|>"]
HEADS, EXPERTS = 2, 4
STATE = 128  # the size of a delta net's heads
_FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")


def _writer(path, architecture, width, layers, context, template, add_bos, more=(), added=()):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(
        [bytes_to_unicode()[byte] for byte in range(256)]
        + CONTROL
        + WORDS
        + MARKERS
        + [*more, *added]
    )
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.NORMAL] * 256
        + [kinds.CONTROL] * len(CONTROL)
        + [kinds.NORMAL] * len(WORDS)
        + [kinds.USER_DEFINED] * len(MARKERS)
        + [kinds.CONTROL if text.startswith("<") else kinds.NORMAL for text in more]
        + [kinds.USER_DEFINED] * len(added)
    )
    writer.add_token_merges(["a b", "ab c"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)
    return writer


def _finish(writer, tensors, path):
    for name, data in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _layer_shapes(architecture, layer, width):
    square, head = (width, width), (width // HEADS,)
    if architecture == "mamba":
        inner = 2 * width
        weights = {
            "attn_norm": (width,),
            "ssm_in": (2 * inner, width),
            "ssm_conv1d": (inner, 4),
            "ssm_x": (4 + 2 * 16, inner),
            "ssm_dt": (inner, 4),
            "ssm_out": (width, inner),
        }
        others = {"ssm_conv1d.bias": (inner,), "ssm_dt.bias": (inner,), "ssm_d": (inner,)}
        return (
            {f"{name}.weight": s for name, s in weights.items()} | others | {"ssm_a": (inner, 16)}
        )
    shapes = dict.fromkeys(_FEED_FORWARD, square)
    if architecture == "qwen35":
        return _qwen35_shapes(shapes, layer, width)
    shapes |= dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    if architecture == "lfm2" and layer == 0:
        shapes |= {"shortconv.conv": (width, 3), "shortconv.in_proj": (3 * width, width)}
        shapes |= {"shortconv.out_proj": square}
    else:
        shapes |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), square)
        if architecture != "llama":
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), head)
    if architecture == "qwen3moe":
        shapes = {name: s for name, s in shapes.items() if name not in _FEED_FORWARD}
        shapes |= {f"{name}_exps": (EXPERTS, *square) for name in _FEED_FORWARD}
        shapes["ffn_gate_inp"] = (EXPERTS, width)
    if architecture == "gemma3":
        shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _qwen35_shapes(shapes, layer, width):
    shapes = shapes | dict.fromkeys(("attn_norm", "post_attention_norm"), (width,))
    others = {}
    if layer % 2:
        shapes |= dict.fromkeys(("attn_k", "attn_v", "attn_output"), (width, width))
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (width // HEADS,))
        shapes["attn_q"] = (2 * width, width)
    else:  # two heads of values share one of keys
        shapes |= {"attn_qkv": (4 * STATE, width), "ssm_conv1d": (4 * STATE, 4)}
        shapes |= {"attn_gate": (2 * STATE, width), "ssm_out": (width, 2 * STATE)}
        shapes |= {"ssm_alpha": (2, width), "ssm_beta": (2, width), "ssm_norm": (STATE,)}
        others = {"ssm_a": (2,), "ssm_dt.bias": (2,)}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | others


def random_model(
    path,
    architecture="llama",
    *,
    seed=0,
    context=512,
    template=CHAT_TEMPLATE,
    add_bos=False,
    width=64,
    pooling=None,
    split=False,
    control=(),
    added=(),
    change=lambda writer: None,
):
    """llama, mamba (recurrent), lfm2 or qwen35 (hybrid), gemma3 (sliding window) or qwen3moe.

    It writes only letters.
    """
    layers = {"gemma3": 6, "qwen35": 4}.get(architecture, 2)
    writer = _writer(path, architecture, width, layers, context, template, add_bos, control, added)
    size = len(PIECES) + len(control) + len(added)
    writer.split_max_tensors = 8 if split else 0
    if architecture == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * width)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
    else:
        writer.add_feed_forward_length(width)
        writer.add_head_count(HEADS)
        writer.add_head_count_kv([0, HEADS] if architecture == "lfm2" else HEADS)
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
    if architecture == "gemma3":
        writer.add_sliding_window(24)
    if architecture == "qwen3moe":
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(width)
    if architecture == "qwen35":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_group_count(1)
        writer.add_ssm_time_step_rank(2)
        writer.add_ssm_inner_size(2 * STATE)
        writer.add_uint32("qwen35.full_attention_interval", 2)
        writer.add_rope_dimension_sections([width // HEADS // 4] * 2 + [0, 0])
    if pooling:
        writer.add_pooling_type(pooling)

    chance = np.random.default_rng(seed)
    output = np.zeros((size, width))
    output[ord("a") : ord("z") + 1] = chance.normal(size=(26, width))
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    tensors = {
        "token_embd.weight": chance.normal(size=(size, width)),
        f"{last_norm}.weight": np.ones(width),
        "output.weight": output,
    }
    for layer in range(layers):
        for name, shape in _layer_shapes(architecture, layer, width).items():
            values = chance.normal(size=shape) * 1.5 / np.sqrt(shape[-1])
            values = np.ones(shape) if "norm" in name else values
            tensors[f"blk.{layer}.{name}"] = -np.abs(values) / 8 if name == "ssm_a" else values
    change(writer)
    return _finish(writer, tensors, path)


def scripted_model(path, *scripts, template=CHAT_TEMPLATE):
    """In each script, a token is followed by the next, and the last by the end token."""
    width = 320
    pieces = list(dict.fromkeys([*PIECES, *(piece for script in scripts for piece in script)]))
    more = [piece.decode() for piece in pieces[len(PIECES) :]]
    writer = _writer(path, "llama", width, 1, 512, template, False, more)
    writer.add_feed_forward_length(width)
    writer.add_head_count(5)
    output = np.zeros((len(pieces), width))
    output[END] = 0.5
    for script in scripts:
        for before, after in pairwise(map(pieces.index, script)):
            output[after, before] = 1
    tensors = {
        "token_embd.weight": np.eye(len(pieces), width),
        "output_norm.weight": np.ones(width),
        "output.weight": output,
    }
    tensors |= {
        f"blk.0.{name}": np.zeros(s) for name, s in _layer_shapes("llama", 0, width).items()
    }
    return _finish(writer, tensors, path)


def projector(path, width=64):
    """Gemma 4's simplest kind: an image is 70 to 1,120 tokens, which all attend to each other."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_string("clip.vision.projector_type", "gemma4uv")
    writer.add_vision_embedding_length(width)
    writer.add_vision_projection_dim(width)
    writer.add_vision_feed_forward_length(width)
    writer.add_vision_block_count(0)
    writer.add_vision_head_count(1)
    writer.add_vision_image_size(224)
    writer.add_vision_patch_size(2)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean([0.0] * 3)
    writer.add_vision_image_std([1.0] * 3)
    chance, patch = np.random.default_rng(2), 3 * 6 * 6
    tensors = {
        "v.patch_embd.weight": chance.normal(size=(width, patch)),
        "v.patch_embd.bias": chance.normal(size=width),
        "v.position_embd.weight": chance.normal(size=(2, 1200, width)) / 8,
        "mm.input_projection.weight": chance.normal(size=(width, width)) / 8,
    }
    for number, size in enumerate((patch, width, width), 1):
        tensors[f"v.patch_norm.{number}.weight"] = np.ones(size)
        tensors[f"v.patch_norm.{number}.bias"] = np.zeros(size)
    return _finish(writer, tensors, path)


def lora_adapter(path, width=64):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    chance = np.random.default_rng(1)
    shapes = {"a": (4, width), "b": (width, 4)}
    tensors = {f"blk.1.ffn_down.weight.lora_{n}": chance.normal(size=s) for n, s in shapes.items()}
    return _finish(writer, tensors, path)
