"""The settings that each peer is tried at, and a record of which was best on this machine."""

import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from llama_source import CACHE

BEST_SETTINGS = CACHE / "best-settings.json"
LLAMA_SERVER = {
    "cpu": [
        "-np 4 -ub 128",
        "-np 16 -ub 128",
        "-np 16 -kvu -ub 512",
        "-np 32 -ub 512",
        "-np 32 -kvu -ub 128",
        "-np 64 -kvu -ub 128",
        "-np 128 -kvu -ub 128",
        "-np 1 -ub 128 sorted",
    ],
    "gpu": [
        "-np 16 -ub 2048 -bs -cram 0",
        "-np 16 -ub 2048 -bs -cram 0 sorted",
        "-np 64 -kvu -ub 2048 -cram 0",
        "-np 128 -kvu -ub 2048 -bs -cram 0",
        "-np 256 -kvu -ub 2048 -bs -cram 0",
    ],
    "embed": [
        "-np 4 -ub 512",
        "-np 16 -kvu -ub 512",
        "-np 64 -kvu -ub 2048",
        "-np 4 -ub 256 -b 256",
    ],
}
# Under the f32 hint OpenVINO multiplies 8-bit integers. Its default is BF16, where the CPU has it.
_INTEGER_PRODUCTS = "INFERENCE_PRECISION_HINT=f32 DYNAMIC_QUANTIZATION_GROUP_SIZE=128"
OPENVINO = [
    f"{_INTEGER_PRODUCTS} KV_CACHE_PRECISION=f16",
    f"{_INTEGER_PRODUCTS} KV_CACHE_PRECISION=u8",
    "INFERENCE_PRECISION_HINT=bf16 KV_CACHE_PRECISION=bf16",
]
SENTENCE_TRANSFORMERS = [
    "dtype=bfloat16 batch=32",
    "dtype=bfloat16 batch=64",
    "dtype=float32 batch=16",
    "dtype=float32 batch=32",
]


def machine() -> str:
    """Virtual machines give several generations one name, so the model's numbers count too."""
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    wanted = ("model name", "cpu family", "model", "CPU part")
    cpu = " ".join(value.strip() for key, _, value in pairs if key.strip() in wanted)
    return f"{platform.machine()} {cpu}, {len(os.sched_getaffinity(0))} cores"


def _record() -> dict:
    return json.loads(BEST_SETTINGS.read_text()) if BEST_SETTINGS.exists() else {}


def remembered(case: str) -> str | None:
    return _record().get(machine(), {}).get(case)


def fastest(case: str, settings: list[str], rate_at: Callable[[str], float]) -> str:
    rates = {}
    for setting in settings:
        rates[setting] = rate_at(setting)
        print(f"  {case}: {setting}: {rates[setting]:.2f} rows/s", file=sys.stderr)
    return max(rates, key=rates.get)


def remember(case: str, best: str) -> None:
    record = _record()
    record.setdefault(machine(), {})[case] = best
    BEST_SETTINGS.parent.mkdir(parents=True, exist_ok=True)
    BEST_SETTINGS.write_text(json.dumps(record, indent=1))
