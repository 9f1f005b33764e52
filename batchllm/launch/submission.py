"""Submit a job's unfinished shards to Slurm, and ask Slurm how they are doing."""

import os
import secrets
import shutil
import subprocess
import time
from dataclasses import dataclass
from typing import Any

from batchllm.disk import lease, read_note, write_json
from batchllm.errors import BusyError, ResourceError
from batchllm.job.inputs.files import find_files, refuse_missing_inboxes
from batchllm.job.tasks import Job
from batchllm.launch.sbatch import sbatch_options, sbatch_script
from batchllm.layout import Layout
from batchllm.records import Shard
from batchllm.runner.run import pull_models
from batchllm.runner.status import Status, read_status, staged_status
from batchllm.runner.workspace import reading

_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Submission:
    job_id: str
    shards: list[int]


def submit(job: Job, retry_failed: bool) -> Submission | None:
    """None if no shard has anything left to do."""
    if not shutil.which("sbatch"):
        raise ResourceError("There is no sbatch on the PATH. Submit from the cluster's login node.")
    layout, count = Layout(job.output), job.spec.slurm.shards
    refuse_missing_inboxes(job.spec)
    pull_models(job)
    with lease(layout.lock("submit")):
        with reading(job) as workspace:
            workspace.stage(for_shards=count > 1)
            status = staged_status(workspace, count)
        shards = enumerate(status.shards or [vars(status)])
        unfinished = [n for n, s in shards if s["pending"] or (retry_failed and s["failed"])]
        if not unfinished:
            return None
        return _submit(job, layout, _not_queued(layout, unfinished, count), retry_failed)


def _not_queued(layout: Layout, shards: list[int], count: int) -> list[int]:
    queued = _queued(layout)
    free = [n for n in shards if not any(Shard(n, count).overlaps(other) for other in queued)]
    if not free:
        jobs = " ".join(sorted({job_id for job_id, _ in queued.values()}))
        raise BusyError(
            f"The unfinished shards are already in the queue. Wait, or run `scancel {jobs}` first."
        )
    return free


def _submit(job: Job, layout: Layout, shards: list[int], retry_failed: bool) -> Submission:
    name = f"{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(2)}"
    frozen, script = layout.slurm / f"{name}.frozen.json", layout.slurm / f"{name}.sbatch"
    write_json(frozen, _frozen(job))
    layout.logs.mkdir(exist_ok=True)
    script.write_text(sbatch_script(job, frozen, shards, ["--retry-failed"] * retry_failed))
    # Inside an allocation, its sizes would pass to the new job and mislead the planner there.
    env = _environment_without("SLURM_CPUS", "SLURM_MEM")
    # SBATCH_* variables override a script's options, but not the command line's.
    command = ["sbatch", "--parsable", *sbatch_options(job, shards), str(script)]
    reply = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    if reply.returncode:
        raise ResourceError(f"{reply.stderr.strip()}\nCheck the `slurm:` section. Script: {script}")
    job_id = reply.stdout.strip().splitlines()[-1].partition(";")[0]
    record = {"job_id": job_id, "count": job.spec.slurm.shards, "at": time.time()}
    write_json(layout.submissions, [*_submissions(layout)[-19:], record])
    return Submission(job_id, shards)


def _frozen(job: Job) -> dict[str, Any]:
    """The spec with nothing left to look up: no parents, no files to read, and no globs."""
    spec = job.spec.model_dump(mode="json", exclude_unset=True)
    for entry, frozen in zip(job.spec.inputs, spec["inputs"], strict=True):
        alone = job.spec.model_copy(update={"inputs": [entry]})
        frozen["files"] = [str(file.path) for file in find_files(alone)]
    return spec


def _submissions(layout: Layout) -> list[dict[str, Any]]:
    return list(read_note(layout.submissions, list) or [])


def _environment_without(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def _slurm_lines(*command: str) -> list[list[str]]:
    env = _environment_without("SQUEUE_", "SACCT_")  # the user's filters would hide tasks
    try:
        reply = subprocess.run(
            command, capture_output=True, text=True, check=False, timeout=_ANSWER_SECONDS, env=env
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line.split("|") for line in reply.stdout.splitlines()]


def _queued(layout: Layout) -> dict[Shard, tuple[str, str]]:
    """The job id and state of each shard that Slurm still has."""
    counts = {record["job_id"]: record["count"] for record in _submissions(layout)}
    if not counts:
        return {}
    lines = _slurm_lines("squeue", "-h", "-r", "-j", ",".join(counts), "-o", "%F|%K|%T")
    return {
        Shard(int(task), counts[job_id]): (job_id, state)
        for job_id, task, state in lines
        if job_id in counts and task.isdigit()
    }


def status_with_slurm(job: Job) -> Status:
    layout = Layout(job.output)
    latest, queued = _submissions(layout)[-1:], _queued(layout)
    history = layout.history.stat().st_mtime if layout.history.exists() else 0
    current = latest and (queued or latest[0]["at"] > history)
    with reading(job) as workspace:
        status = read_status(workspace, latest[0]["count"] if current else None)
    if not latest:
        return status
    status.slurm_job, count = latest[0]["job_id"], latest[0]["count"]
    counts = {name: getattr(status, name) for name in ("total", "done", "failed", "pending")}
    status.shards = status.shards or [{"shard": "0/1", **counts}]
    options = ("-h", "-r", "-t", "all", "-o", "%i|%T")
    ended = _slurm_lines("squeue", "-j", latest[0]["job_id"], *options)
    ended = ended or _slurm_lines("sacct", "-nXP", "-j", latest[0]["job_id"], "-o", "JobID,State")
    states = {f"{line[0].partition('_')[2]}/{count}": line[-1] for line in ended}
    states |= {str(shard): state for shard, (_, state) in queued.items()}
    for shard in status.shards:
        shard["slurm_state"] = states.get(shard["shard"])
    return status
