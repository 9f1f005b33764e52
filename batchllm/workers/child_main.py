"""A child process, from the inside. It runs what the parent calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from batchllm.errors import BatchllmError
from batchllm.workers.imports import quick_imports
from batchllm.workers.link import Link
from batchllm.workers.protocol import Raised, Returned


def main() -> None:
    link = Link()
    with quick_imports():  # after the link is up, so that what llama.cpp prints goes to the log
        from batchllm.engine.llama.library import describe_build
        from batchllm.engine.llama.model import quantize
        from batchllm.workers.probe import inspect
        from batchllm.workers.worker import serve
    functions: dict[str, Callable[..., Any]] = {
        "describe_build": describe_build,
        "inspect": inspect,
        "quantize": quantize,
        "serve": partial(serve, link),
    }
    while True:
        name, arguments = link.inbox.get()
        try:
            link.send(Returned(functions[name](*arguments)))
        except (BatchllmError, MemoryError) as error:
            link.send(Raised(error))
