"""Start-up, logging and the device list of the installed llama.cpp."""

import ctypes
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp.llama_cpp import _base_path

from batchllm.sizing import Build, Gpu

_POINTER, _TEXT, _SIZE = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
_DEVICE_GPU, _DEVICE_INTEGRATED_GPU, _DEVICE_ACCELERATOR = 1, 2, 3
_LEVEL_DEBUG = 1
_captures: list[list[str]] = []


@cache
def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Bind a ggml function that llama-cpp-python does not."""
    function = next(getattr(library, name) for library in _libraries() if hasattr(library, name))
    function.restype, function.argtypes = result, arguments
    return function


def has_function(name: str) -> bool:
    return any(hasattr(library, name) for library in _libraries())


@cache
def _libraries() -> list[ctypes.CDLL]:
    return [load_shared_library(name, _base_path) for name in ("ggml", "ggml-base")]


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def log(level: int, text: bytes, _: Any) -> None:
    for lines in _captures:
        lines.append(text.decode(errors="replace"))
    if level != _LEVEL_DEBUG:
        with suppress(OSError):
            os.write(2, text)


@cache
def start() -> None:
    llama_cpp.llama_log_set(log, None)
    # A portable build keeps one CPU back end per instruction set beside the library.
    if not ggml("ggml_backend_reg_count", _SIZE)():
        ggml("ggml_backend_load_all_from_path", None, _TEXT)(os.fsencode(_base_path))
    llama_cpp.llama_backend_init()


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """llama.cpp reports buffer sizes and the causes of errors only in its log."""
    _captures.append([])
    try:
        yield _captures[-1]
    finally:
        _captures.pop()


def buffer_sizes(lines: list[str], kinds: str) -> dict[str, int]:
    """Bytes by buffer name, for the kinds of buffer that match a pattern."""
    sizes: dict[str, int] = {}
    pattern = rf"(?<!\S)(\S++) +(?:{kinds}) buffer size = +([\d.]+) MiB"
    for name, mebibytes in re.findall(pattern, "".join(n for n in lines if "buffer size" in n)):
        sizes[name] = sizes.get(name, 0) + int(float(mebibytes) * 2**20)
    return sizes


def gpu_devices() -> dict[str, int]:
    """ggml's handle of each GPU, by name."""
    start()
    count = ggml("ggml_backend_dev_count", _SIZE)()
    handles = [ggml("ggml_backend_dev_get", _POINTER, _SIZE)(index) for index in range(count)]
    return {
        ggml("ggml_backend_dev_name", _TEXT, _POINTER)(handle).decode(): handle
        for handle in handles
        if _device_type(handle) in (_DEVICE_GPU, _DEVICE_INTEGRATED_GPU)
    }


def describe_build(measure_cuda: bool) -> Build:
    gpus = tuple(
        _describe_gpu(name, handle, measure_cuda) for name, handle in gpu_devices().items()
    )
    registry, name = ggml("ggml_backend_reg_get", _POINTER, _SIZE), "ggml_backend_reg_name"
    backends = tuple(
        ggml(name, _TEXT, _POINTER)(registry(index)).decode()
        for index in range(ggml("ggml_backend_reg_count", _SIZE)())
    )
    features = re.findall(r"(\w+) = 1\b", llama_cpp.llama_print_system_info().decode())
    accelerator = ggml("ggml_backend_dev_by_type", _POINTER, ctypes.c_int)(_DEVICE_ACCELERATOR)
    version = llama_cpp.__version__
    return Build(version, backends, frozenset(features), gpus, _cuda_uuids(), bool(accelerator))


def _device_type(handle: int) -> int:
    return int(ggml("ggml_backend_dev_type", ctypes.c_int, _POINTER)(handle))


def _describe_gpu(name: str, handle: int, measure_cuda: bool) -> Gpu:
    free, total = _SIZE(), _SIZE()
    if measure_cuda or not name.startswith("CUDA"):
        ggml("ggml_backend_dev_memory", None, _POINTER, _POINTER, _POINTER)(
            handle, ctypes.byref(free), ctypes.byref(total)
        )
    description = ggml("ggml_backend_dev_description", _TEXT, _POINTER)(handle).decode()
    shares_ram = _device_type(handle) == _DEVICE_INTEGRATED_GPU or name.startswith("MTL")
    return Gpu(name, description, free.value, total.value, shares_ram=shares_ram)


def _cuda_uuids() -> tuple[str, ...] | None:
    """Only the driver knows which cards CUDA_VISIBLE_DEVICES means, and in which order."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        read_uuid = driver.cuDeviceGetUuid_v2
    except (OSError, AttributeError):
        return None
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return None
    found = []
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), index) or read_uuid(raw, device):
            return None
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return tuple(found)
