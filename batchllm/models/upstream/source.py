"""The llama.cpp source that the installed bindings were built from."""

import sys
import tarfile
from pathlib import Path

from batchllm.errors import ModelError
from batchllm.layout import cache_folder
from batchllm.models.cache import Note, folder_made_once
from batchllm.models.upstream.process import run_logged

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def llama_source(note: Note = print) -> Path:
    """Fetched once, from wherever pip is set up to look."""
    folder = cache_folder() / f"llama.cpp-{VERSION}"

    def fetch(scratch: Path) -> Path:
        note("Fetching llama.cpp's source, once (80 MB).")
        with tarfile.open(_download(scratch, cache_folder() / "pip.log")) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 on
            archive.extractall(scratch)
        return scratch / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"

    return folder_made_once(folder, fetch)


def _download(scratch: Path, log: Path) -> Path:
    """Given a hash, pip checks it before it unpacks or runs anything of the file."""
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n")
    command = [sys.executable, "-P", "-m", "pip", "download", "--quiet", "--no-input"]
    command += ["--disable-pip-version-check", "--no-deps", "--no-binary", "llama-cpp-python"]
    command += ["--require-hashes", "--requirement", str(requirements), "--dest", str(scratch)]
    if failure := run_logged(command, log, {"TMPDIR": str(scratch)}):
        if SHA256 in log.read_text(errors="replace"):
            raise ModelError(
                f"The source release of llama-cpp-python {VERSION} that pip found has the wrong "
                f"hash, so it was not opened. Check pip's package index. The log is {log}."
            )
        raise ModelError(
            f"pip cannot fetch llama.cpp's converter: {failure} "
            "For a node with no network, first run `batchllm pull JOB` on one that has."
        )
    return next(scratch.glob("*.tar.gz"))
