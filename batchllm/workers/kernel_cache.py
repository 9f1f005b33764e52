"""The compiled CPU kernels, kept in the cache folder."""

import hashlib
import logging
import os
from contextlib import suppress

from batchllm.disk import replacing
from batchllm.engine.kernels.object_code import compile_kernels, fingerprint
from batchllm.layout import cache_folder

log = logging.getLogger("batchllm")
_DIGEST_BYTES = 32


def kernel_code(instructions: str) -> bytes:
    # This file is run, so in a cache that several users share, each trusts only their own.
    path = cache_folder() / "kernels" / f"{instructions}-{fingerprint()}-{os.getuid()}"
    with suppress(OSError), path.open("rb") as file:
        digest, code = file.read(_DIGEST_BYTES), file.read()
        if os.fstat(file.fileno()).st_uid == os.getuid() and digest == _digest(code):
            return code
    log.info(f"Compiling the CPU kernels for {instructions}, once.")
    code = compile_kernels(instructions)
    with suppress(OSError), replacing(path) as temporary:  # a read-only cache only costs time
        temporary.write_bytes(_digest(code) + code)
    return code


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest()
