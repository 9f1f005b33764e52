"""What the planner is asked, and what it answers."""

from dataclasses import dataclass
from typing import Protocol

from batchllm.planning.machine import Machine
from batchllm.sizing import JobShape, KernelChoice, ModelNeeds, WorkerPlan


class Wishes(Protocol):
    """The spec's `resources`."""

    @property
    def device(self) -> str: ...
    @property
    def gpus(self) -> int | None: ...
    @property
    def workers(self) -> int | None: ...
    @property
    def threads(self) -> int | None: ...
    @property
    def slots(self) -> int | None: ...
    @property
    def kv_type(self) -> str: ...
    @property
    def weights(self) -> str: ...
    @property
    def kernels(self) -> str: ...


@dataclass(frozen=True)
class WeightCache:
    room: int = 0  # for a widened copy
    formats: frozenset[str] = frozenset()  # in which this model is already there


@dataclass(frozen=True)
class Problem:
    machine: Machine
    needs: ModelNeeds
    shape: JobShape
    wishes: Wishes
    weight_cache: WeightCache = WeightCache()
    slot_cap: int | None = None  # after a worker ran out of memory
    kernels: KernelChoice | None = None  # the planner tries each option here


@dataclass(frozen=True)
class Plan:
    problem: Problem  # with the needs of the weights as they will be loaded
    workers: tuple[WorkerPlan, ...]
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    widened: bool = False
