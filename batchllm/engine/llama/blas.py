"""Hands a CPU worker's products and attention to NumPy's BLAS, where that beats ggml's kernels.

llama.cpp shows each node of its graph to a callback before computing it, and the node can be
turned into a custom operation there.
"""

from typing import Any

import llama_cpp

from batchllm.engine.llama import library
from batchllm.engine.llama.attention_race import AttentionRace
from batchllm.engine.llama.custom import abort
from batchllm.engine.llama.graph import Tensor, operation
from batchllm.engine.llama.products import Products


class Blas:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.worth_a_look = True  # the callback is quicker for a batch that is known to be small
        self._products, self._attention = Products(), AttentionRace()
        self._product = operation("MUL_MAT")
        self._maybe_attention = (operation("FLASH_ATTN_EXT"), operation("CUSTOM"))
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._look_at)

    def _look_at(self, address: int, ask: bool, _user_data: Any) -> bool:
        """Answering True when asked has the graph computed up to here, and brings a second call."""
        try:
            if not ask:
                self._attention.computed()
                return True  # False would cancel the batch
            if not self.worth_a_look:
                return False
            node = Tensor.from_address(address)
            if node.op == self._product:
                self._products.consider(node, self.threads)
            elif node.op in self._maybe_attention:
                self._attention.consider(node, self.threads)
            return self._attention.needs_single_steps
        except BaseException:
            abort()


def blas_for(threads: int, on_gpu: bool) -> Blas | None:
    """Only ggml's plain CPU back end runs custom operations."""
    return None if on_gpu or library.has_accelerator() else Blas(threads)
