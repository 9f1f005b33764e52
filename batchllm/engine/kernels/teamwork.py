"""How ggml's threads share the work on one node. None of it takes the interpreter's lock."""

from typing import Any

import numpy as np
from numba import types

from batchllm.engine.kernels.extension import I32, call, instruction, kernel, pointer, reader
from batchllm.engine.kernels.structs import Parameters, Team, Tensor

tensor_at, parameters_at, team_at = reader(Tensor), reader(Parameters), reader(Team)
_ARRIVED, _MEETINGS, _CLAIMED = Team.arrived.offset, Team.meetings.offset, Team.claimed.offset


@instruction(lambda *_: types.int64)
def fetch_and_add(builder: Any, counter: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", counter, amount, "seq_cst")


@instruction(lambda _: types.int64)
def _current(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@instruction(lambda: types.int32)
def _yield_the_core(builder: Any) -> Any:
    return call(builder, "sched_yield", I32)


@kernel
def meet(team: int, threads: int) -> None:
    """Wait for all threads. After that, `claim` starts from task 0 again."""
    meetings = pointer(team + _MEETINGS, np.int64)
    before = _current(meetings)
    if fetch_and_add(pointer(team + _ARRIVED, np.int64), 1) == threads - 1:
        team_at(team).arrived = 0
        team_at(team).claimed = 0
        fetch_and_add(meetings, 1)
    while _current(meetings) == before:
        _yield_the_core()


@kernel
def claim(team: int, tasks: int, threads: int) -> tuple[int, int]:
    """The next range of tasks. Ranges shrink, so that slow and fast cores end together."""
    claimed = pointer(team + _CLAIMED, np.int64)
    count = max(1, (tasks - _current(claimed)) // (2 * threads))
    first = fetch_and_add(claimed, count)
    return first, min(first + count, tasks)


@kernel
def scratch_of(team: int, thread: int) -> int:
    return int(team_at(team).scratch + thread * team_at(team).scratch_each)
