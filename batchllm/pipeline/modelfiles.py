"""Which of a job's tasks take their defaults from an Ollama Modelfile."""

import logging
from dataclasses import replace
from pathlib import Path

from batchllm.errors import ModelError
from batchllm.job.modelfiles import with_modelfile
from batchllm.job.tasks import Job, Task
from batchllm.layout import OutputLayout
from batchllm.models import ollama
from batchllm.models.gguf_files import model_digest
from batchllm.pipeline.identity import recorded_setup
from batchllm.records import Modelfile
from batchllm.store.manifest import read_manifest

log = logging.getLogger("batchllm")


def with_modelfiles(job: Job) -> Job:
    if not any(task.model.source.startswith("ollama:") for task in job.tasks):
        return job
    return replace(
        job, tasks=[_with_its_modelfile(task, OutputLayout(job.output)) for task in job.tasks]
    )


def _with_its_modelfile(task: Task, layout: OutputLayout) -> Task:
    if not task.model.source.startswith("ollama:") or not task.settings.kind.writes_text:
        return task
    recorded, name = read_manifest(layout).tasks, task.model.source.removeprefix("ollama:")
    try:
        weights = Path(ollama.find(name).path)
    except ModelError:
        # The results can be read without the model. A run stops when it looks for the weights.
        noted = recorded.get(task.label, {}).get("modelfile")
        return with_modelfile(task, Modelfile(*noted)) if isinstance(noted, list) else task
    modelfile = ollama.read_modelfile(name)
    if not any(modelfile):
        return task
    for described in recorded.values():
        answers = layout.answers / recorded_setup(described)
        is_this_model = described.get("weights") == model_digest(weights, log.info)
        if is_this_model and described.get("modelfile", "unread") == "unread" and answers.is_dir():
            log.info(
                f"{task.label}: the stored answers were computed without the Modelfile's system "
                f"text and parameters, so new ones are too. To recompute them, delete {answers}."
            )
            return replace(task, modelfile="unread")
    return with_modelfile(task, modelfile)
