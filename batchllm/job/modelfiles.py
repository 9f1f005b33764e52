"""An Ollama Modelfile's system text, example turns and parameters, as defaults under the job's."""

from dataclasses import replace

from pydantic import ValidationError

from batchllm.errors import ModelError
from batchllm.job.spec import SamplingKeys
from batchllm.job.tasks import Task, settings_for
from batchllm.records import Modelfile

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "seed", "stop")
_PENALTIES = ("repeat", "presence", "frequency")


def with_modelfile(task: Task, modelfile: Modelfile) -> Task:
    settings = task.settings
    # A label is the likeliest one, unless the job itself asks for a random one.
    if not task.step.keys.has_labels:
        layers = (_sampling_keys(modelfile, task.name), *task.sampling_layers)
        settings = settings_for(task.step, task.model, layers)
    return replace(task, settings=settings, modelfile=modelfile)


def _sampling_keys(modelfile: Modelfile, model: str) -> SamplingKeys:
    """The rest, such as `num_ctx`, size Ollama's server, and are the planner's business here."""
    given = modelfile.parameters
    keys = {name: given[name] for name in _SAME_NAME if name in given}
    if "num_predict" in given:
        keys["max_tokens"] = given["num_predict"]
    # For Ollama, a negative number switches these off.
    keys = {n: value for n, value in keys.items() if not isinstance(value, int) or value >= 0}
    keys["penalties"] = {n: given[f"{n}_penalty"] for n in _PENALTIES if f"{n}_penalty" in given}
    try:
        return SamplingKeys.model_validate(keys)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise ModelError(
            f"The Modelfile of '{model}' has a `{error['loc'][-1]}` that cannot be used "
            f"({error['msg']}). Mend it, and run `ollama create` again."
        ) from failure
