"""The command that starts one of our modules in a fresh Python."""

import sys
from pathlib import Path


def python_command(module: str) -> list[str]:
    """It calls the module's `main`, and imports nothing from the working folder."""
    root = str(Path(__file__).parents[1])
    start = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-P", "-c", start]
