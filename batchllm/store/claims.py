"""Keeps a second run away from the rows that one is working on."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from batchllm.disk import LEASE_SECONDS, fenced, giving_way, lease, take_away
from batchllm.errors import BusyError
from batchllm.layout import OutputLayout
from batchllm.records import Shard


@contextmanager
def claiming(layout: OutputLayout, shard: Shard) -> Iterator[Path]:
    """Yields a scratch folder on the output's file system, which is this run's alone."""
    with ExitStack() as held:
        with fenced(layout.lock("claims")) as fence:
            # The file server's clock, since the nodes' clocks may differ.
            now = fence.stat().st_mtime
            for path, other in layout.claims().items():
                if shard.overlaps(other) and _is_held(path, now):
                    which = f" (shard {other})" if other.count > 1 else ""
                    raise BusyError(
                        f"Another run{which} is working on these rows in {layout.output}. Run "
                        f"again when it ends. A run that died counts for {LEASE_SECONDS} seconds."
                    )
            held.enter_context(lease(layout.claim(shard)))
        for folder, other in layout.scratches().items():
            for abandoned in list(folder.glob("*")) if shard.overlaps(other) else ():
                take_away(abandoned)
            if shard.overlaps(other):
                _remove_if_empty(folder)
        layout.scratch(shard).mkdir(parents=True, exist_ok=True)
        held.callback(_remove_if_empty, layout.scratch(shard))
        with giving_way(parent := layout.scratch(shard)):
            scratch = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
        folder = Path(held.enter_context(scratch))
        with giving_way(folder):
            yield folder


def _is_held(path: Path, now: float) -> bool:
    with suppress(FileNotFoundError):
        stat = path.stat()
        if not stat.st_size or now - stat.st_mtime > LEASE_SECONDS:
            path.unlink()
    try:
        # This also clears the claim of a dead process on this host.
        with lease(path).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
