"""A model's weights and metadata."""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import llama_cpp

from batchllm.engine.llama import library
from batchllm.engine.llama.ollama_blobs import FROM_THE_HUB, is_a_blob
from batchllm.engine.llama.vocabulary import Vocabulary
from batchllm.engine.scheduler import NO_WINDOW
from batchllm.errors import ModelError
from batchllm.sizing import EXPERT_TENSORS

_CHECK_THE_FILE = "Check that the file is complete and that llama.cpp supports this model."


def load_failure(what: str, log: list[str], advice: str = _CHECK_THE_FILE) -> Exception:
    text = "".join(log)
    causes = "; ".join(re.findall(r"^.*\b(?:error|failed)\b.*$", text, re.MULTILINE)[:2])
    if re.search(r"out of memory|(?:failed|unable) to allocate", text, re.IGNORECASE):
        return MemoryError(causes)
    return ModelError(f"llama.cpp cannot load {what} ({causes}). {advice}")


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _overrides_to_ram(layers: Sequence[int]) -> "ctypes.Array[_Override]":
    pattern = rf"^blk\.({'|'.join(map(str, layers))}){EXPERT_TENSORS}"
    ram = library.ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    return (_Override * 2)(_Override(pattern.encode(), ram))  # an empty one ends the list


class Model:
    def __init__(
        self,
        path: str,
        gpus: Sequence[str] = (),
        gpu_layers: Sequence[int] = (),
        on_progress: Callable[[float], bool] = lambda _: True,
        experts_in_ram: Sequence[int] = (),
        **options: Any,
    ) -> None:
        """Load onto the GPUs with these ggml names. `options` are llama_model_params fields."""
        known = library.gpu_devices()
        if missing := [name for name in gpus if name not in known]:
            raise ModelError(f"llama.cpp does not see the GPU {missing[0]}. Run `batchllm doctor`.")
        self.devices = [known[name] for name in gpus]
        self._devices = (ctypes.c_void_p * (len(gpus) + 1))(*self.devices, None)
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(*gpu_layers)
        self._progress = llama_cpp.llama_progress_callback(lambda share, _: on_progress(share))
        params: Any = llama_cpp.llama_model_default_params()
        params.devices = ctypes.cast(self._devices, ctypes.c_void_p)
        params.n_gpu_layers = sum(gpu_layers)
        params.tensor_split = self._split
        params.progress_callback = self._progress
        if experts_in_ram:
            self._overrides = _overrides_to_ram(experts_in_ram)
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
            # A card copies fastest from pinned memory, which a mapped file is not.
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        for name, value in options.items():
            setattr(params, name, value)
        with library.captured_log() as self.log:
            self.handle: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise load_failure(path, self.log, FROM_THE_HUB if is_a_blob(path) else _CHECK_THE_FILE)
        if any("missing pre-tokenizer" in line for line in self.log):
            self.close()
            raise ModelError(
                f"{path} does not name its pre-tokenizer, so llama.cpp would split text into other "
                f"tokens than the model was trained on. {FROM_THE_HUB} Or convert it again."
            )
        self.path = path
        self.context_tokens: int = llama_cpp.llama_model_n_ctx_train(self.handle)
        self.embedding_width: int = llama_cpp.llama_model_n_embd_out(self.handle)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(llama_cpp.llama_model_get_vocab(self.handle))

    @property
    def chat_template(self) -> str | None:
        template = llama_cpp.llama_model_chat_template(self.handle, None)
        return template.decode(errors="replace") if template else None

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture")

    def metadata(self, key: str) -> str:
        """A short value, which is empty if the file lacks it."""
        value = ctypes.create_string_buffer(64)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return value.value.decode()

    def pooled_width(self, pooling: str | None) -> int:
        """A reranker's first output is its score."""
        return 1 if pooling == "rank" else self.embedding_width

    @property
    def rerank_template(self) -> str:
        template = llama_cpp.llama_model_chat_template(self.handle, b"rerank")
        return template.decode(errors="replace") if template else ""

    @property
    def second_text_offset(self) -> int:
        """llama.cpp has no token types, so a converted BERT has other ids for its second text."""
        return int(self.metadata("batchllm.second_text_offset") or 0)

    @cached_property
    def scores_with_a_sigmoid(self) -> bool:
        """As sentence-transformers has it for the original. llama.cpp gives the logit."""
        return self.metadata("batchllm.score_activation") == "sigmoid"

    @property
    def window(self) -> int:
        """The length from which a sequence can no longer go back to an earlier token."""
        if llama_cpp.llama_model_is_recurrent(self.handle):
            return 0
        if llama_cpp.llama_model_is_hybrid(self.handle):
            return 0
        return llama_cpp.llama_model_n_swa(self.handle) or NO_WINDOW

    def layer_devices(self) -> list[str]:
        """Where each layer really is."""
        placed = re.findall(r"layer +(\d+) assigned to device (\w+)", "".join(self.log))
        return list(dict(placed).values())

    def experts_in_ram(self) -> tuple[int, ...]:
        """The layers whose experts really were moved there."""
        moved = rf"blk\.(\d+){EXPERT_TENSORS}.* overridden to (?:CPU|\w+_Host)"
        return tuple(sorted({int(found[1]) for found in re.finditer(moved, "".join(self.log))}))

    def load_lora(self, path: str) -> Any:
        with library.captured_log() as log:
            adapter = llama_cpp.llama_adapter_lora_init(self.handle, os.fsencode(path))
        if not adapter:
            raise load_failure(f"the LoRA adapter {path}", log)
        return adapter

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)


def quantize(source: str, target: str, kind: str, threads: int, widen: bool) -> None:
    """Write a model again in another weight format, such as Q8_0."""
    library.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    params.nthread = threads
    params.allow_requantize = params.pure = widen
    params.max_buf_size = 64 << 20
    with library.captured_log() as log:
        failed = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.pointer(params)
        )
    if failed:
        raise ModelError(
            f"Could not write {source} as {kind} ({log[-1].strip()}). "
            f"Check the free space in {os.path.dirname(target)}, or set BATCHLLM_CACHE."
        )
