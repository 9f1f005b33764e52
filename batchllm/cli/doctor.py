"""Check the installation and the machine, and give the fix for each problem."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from batchllm.errors import BatchllmError
from batchllm.job.machine_spec import Resources
from batchllm.layout import cache_folder
from batchllm.models import upstream
from batchllm.planning import machine as facts
from batchllm.planning.machine import Machine
from batchllm.runner.task_groups import survey
from batchllm.sizing import GIB, size_text
from batchllm.workers.child import Child

_LITTLE_RAM, _LITTLE_DISK = GIB, 10 * GIB


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "PROBLEM"]
    topic: str
    text: str


def findings() -> Iterator[Finding]:
    try:
        with (
            tempfile.TemporaryDirectory() as logs,
            Child(Path(logs, "probe.log")) as probe,
        ):
            machine = survey(probe, Resources())
    except BatchllmError as error:
        fix = f"\nReinstall it:\n{facts.reinstall_command(facts.NATIVE_BUILD)}"
        yield Finding("PROBLEM", "build", f"{error}{fix * ('CMAKE_ARGS' not in str(error))}")
    else:
        yield from machine_findings(machine)
    yield _cache()
    yield _converter()
    yield _slurm()


def machine_findings(machine: Machine) -> Iterator[Finding]:
    build, cpu, ram = machine.build, machine.cpu, machine.ram
    text = f"llama-cpp-python {build.version}, back ends: {', '.join(build.backends)}"
    if facts.LLAMA_REQUIREMENT.endswith(f"=={build.version}"):
        yield Finding("ok", "build", text)
    else:
        fix = facts.reinstall_command(facts.CUDA_BUILD if machine.gpus else facts.NATIVE_BUILD)
        yield Finding("PROBLEM", "build", f"{text}. batchllm needs its pinned version:\n{fix}")

    if problem := facts.cpu_problem(machine):
        yield Finding("note" if machine.usable_gpus else "PROBLEM", "instructions", problem)
    elif not machine.usable_gpus and (unused := ", ".join(sorted(cpu.features - build.features))):
        text = f"the build does not use this CPU's {unused}. For a CPU run at full speed:\n"
        yield Finding("note", "instructions", text + facts.reinstall_command(facts.NATIVE_BUILD))
    else:
        yield Finding(
            "ok",
            "instructions",
            ", ".join(sorted(cpu.features & build.features)) or "not known here",
        )

    yield Finding("ok", "CPU", f"{cpu.threads} threads: {cpu.reason}; NUMA nodes: {len(cpu.nodes)}")
    text = f"{size_text(ram.free)} free: {ram.reason}"
    if ram.free < _LITTLE_RAM:
        yield Finding("note", "RAM", f"{text}. Only small models fit; ask for more (sbatch --mem).")
    else:
        yield Finding("ok", "RAM", text)

    if problem := facts.gpu_problem(machine):
        yield Finding("PROBLEM", "GPU", problem)
    elif not machine.gpus:
        yield Finding("ok", "GPU", "none is visible, so jobs run on the CPU")
    for gpu in machine.usable_gpus:
        memory = f"{size_text(gpu.free)} of {size_text(gpu.total)} free"
        memory = "shares the RAM" if gpu.shares_ram else memory
        yield Finding("ok", "GPU", f"{gpu.name}, {gpu.description}: {memory}")


def _cache() -> Finding:
    folder = cache_folder()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    fix = "Point BATCHLLM_CACHE (and HF_HOME) to a writable folder with room."
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding("PROBLEM", "cache", f"{folder} is not writable. {fix}")
    text = f"{folder}, {size_text(free)} free"
    return (
        Finding("ok", "cache", text)
        if free >= _LITTLE_DISK
        else Finding("note", "cache", f"{text}. {fix}")
    )


def _converter() -> Finding:
    if upstream.is_installed():
        return Finding("ok", "convert", "installed, so safetensors models and adapters convert")
    needed = "not installed; most safetensors models and PEFT adapters need it"
    return Finding("ok", "convert", f"{needed}. {upstream.INSTALL}")


def _slurm() -> Finding:
    if not shutil.which("sbatch"):
        return Finding("ok", "Slurm", "not installed; only `batchllm slurm --submit` needs it")
    try:
        listing = subprocess.check_output(
            ["sinfo", "-h", "-o", "%P"], text=True, timeout=5, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.SubprocessError):
        return Finding(
            "note", "Slurm", "sinfo gets no answer. Check SLURM_CONF and `scontrol ping`."
        )
    inside = f"; inside job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    return Finding("ok", "Slurm", f"partitions: {', '.join(listing.split())}{inside}")
