"""Run a program that writes to a log, and that ends when we do."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil


def run_logged(command: list[str], log: Path, env: dict[str, str]) -> str | None:
    """None if it succeeds. Otherwise, what it last said and where the rest is."""
    with (
        log.open("wb") as file,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,  # its end tells the converter that we were killed
            stdout=file,
            stderr=file,
            env={**os.environ, **env},
            process_group=0 if os.name == "posix" else None,  # Ctrl-C is for the parent
        ) as process,
    ):
        try:
            code = process.wait()
        except BaseException:
            _kill_with_children(process.pid)
            process.wait()
            raise
    if code == 0:
        return None
    if code < 0:
        return f"it was ended by signal {-code}, often for lack of memory. The log is {log}."
    lines = log.read_text(errors="replace").strip().splitlines() or [f"exit code {code}"]
    last = re.sub(r"^ERROR:([\w.-]+:)?", "", lines[-1]).strip().rstrip(".")
    return f"{last[:500]}. The log is {log}."


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
