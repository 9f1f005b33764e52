"""The numbered files that hold the rows kept by `accumulate`."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.errors import ResourceError
from batchllm.layout import OutputLayout
from batchllm.store.checksums import Verifier, add_checksum, has_checksum, write_with_checksum

_SMALL_FILE_ROWS, _SMALL_FILE_BYTES = 10_000, 4 << 20


def kept_files(layout: OutputLayout) -> list[Path]:
    """In order, and without those whose rows a later file holds too."""
    listing = None
    # A listing made while the last file gives way to a longer one can miss both.
    while listing != (again := _all_files(layout)):
        listing = again
    return list({_numbers(path)[0]: path for path in again}.values())


def _all_files(layout: OutputLayout) -> list[Path]:
    return sorted(layout.kept_rows.glob("rows-*.parquet"), key=_numbers)


def _numbers(path: Path) -> tuple[int, int]:
    """rows-7 is followed by rows-7-1, which also has the next run's rows, or else by rows-8."""
    number, _, version = path.name.partition(".")[0].removeprefix("rows-").partition("-")
    return int(number), int(version or 0)


class KeptFiles:
    def __init__(self, layout: OutputLayout, fence: Path | None) -> None:
        """Only with the folder of the `rows` lock can it write."""
        self._layout, self._fence, self._verifier = layout, fence, Verifier()
        self.paths = kept_files(layout)
        if fence:
            for path in set(_all_files(layout)) - set(self.paths):  # left by a kill
                self._verify(next(p for p in self.paths if _numbers(p)[0] == _numbers(path)[0]))
                self._take_out(path)
            for path in (path for path in self.paths if not has_checksum(path)):
                self._verify(path)
                add_checksum(path)
            self.paths = kept_files(layout)

    def read(self, path: Path, columns: list[str] | None = None) -> pa.Table:
        """Columns that the file lacks are left out."""
        while True:
            try:
                self._verify(path)
                with pq.ParquetFile(path) as file:
                    return file.read(columns, use_threads=False)
            except FileNotFoundError:  # a run has added rows to it
                number = _numbers(path)[0]
                if not (later := [p for p in kept_files(self._layout) if _numbers(p)[0] == number]):
                    raise
                path = later[0]

    def append(self, table: pa.Table) -> None:
        """A small last file gives way to one with the new rows too, so nightly runs leave few."""
        assert self._fence
        last = self.paths[-1] if self.paths else None
        number, version = _numbers(last) if last else (-1, 0)
        earlier = self.read(last) if last and last.stat().st_size < _SMALL_FILE_BYTES else None
        grows = earlier and len(earlier) < _SMALL_FILE_ROWS and earlier.schema == table.schema
        if grows:
            name, table = f"rows-{number:08}-{version + 1}", pa.concat_tables([earlier, table])
        else:
            name = f"rows-{number + 1:08}"
        stem = self._layout.kept_rows / name
        path = write_with_checksum(stem, table.schema, [table], self._fence, self._layout.results)
        self.paths.append(path)
        if grows:
            self._take_out(self.paths.pop(-2))

    def _take_out(self, path: Path) -> None:
        assert self._fence
        path.rename(self._fence / path.name).unlink()  # fails if the lease is lost

    def _verify(self, path: Path) -> None:
        if not self._verifier.is_sound(path):
            raise ResourceError(
                f"{path} is damaged. It holds input rows that `accumulate` kept. Restore it, or "
                "remove it to go on without those that are no longer in the inputs."
            )
