"""One operation as a real ggml graph, computed by our kernels on ggml's threads."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Format

from batchllm.engine.kernels.structs import Tensor
from batchllm.engine.llama import library
from batchllm.engine.llama.graph import operation
from batchllm.engine.llama.library import ggml
from batchllm.engine.llama.takeover import Takeover
from batchllm.instructions import INSTRUCTION_SETS
from batchllm.planning.cpu import read_cpu
from batchllm.sizing import KernelChoice
from batchllm.workers.kernel_cache import kernel_code

RUNNABLE = [name for name in INSTRUCTION_SETS if name in read_cpu().features]
WITH_PRODUCTS = [name for name in RUNNABLE if INSTRUCTION_SETS[name].tile]
needs_products = pytest.mark.skipif(not WITH_PRODUCTS, reason="this CPU has no products of ours")
_FORMATS = {np.float32: Format.F32, np.float16: Format.F16, np.int32: Format.I32}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Graph:
    def __init__(self, instructions, bits=8, threads=1):
        library.start()
        self._context = ggml("ggml_init", c_void_p, _InitParams)(_InitParams(1 << 20, None, True))
        choice = KernelChoice(instructions, bits, bits)
        self.takeover = Takeover(kernel_code(instructions), choice, threads)
        self._threads, self._arrays = threads, []

    def _own(self, array):
        """A copy that starts on a cache line, as ggml's buffers do."""
        spare = np.empty(array.nbytes + 64, np.uint8)
        copy = spare[-spare.ctypes.data % 64 :][: array.nbytes].view(array.dtype)
        copy[:] = array.ravel()
        self._arrays.append(copy)
        return copy

    def tensor(self, array, kind=None, shape=None):
        shape = shape or array.shape
        lengths = [*reversed(shape), 1, 1, 1][:4]
        new = ggml("ggml_new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
        address = new(self._context, _FORMATS[array.dtype.type] if kind is None else kind, *lengths)
        Tensor.from_address(address).data = self._own(array).ctypes.data
        return address

    def weights(self, stored, kind, shape):
        tensor = Tensor.from_address(address := self.tensor(stored, kind, shape))
        wrap = ggml("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
        tensor.buffer = wrap(tensor.data, stored.nbytes)
        ggml("ggml_backend_buffer_set_usage", None, c_void_p, c_int)(tensor.buffer, 1)
        return address

    def node(self, function, *arguments):
        kinds = [c_float if isinstance(each, float) else c_void_p for each in arguments]
        return ggml(function, c_void_p, c_void_p, *kinds)(self._context, *arguments)

    def compute(self, *nodes):
        """Each node's result, or None if our kernels leave it to ggml."""
        graph = ggml("ggml_new_graph", c_void_p, c_void_p)(self._context)
        results = []
        for address in nodes:
            node = Tensor.from_address(address)
            result = self._own(np.full(np.prod(node.ne), 77, np.float32)).reshape(node.ne[::-1])
            node.data = result.ctypes.data
            ggml("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, address)
            self.takeover._look_at(address)
            results.append(result if node.op == operation("CUSTOM") else None)
        device = ggml("ggml_backend_dev_by_type", c_void_p, c_int)(0)
        backend = ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device, None)
        registry = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
        find = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
        set_threads = find(registry, b"ggml_backend_set_n_threads")
        ctypes.CFUNCTYPE(None, c_void_p, c_int)(set_threads)(backend, self._threads)
        assert not ggml("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(backend, graph)
        ggml("ggml_backend_free", None, c_void_p)(backend)
        return results
