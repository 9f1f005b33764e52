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
    cautious: bool = False  # after the workers of a plan on trial could not start
    kernels: KernelChoice | None = None  # the planner tries each option here


@dataclass(frozen=True)
class Plan:
    problem: Problem  # with the needs of the weights as they will be loaded
    workers: tuple[WorkerPlan, ...]
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    widened: bool = False

    @property
    def is_on_trial(self) -> bool:
        """It asks more of a GPU's driver and kernels, so a plainer plan stands ready."""
        is_bf16 = self.widened and self.problem.needs.weight_format == "BF16"
        return is_bf16 or any(w.contexts > 1 or w.experts_in_ram for w in self.workers)
