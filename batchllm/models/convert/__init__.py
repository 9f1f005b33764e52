"""Safetensors to GGUF, for the few kinds of model checked against llama.cpp's own converter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from batchllm.models.convert.bert import Bert
from batchllm.models.convert.checkpoint import Architecture, Checkpoint, Tensor, UncheckedError
from batchllm.models.convert.llama import Llama

_ARCHITECTURES: dict[str, type[Architecture]] = {"LlamaForCausalLM": Llama, "BertModel": Bert}


def describe(folder: Path) -> tuple[Architecture, gguf.GGUFWriter]:
    """Everything but the weights. Raises UncheckedError for what has not been checked."""
    try:
        checkpoint = Checkpoint(folder)
        name = (checkpoint.config.get("architectures") or ["unnamed"])[0]
        if name not in _ARCHITECTURES:
            raise UncheckedError(f"the architecture {name}")
        checkpoint.expect(quantization_config=None)
        architecture = _ARCHITECTURES[name](checkpoint)
        writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture.kind])
        architecture.add_metadata(writer)
    except KeyError as error:
        raise UncheckedError(f"a model with no {error} setting") from error
    return architecture, writer


def convert(folder: Path, target: Path) -> None:
    architecture, writer = describe(folder)
    tensors = list(_named_tensors(architecture))
    for name, tensor in tensors:
        kind = gguf.GGMLQuantizationType["F32" if _needs_f32(name, tensor) else tensor.kind]
        size = tensor.data.size * gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor_info(name, tensor.data.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file(target)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    # One tensor at a time, so that memory stays flat.
    for name, tensor in tensors:
        data = _as_f32(tensor) if _needs_f32(name, tensor) else tensor.data
        writer.write_tensor_data(np.ascontiguousarray(architecture.arranged(name, data)))
    writer.close()


def _named_tensors(architecture: Architecture) -> Iterator[tuple[str, Tensor]]:
    checkpoint = architecture.checkpoint
    names = gguf.get_tensor_name_map(architecture.kind, checkpoint.config["num_hidden_layers"])
    for original, tensor in checkpoint.tensors():
        if not original.endswith(architecture.unused):
            if not (name := names.get_name(original, try_suffixes=(".weight", ".bias"))):
                raise UncheckedError(f"the tensor {original}")
            if tensor.kind not in ("F32", "F16", "BF16"):
                raise UncheckedError(f"weights of type {tensor.kind}")
            yield name, tensor


def _needs_f32(name: str, tensor: Tensor) -> bool:
    """llama.cpp adds and scales with F32 tensors only."""
    return tensor.data.ndim == 1 or name.startswith(("position_embd", "token_types"))


def _as_f32(tensor: Tensor) -> NDArray[Any]:
    if tensor.kind == "BF16":
        return (tensor.data.astype(np.uint32) << 16).view(np.float32)
    return tensor.data.astype(np.float32)
