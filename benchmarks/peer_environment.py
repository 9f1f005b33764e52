"""A virtual environment for the peers that are Python packages, made on first use.

They bring PyTorch and their own versions of common packages, which must not mix with ours.
"""

import subprocess
import sys
from pathlib import Path

from llama_source import CACHE

ENVIRONMENT = CACHE / "peers"
SCRIPTS = Path(__file__).with_name("peer_scripts")
REQUIREMENTS = [
    "torch==2.13.0",
    "openvino-genai==2026.4.1.0",
    "optimum-intel==2.4.0",
    "sentence-transformers==6.3.0",
    "gguf",
]


def peer_program(name: str) -> Path:
    programs, installed = ENVIRONMENT / "bin", ENVIRONMENT / "installed"
    if not installed.exists():
        print("Installing the peers once; this takes minutes.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([programs / "pip", "install", "-q", *REQUIREMENTS], check=True)
        subprocess.run([programs / "opt_in_out", "--opt_out"], check=True)  # OpenVINO's telemetry
        # Text needs no torchvision, and it fails to import beside a CPU build of PyTorch.
        subprocess.run([programs / "pip", "uninstall", "-q", "-y", "torchvision"], check=True)
        installed.touch()
    return programs / name


def script_command(name: str) -> list[Path]:
    """The command that runs one of the files in peer_scripts/."""
    return [peer_program("python"), SCRIPTS / name]
