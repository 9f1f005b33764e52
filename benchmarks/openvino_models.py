"""Export a model to OpenVINO's format, once. It gets 8-bit weights: in batches, 4 are no faster."""

import subprocess
import sys
import tempfile
from pathlib import Path

from llama_source import CACHE
from peer_environment import peer_program, script_command


def openvino_model(original: str | Path) -> Path:
    """`original` is a repository's name, or the path of a random GGUF to imitate."""
    is_random = isinstance(original, Path)
    name = original.stem if is_random else original.replace("/", "--")
    folder = CACHE / "openvino" / f"{name}-int8"
    if folder.exists():
        return folder
    print(f"Exporting {folder.name} once; this takes minutes.", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        source, exported = original, Path(scratch, "exported")
        if is_random:
            source = Path(scratch, "random")
            subprocess.run([*script_command("write_random_llama.py"), original, source], check=True)
        command = [peer_program("optimum-cli"), "export", "openvino", "--model", source]
        command += ["--task", "text-generation-with-past", "--weight-format", "int8", exported]
        subprocess.run(command, check=True, stdout=sys.stderr)
        exported.rename(folder)
    return folder
