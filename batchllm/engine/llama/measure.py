"""Ask llama.cpp how much memory a model needs, without allocating it.

That works for every architecture, and a formula does not.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import dropwhile

import llama_cpp

from batchllm.engine.llama import library
from batchllm.engine.llama.context import Context
from batchllm.engine.llama.gguf_header import read_tensors
from batchllm.engine.llama.model import Model
from batchllm.errors import ModelError
from batchllm.sizing import (
    ALWAYS_16_BITS,
    EXPERT_TENSORS,
    FLOAT_FORMATS,
    MASK_BYTES,
    MIB,
    ModelNeeds,
    WorkerPlan,
    private_memory,
)

_CELLS, _SLOTS, _BATCH = 8192, 64, 512


def unallocated(path: str, gpu: str | None) -> Model:
    return Model(
        path,
        [gpu] if gpu else [],
        [1 << 20] if gpu else [],
        no_alloc=True,
        load_mode=llama_cpp.LLAMA_LOAD_MODE_NONE,
    )


def measure(
    model: Model, parts: list[str], embed: bool, kv_type: str, pooling: str | None = None
) -> ModelNeeds:
    def context_log(cells: int, slots: int) -> list[str]:
        plan = WorkerPlan(1, slots, cells, _BATCH, kv_type)
        with closing(Context(model, plan, embed, pooling=pooling)) as context:
            return context.log

    def cache(log: Iterable[str]) -> int:
        # Unallocated buffers are logged as empty, but each cache also logs its own size.
        sizes = re.findall(r"[:,] size = +([\d.]+) MiB", "".join(log))
        return int(sum(map(float, sizes)) * MIB)

    def window_cache(log: list[str]) -> int:
        return cache(dropwhile(lambda line: " SWA KV cache" not in line, log))

    def compute(log: list[str]) -> int:
        return max(library.buffer_sizes(log, "compute").values(), default=0)

    base, longer = context_log(_CELLS, 1), context_log(2 * _CELLS, 1)
    kv_per_token = (cache(longer) - cache(base)) // _CELLS
    mask_bytes = max(MASK_BYTES, (compute(longer) - compute(base)) / _CELLS / _BATCH)
    state_per_slot = compute_per_slot = 0
    if cache(base) - kv_per_token * _CELLS > _CELLS:
        wider = context_log(_CELLS, _SLOTS)
        state_per_slot = (cache(wider) - cache(base)) // (_SLOTS - 1)
        compute_per_slot = max(0, compute(wider) - compute(base)) // (_SLOTS - 1)
    activations = compute(base) / _BATCH - mask_bytes * _CELLS * bool(kv_per_token)

    unused = set(re.findall(r"has unused tensor (\S+)", "".join(model.log)))  # as of draft layers
    tensors = [t for part in parts for t in read_tensors(part) if t.name not in unused]
    count = len(model.layer_devices())
    layers, input_layer = _by_layer({t.name: t.size for t in tensors}, count, embed)
    parameters, input_parameters = _by_layer({t.name: t.parameters for t in tensors}, count, embed)
    experts = {t.name: t.size for t in tensors if re.search(EXPERT_TENSORS, t.name)}
    formats: Counter[str] = Counter()
    for tensor in tensors:
        formats[tensor.format] += tensor.parameters
    file_size = sum(tensor.size for tensor in tensors)
    return ModelNeeds(
        weight_format=formats.most_common(1)[0][0].upper(),
        layers=layers,
        input_layer=input_layer,
        layer_parameters=parameters,
        input_parameters=input_parameters,
        file_size=file_size,
        parameters=llama_cpp.llama_model_n_params(model.handle),
        kv_per_token=kv_per_token,
        context_tokens=model.context_tokens,
        window=llama_cpp.llama_model_n_swa(model.handle),
        window_kv_per_token=(window_cache(longer) - window_cache(base)) // _CELLS,
        state_per_slot=state_per_slot,
        compute_per_token=max(0, int(activations)),
        compute_per_slot=compute_per_slot,
        mask_bytes=mask_bytes,
        architecture=model.architecture,
        experts=_by_layer(experts, count, embed)[0] if experts else (),
        output_per_slot=4 * (model.embedding_width if embed else model.vocabulary.size),
        embedding_width=model.pooled_width(pooling) if embed else 0,
        process=private_memory(),  # a worker has the same imports and vocabulary
        repacked=_repacked(model, file_size),
    )


def with_matrices(needs: ModelNeeds, paths: list[str]) -> ModelNeeds:
    """Count the weights that get multiplied. Embedding tables are only looked up, unless tied."""
    tensors = [tensor for path in paths for tensor in read_tensors(path)]
    is_tied = not needs.embedding_width and all(t.name != "output.weight" for t in tensors)
    multiplied = [
        t for t in tensors if "_embd" not in t.name or (is_tied and t.name == "token_embd.weight")
    ]
    multiplied += [t for t in tensors if ALWAYS_16_BITS in t.name]  # twice the room
    floats = sum(t.parameters for t in multiplied if t.format.upper() in FLOAT_FORMATS)
    quantized = sum(t.parameters for t in multiplied) - floats
    return replace(needs, quantized_weights=quantized, float_weights=floats)


def _by_layer(sizes: dict[str, int], count: int, embed: bool) -> tuple[tuple[int, ...], int]:
    """Sums for the repeating layers and the output layer, and the sum of the rest."""
    layers = [0] * count
    for name, size in sizes.items():
        if block := re.match(r"blk\.(\d+)\.", name):
            layers[int(block[1])] += size
    rest = sum(sizes.values()) - sum(layers) - sizes.get("output.weight", 0)
    tied = 0 if embed else sizes.get("token_embd.weight", 0)
    layers[-1] = sizes.get("output.weight", tied)
    return tuple(layers), rest


def _repacked(model: Model, file_size: int) -> int:
    """An unallocated model names its buffers but gives their size as 0, so start a real load."""
    if model.devices or set(library.buffer_sizes(model.log, "model")) <= {"CPU"}:
        return 0
    with library.captured_log() as log, suppress(ModelError, MemoryError):
        Model(model.path, on_progress=lambda _: False, load_mode=llama_cpp.LLAMA_LOAD_MODE_NONE)
    sizes = library.buffer_sizes(log, "model")
    return sum(size for name, size in sizes.items() if name != "CPU") if sizes else file_size
