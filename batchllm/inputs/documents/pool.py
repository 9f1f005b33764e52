"""The extracting processes, seen from the threads that wait for them."""

import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import Any

from batchllm.errors import ResourceError
from batchllm.inputs.documents.limits import Limits
from batchllm.interpreter import python_command

# Each has one core, and threads' stacks would count as its memory.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
_CRASHED = "it crashes the library that reads it. Save or print it anew"


class Pool:
    """It has as many processes as threads have asked at once."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._lock = limits, threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._all: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False

    def extract(self, **request: str | None) -> dict[str, Any]:
        """A second, fresh process tells the file's fault from that of the machine."""
        for is_fresh in (False, True):
            child = self._take(is_fresh)
            assert child.stdin and child.stdout
            with suppress(OSError, ValueError):
                child.stdin.write(json.dumps(request).encode() + b"\n")
                child.stdin.flush()
                answer: dict[str, Any] = json.loads(child.stdout.readline())
                if answer.get("problem") == self._limits.too_much_memory:
                    self._end(child)
                else:
                    self._idle.append(child)
                if "missing" in answer:  # no fault of the file's
                    raise ResourceError(
                        f"{answer['missing']} does not load. Install batchllm again."
                    )
                return answer
            if (code := self._end(child)) == -signal.SIGPROF:
                break
        problems = {
            -signal.SIGPROF: self._limits.too_slow,
            -signal.SIGALRM: self._limits.too_slow,
            -signal.SIGKILL: "reading it takes more memory than was free",
        }
        return {"problem": problems.get(code, f"{_CRASHED}; it may also need too much memory")}

    def _take(self, is_fresh: bool) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise InterruptedError
            if self._idle and not is_fresh:
                return self._idle.pop()
            child = subprocess.Popen(
                [*python_command(f"{__package__}.child"), json.dumps(self._limits)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # libraries quote the files there
                env=os.environ | _ONE_THREAD,
                process_group=0,
            )
            self._all.add(child)
            return child

    def _end(self, child: subprocess.Popen[bytes]) -> int:
        with suppress(OSError):
            child.communicate()
        with self._lock:
            self._all.discard(child)
            if self._is_closed:  # it was not the file that ended it
                raise InterruptedError
        return child.wait()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for child in self._all:
                child.kill()
        for child in self._idle:
            with suppress(OSError):
                child.communicate()
