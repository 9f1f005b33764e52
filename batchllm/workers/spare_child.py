"""One child kept ready, as starting Python and importing llama.cpp take half a second.

It starts before the parent's own imports, probes the models, and then becomes a worker.
"""

from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from batchllm.workers.child import NO_GPUS, Child, brief_spin, huge_pages


class SpareChild:
    def __init__(self) -> None:
        self._child: Child | None = Child(env=brief_spin() | huge_pages())
        self.holds_the_gpu = False  # it has started the only one, as that GPU's worker would

    def probe(self, log: Path, hide_gpus: bool = False) -> Child:
        """The child stays the spare one."""
        if self.holds_the_gpu:
            self.dismiss()  # or its VRAM would not count as free
        self._child = self.take(log) or Child(log, env=brief_spin() | huge_pages())
        if hide_gpus:
            self._child.set_environment(NO_GPUS)
        return self._child

    def take(self, log: Path, events: SimpleQueue[Any] | None = None) -> Child | None:
        """Hand the child over, if there is one and it is alive."""
        if not self._child:
            return None
        self._child.report_to(log, events)
        if self._child.process.poll() is not None:
            self.dismiss()
        child, self._child, self.holds_the_gpu = self._child, None, False
        return child

    def dismiss(self) -> None:
        if self._child:
            self._child.close()
        self._child, self.holds_the_gpu = None, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()
