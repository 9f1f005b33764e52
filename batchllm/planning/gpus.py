"""The GPUs that this process can see, and their free memory."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from batchllm.sizing import Build, Gpu

_AMPERE = (8, 0)


def nvidia_cards() -> list[Gpu]:
    """Every card and MIG device, in NVML's order. Empty where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    cards = []
    try:
        for handle in _handles(pynvml):
            free = total = -1
            with suppress(pynvml.NVMLError):  # boards that share the RAM report none
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                free, total = memory.free, memory.total
            name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
            has_bf16 = False
            with suppress(pynvml.NVMLError):
                has_bf16 = pynvml.nvmlDeviceGetCudaComputeCapability(handle) >= _AMPERE
            cards.append(Gpu("", name, free, total, uuid, total < 0, has_bf16))
    finally:
        pynvml.nvmlShutdown()
    return cards


def _handles(nvml: Any) -> Iterator[Any]:
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # a device cgroup hides other jobs' cards
            cards.append(nvml.nvmlDeviceGetHandleByIndex(index))
    yield from cards
    for card in cards:
        with suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with suppress(nvml.NVMLError):
                    yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def visible_gpus(build: Build, cards: list[Gpu], env: Mapping[str, str] = os.environ) -> list[Gpu]:
    """A card that the library cannot use has no `name`."""
    cards = [replace(c, free=sys.maxsize, total=sys.maxsize) if c.shares_ram else c for c in cards]
    cuda = [gpu for gpu in build.gpus if gpu.name.startswith("CUDA")]
    if build.gpus and not (cuda and cards):  # a container may have CUDA and no NVML
        return [gpu for gpu in build.gpus if not gpu.shares_ram] or list(build.gpus)
    # NVML and CUDA number the cards differently, so they are matched by UUID.
    by_uuid = {str(card.uuid)[4:]: card for card in cards}
    if build.cuda_uuids is not None and all(uuid in by_uuid for uuid in build.cuda_uuids):
        visible = [by_uuid[uuid] for uuid in build.cuda_uuids]
    else:
        visible = _named_by(env.get("CUDA_VISIBLE_DEVICES"), cards)
    if not cuda:
        return visible
    # If NVML knows none of CUDA's devices, its cards stay unusable, and the run says so.
    return [replace(card, name=gpu.name) for card, gpu in zip(visible, cuda, strict=False)] or cards


def _named_by(variable: str | None, cards: list[Gpu]) -> list[Gpu]:
    """As CUDA reads the variable: the list ends at the first entry that names nothing."""
    whole = [card for card in cards if not str(card.uuid).startswith("MIG-")]
    if variable is None:
        return whole
    named = []
    for entry in map(str.strip, variable.split(",")):
        if entry.isdigit():
            matches = whole[int(entry) : int(entry) + 1]
        else:
            matches = [card for card in cards if entry and str(card.uuid).startswith(entry)]
        if len(matches) != 1:
            break
        named += matches
    return named
