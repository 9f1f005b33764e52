"""A worker: load the model where the plan says, then answer requests until the parent ends it."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from batchllm.engine.loop import Engine
from batchllm.engine.turns import Turns
from batchllm.records import Answer, Request
from batchllm.sizing import WorkerPlan
from batchllm.workers.dispatch import best_cut
from batchllm.workers.link import Link
from batchllm.workers.loading import load_engines
from batchllm.workers.protocol import Assignment, Loading, Report

_REPORT_SECONDS = 0.25


def serve(link: Link, assignment: Assignment, plan: WorkerPlan) -> NoReturn:
    _pin(plan)

    def loading(share: float) -> bool:
        link.send(Loading(share))
        return True

    turns = Turns(load_engines(assignment, plan, loading))
    answers: list[tuple[int, Answer]] = []
    reported = 0.0
    while True:
        running_low = answers and turns.queued < plan.all_slots
        if running_low or not turns.busy or time.monotonic() - reported > _REPORT_SECONDS:
            link.send(Report(answers, turns.take_counters(), turns.running))
            answers, reported = [], time.monotonic()
        while not link.inbox.empty() or not turns.busy:
            if isinstance(message := link.inbox.get(), WorkerPlan):  # cores were lent to it
                _pin(message)
                for engine in turns.engines:
                    engine.context.set_threads(message.threads)
            else:
                deal(message, turns.engines)
        answers += turns.step()


def deal(requests: list[Request], engines: Iterable[Engine]) -> None:
    """Even out the engines. They have a cache each, so neighbours stay together."""
    *others, fullest = by_load = sorted(engines, key=lambda engine: engine.unanswered)
    level = (len(requests) + sum(engine.unanswered for engine in by_load)) / len(by_load)
    for engine in others:
        end = best_cut(requests, math.ceil(level - engine.unanswered))
        engine.requests += requests[:end]
        requests = requests[end:]
    fullest.requests += requests


def _pin(plan: WorkerPlan) -> None:
    if plan.cpus and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # the cpuset may have shrunk since the plan
            os.sched_setaffinity(0, plan.cpus)
