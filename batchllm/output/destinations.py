"""Where an export goes. What is there is replaced only if it is this job's untouched export."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchllm.disk import replacing
from batchllm.errors import BatchllmError, UnusableError
from batchllm.exported import Exported
from batchllm.inputs import remote
from batchllm.layout import OutputLayout


@contextmanager
def to_file(path: Path, layout: OutputLayout, force: bool) -> Iterator[Path]:
    """Yield a path to write, which takes the file's name if the block succeeds."""
    if remote.is_url(path):
        raise UnusableError(f"{path} is a URL. Name a local file.")
    real, exported = path.resolve(), Exported(layout)
    if OutputLayout(layout.output.resolve()).is_ours(real):
        raise UnusableError(f"{path} belongs to the job's output. Choose another name.")
    if real.exists() and not real.is_file():
        raise UnusableError(f"{path} is not a regular file. Choose another name.")
    is_ours = real.exists() and exported.was_written_to(real) and exported.is_unchanged(real)
    if real.exists() and not force and not is_ours:
        raise _not_ours(str(path))
    with replacing(real) as temporary:
        yield temporary
        with suppress(OSError):  # the output folder may be someone else's
            exported.add(temporary, real)


@contextmanager
def to_url(url: str, layout: OutputLayout, force: bool, scratch: Path) -> Iterator[Path]:
    """Yield a path to write, which is uploaded if the block succeeds."""
    exported = Exported(layout)

    def refuse_if_taken() -> None:
        version = None if force else remote.version_of(url)
        if version is not None and not exported.is_object(url, version):
            raise _not_ours(remote.shown(url))

    refuse_if_taken()
    yield (temporary := scratch / "export")
    refuse_if_taken()  # writing may have taken hours
    with suppress(OSError):  # the output folder may be someone else's
        exported.add_object(temporary, url, None)
    remote.upload(temporary, url)
    with suppress(OSError, BatchllmError):  # and credentials may be only for writing
        exported.add_object(temporary, url, remote.version_of(url))


def _not_ours(name: str) -> UnusableError:
    return UnusableError(
        f"{name} exists, and is not an unchanged export of this job. "
        "Choose another name, or pass --force to replace it."
    )
