"""A model's KV cache, and the calls that compute a batch."""

import ctypes
import math
from contextlib import nullcontext
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from batchllm.engine.llama import library
from batchllm.engine.llama.model import Model, load_failure
from batchllm.engine.llama.pooling import POOLING_TYPES, check_embedder
from batchllm.engine.llama.takeover import Takeover
from batchllm.engine.llama.vision import Picture, Projector
from batchllm.engine.sequence import Run, Sequence
from batchllm.errors import ModelError
from batchllm.sizing import WorkerPlan

Floats = NDArray[np.float32]
_NO_KV_SLOT = 1


class CacheFullError(Exception):
    """llama.cpp found no room in the KV cache for a batch."""


class Context:
    def __init__(
        self,
        model: Model,
        plan: WorkerPlan,
        embed: bool = False,
        projector: Projector | None = None,
        takeover: Takeover | None = None,
        pooling: str | None = None,
    ) -> None:
        if model.architecture == "t5":
            raise ModelError(
                f"{model.path} has an encoder and a decoder. Use a decoder-only model."
            )
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(plan.kv_tokens, embed * (plan.batch_tokens + plan.slots))
        # With pooling, llama.cpp aborts unless the batch divides evenly among the slots.
        divisor = plan.slots if embed else 1
        params.n_batch = params.n_ubatch = math.ceil(plan.batch_tokens / divisor) * divisor
        params.n_seq_max = plan.sequence_ids(model.window)
        params.n_outputs_max = 0 if embed else params.n_seq_max
        # With everything on a GPU, more of llama.cpp's threads would only spin.
        threads = plan.threads if "CPU" in model.layer_devices() or plan.experts_in_ram else 1
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{plan.kv_type.upper()}")
        params.embeddings, params.pooling_type = embed, POOLING_TYPES[pooling]
        params.kv_unified = True  # sequences can share cells only in a unified cache
        params.swa_full = plan.max_shared is None
        params.no_perf = True
        if takeover:
            takeover.attach(params)
        with library.captured_log() as self.log:
            self.handle: Any = llama_cpp.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise load_failure(f"{model.path} with kv_type {plan.kv_type}", self.log)
        self._model, self._embed, self._projector = model, embed, projector
        self._takeover, self._pooled_width = takeover, model.pooled_width(pooling)
        self._memory = llama_cpp.llama_get_memory(self.handle)
        self._check_task(pooling)

        self._tokens, self._positions = np.zeros((2, plan.batch_tokens), np.int32)
        self._wanted = np.zeros(plan.batch_tokens, np.int8)
        self._ones = np.ones(plan.batch_tokens, np.int32)
        self._slot_ids = np.arange(plan.slots, dtype=np.int32)
        self._slot_pointers = np.zeros(plan.batch_tokens, np.uintp)
        self._batch = llama_cpp.llama_batch()
        arrays: dict[str, Any] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._ones,
            "seq_id": self._slot_pointers,
            "logits": self._wanted,
        }
        for name, array in arrays.items():
            setattr(self._batch, name, array.ctypes.data_as(type(getattr(self._batch, name))))

    def _check_task(self, pooling: str | None) -> None:
        path = self._model.path
        if self._embed and not pooling:
            check_embedder(self._model, llama_cpp.llama_pooling_type(self.handle))
        generates = self._memory and not llama_cpp.llama_model_has_encoder(self._model.handle)
        if not self._embed and not generates:
            raise ModelError(
                f"{path} is not a decoder-only model, so it cannot generate text here. "
                "If it is an embedding model, set `task: embed`, or for a reranker `task: rerank`."
            )

    def set_lora(self, adapter: Any) -> None:
        adapters: Any = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
        llama_cpp.llama_set_adapters_lora(self.handle, adapters, 1, (ctypes.c_float * 1)(1.0))

    def set_threads(self, threads: int) -> None:
        llama_cpp.llama_set_n_threads(self.handle, threads, threads)
        if self._takeover:
            self._takeover.set_threads(threads)

    def warm_up(self) -> None:
        """Page the weights in and start the back end, lest a row be blamed for a fault there."""
        sequence = Sequence([0, 0], 2, slot=0)
        with self._takeover.packing_everything() if self._takeover else nullcontext():
            self.compute(batch := [Run(sequence, 0, 2)])
        self.outputs(batch)
        self.keep(sequence, 0)

    def copy(self, donor: Sequence, slot: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, donor.slot, slot, 0, _position(donor, length))

    def keep(self, sequence: Sequence, length: int) -> None:
        start = _position(sequence, length)
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence.slot, start, -1):
            raise RuntimeError("llama.cpp cannot rewind this model's cache")

    def compute(self, batch: list[Run]) -> None:
        """On a GPU, this returns while the card is still at work."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        for run in batch:
            sequence, start, end = run
            first = _position(sequence, start) if sequence.blocks else start
            if sequence.tokens[start] < 0:
                assert self._projector
                picture = next(block.content for block in sequence.blocks if block.start == start)
                _check(self._projector.compute(picture, self.handle, sequence.slot, first))
                continue
            tokens += sequence.tokens[start:end]
            positions += range(first, first + end - start)
            slots += [sequence.slot] * (end - start)
            if run.has_output:
                wanted.append(len(tokens) - 1)
        if count := len(tokens):
            self._batch.n_tokens = count
            self._tokens[:count], self._positions[:count] = tokens, positions
            self._slot_pointers[:count] = self._slot_ids.ctypes.data + 4 * np.array(slots)
            self._wanted[:count] = self._embed
            self._wanted[wanted] = True
            _check(llama_cpp.llama_decode(self.handle, self._batch))

    def outputs(self, runs: list[Run]) -> list[Floats]:
        """Wait for the batch's runs that have an output. It is valid until the next batch."""
        if self._embed:
            return [self._embedding(run.sequence.slot) for run in runs]
        return list(self._logits(len(runs)))

    def _logits(self, rows: int) -> Floats:
        vocabulary = self._model.vocabulary
        if not rows:
            return np.empty((0, vocabulary.size), np.float32)
        pointer: Any = llama_cpp.llama_get_logits(self.handle)
        logits: Floats = np.ctypeslib.as_array(pointer, (rows, vocabulary.size))
        if vocabulary.suppressed:
            logits[:, vocabulary.suppressed] = -np.inf
        return logits

    def _embedding(self, slot: int) -> Floats:
        pointer: Any = llama_cpp.llama_get_embeddings_seq(self.handle, slot)
        return np.ctypeslib.as_array(pointer, (self._pooled_width,))

    def close(self) -> None:
        llama_cpp.llama_free(self.handle)


def _position(sequence: Sequence, index: int) -> int:
    """Under M-RoPE an image takes fewer positions than cells."""
    return index - sum(
        block.content.cells - block.content.positions
        for block in sequence.blocks
        if block.end <= index and isinstance(block.content, Picture)
    )


def _check(status: int) -> None:
    if status == _NO_KV_SLOT:
        raise CacheFullError
    if status:
        raise RuntimeError(f"llama_decode returned {status}")
