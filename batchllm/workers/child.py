"""A child process, seen from the parent."""

import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, Self

from batchllm.errors import BatchllmError, ResourceError
from batchllm.interpreter import python_command
from batchllm.workers.protocol import Call, Environment, Exited, LogTo, Raised

_MAX_LOG_BYTES = 4 << 20
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
# The planner has given every core to llama.cpp.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
# On an abort, ggml would start gdb, whose output buries the cause.
_NO_DEBUGGER = {"GGML_NO_BACKTRACE": "1"}
# These would pin every worker's threads to the same cores, or cap them.
_OPENMP_PLACEMENT = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "OMP_THREAD_LIMIT")


def brief_spin() -> dict[str, str]:
    """With OpenMP's long default spin, one other busy process makes a narrow worker crawl."""
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}


def huge_pages() -> dict[str, str]:
    """For the KV cache on a CPU, whose cells are read all over. The user's own settings win."""
    settings = ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, settings))}


class ChildDiedError(ResourceError):
    pass


class Child:
    """A fresh interpreter and not multiprocessing's, which would run the user's script again."""

    def __init__(
        self,
        log: Path | None = None,
        events: SimpleQueue[Any] | None = None,
        env: Mapping[str, str] = {},
    ) -> None:
        """Without a log, it can do nothing but its imports until `report_to` names one."""
        self.events: SimpleQueue[tuple[Child, Any]] = events or SimpleQueue()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        inherited = {name: v for name, v in os.environ.items() if name not in _OPENMP_PLACEMENT}
        with self._open_log(log) if log else open(os.devnull, "wb") as file:
            self.process = subprocess.Popen(
                python_command("batchllm.workers.child_main"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                env={**inherited, **_ONE_THREAD, **_NO_DEBUGGER, **env},
                process_group=0 if os.name == "posix" else None,  # Ctrl-C is for the parent
            )
        # Threads, so that a hung child can never block the parent.
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def _open_log(self, log: Path) -> BinaryIO:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("ab")
        if file.tell() > _MAX_LOG_BYTES:
            file.truncate(0)
        self.log, self._log_start = log, file.seek(0, os.SEEK_END)
        return file

    def report_to(self, log: Path, events: SimpleQueue[Any] | None) -> None:
        """Call it only while the child is idle."""
        self._open_log(log).close()
        self.events = events or SimpleQueue()
        self.send(LogTo(os.path.abspath(log)))

    def set_environment(self, env: Mapping[str, str]) -> None:
        self.send(Environment(dict(env)))

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as pipe, suppress(EOFError, pickle.UnpicklingError, OSError):
            while True:
                self._deliver(pickle.load(pipe))
        self._deliver(Exited(self.process.wait()))

    def _deliver(self, event: Any) -> None:
        self.events.put((self, event))  # to the queue of this moment, not of the wait's start

    def _write(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def call(self, function: str, *arguments: Any) -> Any:
        self.send(Call(function, arguments))
        _, reply = self.events.get()
        if isinstance(reply, Raised) and isinstance(reply.error, MemoryError):
            raise ResourceError(f"Too little memory is free to look at the model: {reply.error}")
        if isinstance(reply, Raised):
            raise reply.error
        if isinstance(reply, Exited):
            raise self.fatal(reply.code) or ChildDiedError(
                f"llama.cpp {describe_exit(reply.code)} before any row ran. {self.last_lines()}"
            )
        return reply.value

    def fatal(self, code: int) -> BatchllmError | None:
        """An error if this exit shows that trying again is of no use."""
        if code not in _ILLEGAL_INSTRUCTION:
            return None
        from batchllm.planning.machine import PORTABLE_BUILD, reinstall_command

        return ResourceError(
            "llama.cpp died of an illegal instruction: it was built for a newer CPU than this "
            f"one. Install a portable build:\n{reinstall_command(PORTABLE_BUILD)}"
        )

    def log_text(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - 8192))
            return file.read().decode(errors="replace")
        return ""

    def last_lines(self) -> str:
        lines = self.log_text().strip().splitlines()[-15:]
        return "\n  ".join([f"The last lines of {self.log}:", *lines])

    def close(self) -> None:
        """Returns once its memory is free, unless it hangs in a file system."""
        self._outbox.put(None)
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"died of {name}" + " (often for lack of memory)" * (name == "SIGKILL")
