"""A job's `slurm:` section as an sbatch script."""

import math
import re
import shlex
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from batchllm.errors import SpecError
from batchllm.inputs.finding import find_files
from batchllm.job.machine_spec import Slurm
from batchllm.job.tasks import Job
from batchllm.launch.command import batchllm_command
from batchllm.launch.task import task_function
from batchllm.layout import OutputLayout, cache_folder
from batchllm.models import ollama
from batchllm.sizing import MIB

_WARNING_SECONDS = 120


class Array(NamedTuple):
    """Slurm limits an array's indexes, so a task's shard is its index plus `first_shard`."""

    first_shard: int
    indexes: list[int]


def arrays_for(shards: list[int], most: int) -> list[Array]:
    blocks = groupby(shards, lambda shard: shard - shard % most)
    return [Array(first, [shard - first for shard in own]) for first, own in blocks]


def sbatch_options(job: Job, indexes: list[int], after: str | None = None) -> list[str]:
    """`after` is a job that must have ended first."""
    slurm, logs = job.spec.slurm, str(OutputLayout(job.output).logs)
    if re.search(r"[\\\r\n]", logs):
        raise SpecError(f"Slurm cannot log to a path with a backslash or line break: {logs!r}")
    array = _ranges(indexes) + (f"%{slurm.max_running}" if slurm.max_running else "")
    options: dict[str, object] = {
        "job-name": f"batchllm-{job.path.stem if job.path else 'job'}",
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": slurm.cpus,
        "mem": slurm.memory and f"{math.ceil(slurm.memory / MIB)}M",
        "gres": f"gpu:{slurm.gpus}" if _has_gpus(slurm) else None,
        "array": array,
        "output": f"{logs.replace('%', '%%')}/slurm-%A_%a.log",
        "open-mode": "append",
        "signal": f"B:USR1@{_warning_seconds(slurm.time)}",
        "requeue": True,
    }
    switches = {"true": True, "false": False}
    for name, value in slurm.options.items():
        name = name.removeprefix("--")
        if name == "gres" and options["gres"]:  # Slurm reads only the last --gres
            value = f"{options['gres']},{value}"
        options[name] = switches.get(str(value).lower(), value or True)
    if after:
        options["dependency"] = f"afterany:{after}"  # which has waited for the user's own
    return [
        f"--{name}" if value is True else f"--{name}={' '.join(str(value).splitlines())}"
        for name, value in options.items()
        if value
    ]


def sbatch_script(
    job: Job, job_file: Path, indexes: list[int], arguments: Iterable[str] = ()
) -> str:
    """The script's argument is the array's first shard."""
    slurm, directives = job.spec.slurm, list(map(_directive, sbatch_options(job, indexes)))
    command = [*_launcher(job), "slurm-task", str(job_file), "--shards", str(slurm.shards)]
    if _has_gpus(slurm) and job.spec.resources.device == "auto":
        command += ["--set", "resources.device=gpu"]  # GPUs were paid for
    call = f'run_task {shlex.join([*command, *arguments])} --first-shard "$first_shard"'
    body = ["first_shard=${1:-0}", *slurm.setup, "", task_function(), call]
    return "\n".join(["#!/bin/bash", *directives, "", "set -e", *body, ""])


def _has_gpus(slurm: Slurm) -> bool:
    return bool(slurm.gpus and int(slurm.gpus.rpartition(":")[2]))


def _directive(option: str) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    name, equals, text = option.partition("=")
    if re.search(r"""[\s"'#\\]""", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH {name}{equals}{text}"


def _launcher(job: Job) -> list[str]:
    slurm = job.spec.slurm
    if not slurm.image:
        return batchllm_command()
    from huggingface_hub import constants

    sources = (s for t in job.tasks for s in (t.model.source, t.model.mmproj, t.model.lora) if s)
    local = (Path(source).parent for source in sources if Path(source).is_absolute())
    inputs = (file.folder for file in find_files(job.spec) if not file.remote)
    folders = {
        job.output,
        cache_folder(),
        Path(constants.HF_HUB_CACHE),
        *ollama.stores(),
        *local,
        *inputs,
        *([job.path.parent] if job.path else []),
    }
    outermost = sorted(f for f in folders if f.exists() and not folders & set(f.parents))
    binds = [word for folder in outermost for word in ("--bind", str(folder))]
    return ["apptainer", "exec", *["--nv"] * _has_gpus(slurm), *binds, slurm.image, "batchllm"]


def _warning_seconds(limit: str) -> int:
    """Slurm may send the signal up to a minute early, so a short job gets a short warning."""
    days, _, clock = limit.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))
    return min(_WARNING_SECONDS, max(15, seconds // 4)) if seconds else _WARNING_SECONDS


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts = [n for n in numbers if n - 1 not in present]
    ends = [n for n in numbers if n + 1 not in present]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
