"""A child's end of the pipes to its parent. The child dies when they close."""

import os
import pickle
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from batchllm.workers.protocol import Environment, LogTo


class Link:
    def __init__(self) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever native code prints goes to the log
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            with os.fdopen(0, "rb") as pipe:
                while True:
                    self._take(pickle.load(pipe))
        finally:
            os._exit(0)  # the parent is gone, and the main thread may be deep in llama.cpp

    def _take(self, message: Any) -> None:
        if isinstance(message, LogTo):
            with suppress(OSError), open(message.path, "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        elif isinstance(message, Environment):
            os.environ.update(message.variables)
        else:
            self.inbox.put(message)

    def send(self, message: Any) -> None:
        pickle.dump(message, self._pipe)
        self._pipe.flush()
