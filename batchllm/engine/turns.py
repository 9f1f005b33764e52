"""Engines on one model that take turns, so that a GPU has a batch while Python reads another's."""

from collections import deque

from batchllm.engine.loop import Engine
from batchllm.records import Answer, Counters


class Turns:
    def __init__(self, engines: list[Engine]) -> None:
        self.engines = deque(engines)

    @property
    def busy(self) -> bool:
        return any(engine.busy for engine in self.engines)

    @property
    def queued(self) -> int:
        return sum(engine.queued for engine in self.engines)

    @property
    def running(self) -> int:
        return sum(len(engine.scheduler.running) for engine in self.engines)

    def step(self) -> list[tuple[int, Answer]]:
        """Start one engine's batch, and only then wait for that of the next."""
        self.engines[0].launch()
        self.engines.rotate(-1)
        return self.engines[0].collect()

    def take_counters(self) -> Counters:
        """Since the last call."""
        total = Counters()
        for engine in self.engines:
            total.add(engine.counters)
            engine.counters = Counters()
        total.slot_seconds *= len(self.engines)  # its slots are also busy in the others' turns
        return total
