"""A worker's copy of the weights, packed for our products."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from batchllm.engine.kernels.buffers import aligned
from batchllm.engine.kernels.object_code import Loaded
from batchllm.engine.kernels.structs import GROUPS, ROTATION, Matrix, Tensor
from batchllm.engine.llama.graph import is_plain_weights, to_float, traits
from batchllm.instructions import INSTRUCTION_SETS
from batchllm.sizing import ALWAYS_16_BITS, MIB, KernelChoice

_MANY_THREADS = 16  # servers with more have more memory channels too
_SLAB = 64 * MIB  # NumPy asks for huge pages only for large arrays


class PackedWeights:
    def __init__(self, code: Loaded, choice: KernelChoice, threads: int) -> None:
        self._code, self._choice, self._threads = code, choice, threads
        self._panel = INSTRUCTION_SETS[choice.instructions].panel
        self._matrices: dict[int, Matrix | None] = {}  # by the tensor's address
        self._slabs: list[NDArray[np.uint8]] = []
        self._free = range(0)
        self._pool = ThreadPoolExecutor(threads)

    def matrix(self, address: int) -> Matrix | None:
        """Packs a tensor when it is first asked for. None if it is left to ggml."""
        if address in self._matrices:
            return self._matrices[address]
        weights = Tensor.from_address(address)
        if not is_plain_weights(weights):
            return None  # and the next graph may have another tensor at this address
        suits = weights.ne[0] % ROTATION == 0 and weights.ne[3] == 1 and to_float(weights.type)
        self._matrices[address] = self._pack(weights) if suits else None
        return self._matrices[address]

    def _pack(self, weights: Tensor) -> Matrix:
        width, rows, experts, _ = weights.ne
        bits = self._choice.bits if traits(weights.type).is_quantized else self._choice.float_bits
        if ALWAYS_16_BITS.encode() in bytes(weights.name):
            bits = 16
        group = next(size for size in GROUPS if width % size == 0)
        panels = -(-rows // self._panel)
        size = experts * panels * self._panel * (width * bits // 8 + 4 * width // group)
        matrix = Matrix(self._allocate(size), experts, panels, rows, width, group, bits)
        # A small batch waits for memory, and the more so if many threads read a larger copy.
        extra_bytes = width * bits / 8 / weights.nb[1] - 1
        matrix.min_inputs = max(experts, int(extra_bytes * min(self._threads, _MANY_THREADS)))
        widen, remaining = to_float(weights.type), iter(range(experts * panels))

        def work(_thread: int) -> None:
            floats = np.zeros((self._panel, width), np.float32)
            target = floats.ctypes.data
            for panel in remaining:
                expert, first = divmod(panel * self._panel, panels * self._panel)
                source = weights.data + expert * weights.nb[2] + first * weights.nb[1]
                widen(source, target, min(self._panel, rows - first) * width)
                self._code.pack_panel(ctypes.addressof(matrix), panel, target)

        list(self._pool.map(work, range(self._threads)))
        return matrix

    def _allocate(self, size: int) -> int:
        if size > len(self._free):
            self._slabs.append(slab := np.empty(max(_SLAB, size + 64), np.uint8))
            self._free = range(aligned(slab), slab.ctypes.data + len(slab))
        address, self._free = self._free.start, self._free[size:]
        return address
