"""The keys that say where a job runs. None of them is part of a request."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from batchllm.job.section import Section
from batchllm.job.values import (
    Count,
    FilePath,
    Many,
    size_in_bytes,
)
from batchllm.sizing import MAX_SLOTS


class Resources(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes the GPUs if there are any."""
    gpus: int | None = Field(default=None, ge=1)
    """Use at most this many of the visible GPUs."""
    workers: int | None = Field(default=None, ge=1, le=1024)
    """Worker processes."""
    threads: int | None = Field(default=None, ge=1, le=512)
    """Threads for each worker. Without `workers`, there is then one worker on a CPU."""
    slots: int | None = Field(default=None, ge=1, le=MAX_SLOTS)
    """Concurrent sequences for each worker. A GPU worker may have two sets of them."""
    memory: Annotated[int, BeforeValidator(size_in_bytes), Field(ge=1 << 20)] | None = None
    """The most RAM to use, such as `32G`."""
    kv_type: Annotated[
        Literal["f16", "bf16", "f32", "q8_0", "q4_0"], BeforeValidator(lambda v: str(v).lower())
    ] = "f16"
    """The KV cache's number format. `q8_0` halves its size at a small cost in accuracy."""
    weights: Literal["auto", "file"] = "auto"
    """`auto` widens the weights to a GPU's fastest format when the job repays it."""
    kernels: Literal["auto", "ggml"] = "auto"
    """`auto` gives a CPU our faster arithmetic when the job repays it; `ggml` never does."""


class Slurm(Section):
    partition: str | None = None
    """`--partition`"""
    account: str | None = None
    """`--account`"""
    qos: str | None = None
    """`--qos`"""
    time: str = Field(default="04:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$")
    """The limit of one attempt, in one of Slurm's formats. The job requeues until it is done."""
    cpus: Count | None = None
    """CPUs for each task."""
    memory: Annotated[int, BeforeValidator(size_in_bytes), Field(ge=1 << 20)] | None = None
    """RAM for each task, such as `32G`."""
    gpus: str | None = Field(default=None, pattern=r"^([\w.-]+:)?\d+$")
    """GPUs for each task: a count, or `TYPE:COUNT`."""
    shards: Count = 1
    """Tasks of the job array."""
    max_running: Count | None = None
    """How many tasks may run at once."""
    max_requeues: int = Field(default=20, ge=0)
    """How often one task may requeue itself."""
    setup: Many[str] = []
    """Shell lines to run first, such as `module load cuda`."""
    image: FilePath | None = None
    """An Apptainer image that has batchllm installed."""
    options: dict[Annotated[str, Field(pattern=r"^(--)?[a-z][a-z0-9_-]*$")], str | bool] = {}
    """Any other sbatch options, such as `{constraint: a100, exclusive: true}`."""

    @model_validator(mode="after")
    def _keep_what_the_job_needs(self) -> Self:
        given = {name.removeprefix("--"): str(value) for name, value in self.options.items()}
        if "array" in given:
            raise ValueError("`options` cannot set `array`. Use `shards` and `max_running`")
        if self.gpus and re.search(r"(^|,)gpu\b", given.get("gres", "")):
            raise ValueError("both `gpus` and `options.gres` ask for GPUs. Keep `gpus`")
        return self
