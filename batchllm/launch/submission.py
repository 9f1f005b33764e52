"""Submit a job's unfinished shards to Slurm, and ask Slurm how they are doing."""

import os
import re
import secrets
import shutil
import subprocess
import time
from dataclasses import dataclass
from typing import Any

from batchllm.disk import lease, read_note, write_json
from batchllm.errors import BusyError, ResourceError
from batchllm.inputs.finding import find_files, refuse_missing_inboxes
from batchllm.inputs.remote import shown
from batchllm.job.tasks import Job
from batchllm.launch.sbatch import arrays_for, sbatch_options, sbatch_script
from batchllm.layout import OutputLayout
from batchllm.pipeline.workspace import reading
from batchllm.records import Shard
from batchllm.runner.run import pull_models
from batchllm.runner.status import Status, read_status, unfinished_shards

_ANSWER_SECONDS = 30
_DEFAULT_MAX_ARRAY_SIZE = 1001
_MOST_RECORDS = 500


@dataclass(frozen=True)
class Submission:
    job_ids: list[str]  # one for each array
    shards: list[int]


def submit(job: Job, retry_failed: bool) -> Submission | None:
    """None if no shard has anything left to do."""
    if not shutil.which("sbatch"):
        raise ResourceError("There is no sbatch on the PATH. Submit from the cluster's login node.")
    layout, count = OutputLayout(job.output), job.spec.slurm.shards
    refuse_missing_inboxes(job.spec)
    pull_models(job)
    with lease(layout.lock("submit")):
        with reading(job, keeps_staged=True) as workspace:
            unfinished = unfinished_shards(workspace, count, retry_failed)
        if not unfinished:
            return None
        return _submit(job, layout, _not_queued(layout, unfinished, count), retry_failed)


def _not_queued(layout: OutputLayout, shards: list[int], count: int) -> list[int]:
    queued = _queued(layout)
    free = [n for n in shards if not any(Shard(n, count).overlaps(other) for other in queued)]
    if not free:
        jobs = " ".join(sorted({job_id for job_id, _ in queued.values()}))
        raise BusyError(
            f"The unfinished shards are already in the queue. Wait, or run `scancel {jobs}` first."
        )
    return free


def _submit(job: Job, layout: OutputLayout, shards: list[int], retry_failed: bool) -> Submission:
    name = f"{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(2)}"
    frozen, script = layout.slurm / f"{name}.frozen.json", layout.slurm / f"{name}.sbatch"
    spec, secret_urls = _frozen(job)
    write_json(frozen, spec)
    layout.logs.mkdir(exist_ok=True)
    arrays, job_ids = arrays_for(shards, max_array_size()), list[str]()
    script.write_text(
        sbatch_script(job, frozen, arrays[0].indexes, ["--retry-failed"] * retry_failed)
    )
    # Inside an allocation, its sizes would pass to the new job and mislead the planner there.
    env = _environment_without("SLURM_CPUS", "SLURM_MEM") | secret_urls
    for array in arrays:
        # `max_running` holds for one array, so they take turns.
        after = job_ids[-1] if job_ids and job.spec.slurm.max_running else None
        # SBATCH_* variables override a script's options, but not the command line's.
        options = sbatch_options(job, array.indexes, after)
        command = ["sbatch", "--parsable", *options, str(script), str(array.first_shard)]
        reply = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
        if reply.returncode:
            advice = f"Check the `slurm:` section. Script: {script}"
            if job_ids:
                advice = f"The shards before {array.first_shard} are queued. Submit again later."
            raise ResourceError(f"{reply.stderr.strip()}\n{advice}")
        job_ids.append(reply.stdout.strip().splitlines()[-1].partition(";")[0])
        record = {"job_id": job_ids[-1], "count": job.spec.slurm.shards, "at": time.time()}
        record |= {"first_shard": array.first_shard, "name": name}
        write_json(layout.submissions, [*_submissions(layout)[-_MOST_RECORDS:], record])
    return Submission(job_ids, shards)


def max_array_size() -> int:
    """The most tasks that an array may have here, which also bounds their indexes."""
    config = "\n".join("|".join(line) for line in _slurm_lines("scontrol", "show", "config"))
    limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)([1-9]\d*)", config)
    return min(map(int, limits), default=_DEFAULT_MAX_ARRAY_SIZE)


def _frozen(job: Job) -> tuple[dict[str, Any], dict[str, str]]:
    """The spec with nothing left to look up: no parents, no files to read, and no globs.

    URLs that may hold credentials stay off the disk, and go to the tasks as variables.
    """
    spec, secret_urls = job.spec.model_dump(mode="json", exclude_unset=True), dict[str, str]()
    for entry, frozen in zip(job.spec.inputs, spec["inputs"], strict=True):
        alone = job.spec.model_copy(update={"inputs": [entry]})
        frozen["files"] = [str(file.path) for file in find_files(alone)]
        if entry.url and shown(entry.url) != entry.url:
            frozen |= {"path": shown(entry.url), "variable": f"BATCHLLM_URL_{len(secret_urls)}"}
            secret_urls[frozen["variable"]] = entry.url
    return spec, secret_urls


def _submissions(layout: OutputLayout) -> list[dict[str, Any]]:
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


def _queued(layout: OutputLayout) -> dict[Shard, tuple[str, str]]:
    """The job id and state of each shard that Slurm still has."""
    records = {record["job_id"]: record for record in _submissions(layout)}
    if not records:
        return {}
    lines = _slurm_lines("squeue", "-h", "-r", "-j", ",".join(records), "-o", "%F|%K|%T")
    return {
        _shard_of(records[job_id], task): (job_id, state)
        for job_id, task, state in lines
        if job_id in records and task.isdigit()
    }


def _shard_of(record: dict[str, Any], index: str) -> Shard:
    return Shard(record.get("first_shard", 0) + int(index), record["count"])


def status_with_slurm(job: Job) -> Status:
    layout = OutputLayout(job.output)
    latest, queued = _submissions(layout)[-1:], _queued(layout)
    history = layout.history.stat().st_mtime if layout.history.exists() else 0
    current = latest and (queued or latest[0]["at"] > history)
    with reading(job, keeps_staged=True) as workspace:
        status = read_status(workspace, latest[0]["count"] if current else None)
    if not latest:
        return status
    name = latest[0].get("name")
    arrays = {
        r["job_id"]: r for r in (_submissions(layout) if name else latest) if r.get("name") == name
    }
    status.slurm_job = ",".join(arrays)
    counts = {name: getattr(status, name) for name in ("total", "done", "failed", "pending")}
    status.shards = status.shards or [{"shard": "0/1", **counts}]
    options = ("-h", "-r", "-t", "all", "-o", "%i|%T")
    ended = _slurm_lines("squeue", "-j", status.slurm_job, *options)
    ended = ended or _slurm_lines("sacct", "-nXP", "-j", status.slurm_job, "-o", "JobID,State")
    tasks = ((*line[0].partition("_")[::2], line[-1]) for line in ended)
    states = {
        str(_shard_of(arrays[job_id], index)): state
        for job_id, index, state in tasks
        if job_id in arrays and index.isdigit()
    }
    states |= {str(shard): state for shard, (_, state) in queued.items()}
    for shard in status.shards:
        shard["slurm_state"] = states.get(shard["shard"])
    return status
