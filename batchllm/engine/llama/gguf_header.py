"""A GGUF file's keys and tensors, through ggml, as the gguf package takes seconds to open one."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from batchllm.engine.llama.library import ggml

_POINTER, _INDEX, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t, ctypes.c_char_p
_STRING = 8  # GGUF_TYPE_STRING


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


class Tensor(NamedTuple):
    name: str
    format: str
    size: int
    parameters: int


@contextmanager
def _opened(path: str) -> Iterator[int | None]:
    """None if ggml cannot read the file. Loading the model then says why."""
    file = ggml("gguf_init_from_file", _POINTER, _TEXT, _Params)(os.fsencode(path), _Params(True))
    try:
        yield file
    finally:
        ggml("gguf_free", None, _POINTER)(file)


def read_keys(path: str) -> dict[str, str | None]:
    """Every key, with its value if that is text."""
    key_of = ggml("gguf_get_key", _TEXT, _POINTER, _INDEX)
    type_of = ggml("gguf_get_kv_type", ctypes.c_int, _POINTER, _INDEX)
    text_of = ggml("gguf_get_val_str", _TEXT, _POINTER, _INDEX)
    keys: dict[str, str | None] = {}
    with _opened(path) as file:
        for at in range(ggml("gguf_get_n_kv", _INDEX, _POINTER)(file) if file else 0):
            text = (
                text_of(file, at).decode(errors="replace") if type_of(file, at) == _STRING else None
            )
            keys[key_of(file, at).decode(errors="replace")] = text
    return keys


def read_tensors(path: str) -> list[Tensor]:
    name_of = ggml("gguf_get_tensor_name", _TEXT, _POINTER, _INDEX)
    size_of = ggml("gguf_get_tensor_size", _SIZE, _POINTER, _INDEX)
    type_of = ggml("gguf_get_tensor_type", ctypes.c_int, _POINTER, _INDEX)
    type_name = ggml("ggml_type_name", _TEXT, ctypes.c_int)
    block_size = ggml("ggml_type_size", _SIZE, ctypes.c_int)
    block_length = ggml("ggml_blck_size", _INDEX, ctypes.c_int)
    found = []
    with _opened(path) as file:
        for at in range(ggml("gguf_get_n_tensors", _INDEX, _POINTER)(file) if file else 0):
            kind, size = type_of(file, at), size_of(file, at)
            parameters = size // block_size(kind) * block_length(kind)
            found.append(
                Tensor(name_of(file, at).decode(), type_name(kind).decode(), size, parameters)
            )
    return found
