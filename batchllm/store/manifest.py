"""What an output folder remembers between runs, apart from the answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from batchllm.disk import fenced, unsealed, write_note
from batchllm.errors import ResourceError
from batchllm.layout import OutputLayout

FORMAT = 2


@dataclass
class Manifest:
    format: int = FORMAT
    # Also the date that chat templates see.
    created: str = field(default_factory=lambda: datetime.now().astimezone().isoformat())
    commits: dict[str, str] = field(default_factory=dict)  # of hub repositories
    # What each model and step last ran with, to say what has changed since.
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Hashes of the row prefixes that are too common for one shard.
    spread_prefixes: list[int] = field(default_factory=list)
    # In a large job, a unit of input keeps the number that it first got, and with it its shard.
    unit_numbers: dict[str, int] = field(default_factory=dict)
    owner: dict[str, Any] = field(default_factory=dict)  # the job whose rows `accumulate` kept


def read_manifest(layout: OutputLayout) -> Manifest:
    try:
        stored = unsealed(layout.manifest.read_bytes())
        if stored["format"] > FORMAT:
            raise ResourceError(
                f"{layout.output} has format {stored['format']}, from a newer batchllm. "
                f"This one reads up to format {FORMAT}. Upgrade it."
            )
        return Manifest(**stored)
    except (FileNotFoundError, NotADirectoryError):
        return Manifest()
    except (ValueError, TypeError, KeyError) as error:
        raise ResourceError(
            f"{layout.manifest} is damaged. Delete it and run again; the answers are kept."
        ) from error


@contextmanager
def updating_manifest(layout: OutputLayout) -> Iterator[Manifest]:
    """One process at a time, so that shards which start together agree."""
    with fenced(layout.lock("manifest")) as fence:
        manifest = read_manifest(layout)
        before = asdict(manifest) if layout.manifest.exists() else None
        yield manifest
        if asdict(manifest) != before:
            write_note(layout.manifest, asdict(manifest), fence)
