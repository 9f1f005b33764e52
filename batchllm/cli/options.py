"""Arguments and options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from batchllm.errors import SpecError
from batchllm.inputs.remote import shown

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def seconds_in(text: str) -> float:
    compact = text.lower().replace(" ", "").replace("min", "m")
    if re.fullmatch(r"\d+:\d\d:\d\d", compact):
        compact = "{}h{}m{}s".format(*compact.split(":"))
    elif re.fullmatch(r"\d+(\.\d+)?", compact):
        compact += "s"
    if not re.fullmatch(r"(\d+(\.\d+)?[dhms])+", compact):
        raise click.BadParameter(f"'{text}' is not a time such as 90s, 45m, 3h or 1h30m.")
    return sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+)([dhms])", compact))


def _time(_context: Any, _option: Any, text: str | None) -> float | None:
    return None if text is None else seconds_in(text)


def _shard(_context: Any, _option: Any, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d{1,6})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"'{text}' is not I/N with I from 0 to N - 1, as in 0/4.")
    return int(match[1]), int(match[2])


def as_arguments(settings: tuple[str, ...]) -> list[str]:
    """For a crontab line or a script."""
    for key, _, value in (setting.partition("=") for setting in settings):
        urls = re.findall(r"\w+://\S+", value) if key.startswith("inputs") else []
        if any(shown(url) != url for url in urls):
            raise SpecError(
                f"--set {key}: a URL with a login or a query would be written out. "
                "Put it in the job file."
            )
    return [word for setting in settings for word in ("--set", setting)]


FILE = click.Path(dir_okay=False, path_type=Path)
job = click.argument("job", type=FILE)
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the spec, as in resources.slots=8. Can be repeated.",
)
shard = click.option(
    "--shard", metavar="I/N", callback=_shard, help="Only share I of N, counted from 0."
)
max_time = click.option(
    "--max-time", metavar="TIME", callback=_time, help="Stop at a checkpoint after, say, 3h or 45m."
)
retry_failed = click.option("--retry-failed", is_flag=True, help="Try failed rows again.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force = click.option("--force", is_flag=True, help="Replace a file that batchllm did not write.")


def gold(required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--gold",
        multiple=True,
        required=required,
        metavar="[STEP.FIELD=]COLUMN",
        help="The input column with the right answers: for every step, or for one step or JSON "
        "field. Can be repeated.",
    )
