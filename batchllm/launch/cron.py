"""A crontab line that needs nothing from cron's bare environment."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from batchllm.errors import SpecError
from batchllm.launch.command import batchllm_command

# These decide where models and inputs are found, and how libraries load. Secrets stay out.
_CARRIED_VARIABLES = (
    *("BATCHLLM_CACHE", "BATCHLLM_WIDENED_GIB", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"),
    *("OLLAMA_MODELS", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"),
    *("AWS_PROFILE", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_CONFIG_FILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"),
)
_SHORTHANDS = ("reboot", "yearly", "annually", "monthly", "weekly", "daily", "midnight", "hourly")
_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("weekday", 0, 7, "sun mon tue wed thu fri sat"),
)


def crontab_line(job: Path, schedule: str, options: Iterable[str]) -> str:
    words = [*batchllm_command(), "run", str(job), "--quiet", *options]
    variables = [f"{n}={_quoted(os.environ[n])}" for n in _CARRIED_VARIABLES if n in os.environ]
    return " ".join([*_checked(schedule), *variables, *map(_quoted, words)])


def _quoted(word: str) -> str:
    if "\n" in word:
        raise SpecError(f"A crontab line cannot hold the line break in {word!r}.")
    # cron ends the command at a bare %, even inside quotes.
    return r"\%".join(shlex.quote(part) for part in word.split("%"))


def _checked(schedule: str) -> list[str]:
    fields = schedule.split()
    if len(fields) == 1 and fields[0] in (f"@{name}" for name in _SHORTHANDS):
        return fields
    if len(fields) != len(_FIELDS):
        raise SpecError(
            f"--schedule needs five fields (minute, hour, day, month, weekday), as in "
            f'"0 2 * * *", or a name such as @daily. It got: {schedule!r}'
        )
    for text, (name, low, high, words) in zip(fields, _FIELDS, strict=True):
        valid = {
            *words.split(),
            *(f"{n:0{width}}" for n in range(low, high + 1) for width in (1, 2)),
        }
        for item in text.lower().split(","):
            match = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/[1-9]\d*)?", item)
            if not match or not set(filter(None, match.groups())) <= valid:
                raise SpecError(f"--schedule: '{text}' is not a valid {name} ({low} to {high}).")
    return fields
