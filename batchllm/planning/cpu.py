"""The processor time that this process may use."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchllm.planning.cgroups import cpu_quota, read_value

Core = tuple[int, ...]  # the logical CPUs of one physical core
# The kernel's name for each instruction set that matters for speed, and ggml's.
_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "avx_vnni": "AVX_VNNI",
    "avx512bw": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
}


@dataclass(frozen=True)
class Cpu:
    nodes: tuple[tuple[Core, ...], ...]  # the allowed cores of each NUMA node
    threads: int
    reason: str
    features: frozenset[str] = frozenset()


def read_cpu(
    root: Path = Path("/"), env: Mapping[str, str] = os.environ, allowed: set[int] | None = None
) -> Cpu:
    system = root / "sys/devices/system"
    total = len(_cpu_list(read_value(system / "cpu/online"))) or os.cpu_count() or 1
    if allowed is None:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(total))
    node_of = {
        cpu: node.name
        for node in system.glob("node/node*")
        for cpu in _cpu_list(read_value(node / "cpulist"))
    }
    cores: dict[str, dict[str, list[int]]] = {}
    for cpu in sorted(allowed):
        siblings = read_value(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        cores.setdefault(node_of.get(cpu, ""), {}).setdefault(siblings, []).append(cpu)
    nodes = tuple(tuple(map(tuple, node.values())) for node in cores.values())

    physical = sum(map(len, nodes))
    if not system.exists():  # not Linux
        physical = psutil.cpu_count(logical=False) or physical
    reason = f"the machine has {total} CPUs"
    if len(allowed) < total:
        reason = f"cpuset allows {len(allowed)} of {total} CPUs"
    if physical < len(allowed):
        reason += f", on {physical} physical cores"
    limits = [(physical, reason)]
    if quota := cpu_quota(root):
        limits.append((max(1, int(quota)), f"the cgroup's quota is {quota:g} of {total} CPUs"))
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if env.get(name, "").isdigit():
            limits.append((max(1, int(env[name])), f"{name} allows {env[name]} of {total} CPUs"))
    flags = re.search(
        r"^(?:flags|Features)\s*:(.*)", read_value(root / "proc/cpuinfo"), re.MULTILINE
    )
    features = {
        _FEATURES[flag] for flag in (flags[1].split() if flags else []) if flag in _FEATURES
    }
    return Cpu(nodes, *min(limits, key=lambda limit: limit[0]), frozenset(features))


def _cpu_list(text: str) -> list[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)]
