"""Build llama.cpp's server from the source that the bindings were built from.

A packaged llama-server can be several times slower than a native build, which would flatter us.
"""

import os
import subprocess
import sys
from pathlib import Path

from batchllm.models.upstream.source import VERSION, llama_source

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "batchllm-benchmarks"


def llama_server(cuda: bool = False) -> Path:
    build = CACHE / f"llama-server-{VERSION}-{'cuda' if cuda else 'cpu'}"
    server = build / "bin" / "llama-server"
    if not server.exists():
        print("Building llama-server once; this takes minutes.", file=sys.stderr)
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DLLAMA_USE_PREBUILT_UI=OFF",
            "-DLLAMA_OPENSSL=OFF",
            "-DLLAMA_BUILD_TESTS=OFF",
            "-DLLAMA_BUILD_EXAMPLES=OFF",
            f"-DGGML_CUDA={'ON' if cuda else 'OFF'}",
        ]
        subprocess.run(["cmake", "-S", llama_source(), "-B", build, *options], check=True)
        jobs = str(os.cpu_count())
        subprocess.run(["cmake", "--build", build, "-j", jobs, "-t", "llama-server"], check=True)
    return server
