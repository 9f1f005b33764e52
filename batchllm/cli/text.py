"""Log lines, tables, counts and times for the terminal."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence

from batchllm.records import CUTS

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """A row's text must not steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def cut_lines(counts: object) -> list[str]:
    """For a summary or a status."""
    found = ((getattr(counts, name), words) for name, words in CUTS.items())
    return [f"{counted(count, 'row')} {words}." for count, words in found if count]


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{int(seconds < 10)}f} s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {int(seconds) % 60:02} s"


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    """The first column is aligned to the left, the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in cells
    ]


class _LogLines(logging.Handler):
    """Prints notes and warnings without tearing the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        text = "Warning: " * (record.levelno >= logging.WARNING) + printable(record.getMessage())
        bars = sys.modules.get("tqdm")
        (bars.tqdm.write if bars else print)(text, file=sys.stderr)


def show_log_lines() -> None:
    log = logging.getLogger("batchllm")
    log.handlers, log.propagate = [_LogLines()], False
    log.setLevel(logging.INFO)
