"""Which of a job's tasks take their defaults from an Ollama Modelfile."""

import logging
from dataclasses import replace

from batchllm.errors import ModelError
from batchllm.job.modelfiles import with_modelfile
from batchllm.job.tasks import Job, Task
from batchllm.layout import Layout
from batchllm.models import ollama
from batchllm.records import Modelfile
from batchllm.runner.identity import recorded_setup
from batchllm.store.manifest import read_manifest

log = logging.getLogger("batchllm")


def with_modelfiles(job: Job) -> Job:
    if not any(task.model.source.startswith("ollama:") for task in job.tasks):
        return job
    return replace(job, tasks=[_with_its_modelfile(task, Layout(job.output)) for task in job.tasks])


def _with_its_modelfile(task: Task, layout: Layout) -> Task:
    if not task.model.source.startswith("ollama:"):
        return task
    recorded = read_manifest(layout).tasks.get(task.label, {})
    name = task.model.source.removeprefix("ollama:")
    try:
        ollama.find(name)
    except ModelError:
        # The results can be read without the model. A run stops when it looks for the weights.
        modelfile = Modelfile(*recorded["modelfile"]) if recorded.get("modelfile") else None
    else:
        modelfile = ollama.read_modelfile(name)
    if not modelfile or not any(modelfile):
        return task
    answers = layout.answers / recorded_setup(recorded)
    if recorded.get("modelfile", "unread") == "unread" and answers.is_dir():
        log.info(
            f"{task.label}: the stored answers were computed without the Modelfile's system text "
            f"and parameters, so new ones are too. To recompute all with them, delete {answers}."
        )
        return replace(task, modelfile="unread")
    return with_modelfile(task, modelfile)
