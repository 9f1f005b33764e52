"""The process that extracts documents' text, so that a file can end no more than this process.

It reads a line of JSON for each file, and answers with one.
"""

import json
import os
import resource
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from batchllm.inputs.documents.formats import UnreadableError, extract
from batchllm.inputs.documents.limits import Limits
from batchllm.inputs.documents.secrets import content_hasher


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no answer
    limits = Limits(*json.loads(sys.argv[1]))
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # these are for the parent
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (limits.memory, limits.memory))
    with suppress(OSError):  # if the machine runs out of memory, this process goes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while line := requests.get():
        # With no handler, these signals end even a process that is stuck in native code.
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
        signal.setitimer(signal.ITIMER_REAL, limits.seconds)
        answer = json.dumps(_answer(limits, **json.loads(line)))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(answer, file=answers, flush=True)


def _listen(requests: SimpleQueue[str]) -> None:
    for line in os.fdopen(os.dup(0)):
        requests.put(line)
    os._exit(0)  # the parent is gone, and the main thread may be deep in a file


def _answer(
    limits: Limits, path: str, suffix: str, encoding: str, compression: str | None
) -> dict[str, Any]:
    answer: dict[str, Any] = {}
    try:
        data = Path(path).read_bytes()
        # The file may have changed since the parent saw it.
        (hasher := content_hasher(suffix, encoding)).update(data)
        answer["secret"] = hasher.hexdigest()
        text, pages = extract(_unpacked(data, compression), suffix, encoding)
    except UnreadableError as error:
        return answer | {"problem": str(error).rstrip(".")}
    except MemoryError:
        return answer | {"problem": limits.too_much_memory}
    except ImportError as error:
        return {"missing": error.name}
    except OSError as error:
        return {"errno": error.errno}
    if len(text) > limits.characters:
        return answer | {"problem": limits.too_much_text}
    return answer | {"text": text, "pages": pages}


def _unpacked(data: bytes, compression: str | None) -> bytes:
    if not compression:
        return data
    import pyarrow as pa

    try:
        return bytes(pa.CompressedInputStream(pa.BufferReader(data), compression).read())
    except OSError as error:
        raise UnreadableError(f"the file is broken, or is not packed with {compression}") from error
