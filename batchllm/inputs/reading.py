"""Every input format as one stream of row batches, in flat memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

import pyarrow as pa

from batchllm.arrow_rows import longest_entries, parquet_tables, rows_of
from batchllm.errors import InputChangedError, InputError
from batchllm.inputs.delimited import read_delimited
from batchllm.inputs.documents.rows import read_columns
from batchllm.inputs.files import InputFile
from batchllm.inputs.folders import COMPRESSION
from batchllm.inputs.headers import Spellings, column_names
from batchllm.inputs.json_rows import read_json
from batchllm.inputs.objects import read_objects
from batchllm.inputs.text import (
    Malformed,
    Record,
    UnfinishedError,
    Unterminated,
    open_bytes,
    read_prompts,
)
from batchllm.inputs.workbooks import read_workbook
from batchllm.records import RowBatch

BATCH_ROWS = 20_000
BATCH_CHARACTERS = 8 << 20
BATCH_CELLS = 1 << 20  # empty ones take memory too
Reader = Callable[[InputFile, list[str]], Iterator[Record]]
_READERS: dict[str, Reader] = {
    "jsonl": read_json,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "xlsx": read_workbook,
    "text": read_prompts,
    "rows": read_objects,
}


def read_batches(
    files: Iterable[InputFile],
    wanted: list[str],
    note: Callable[[str], None] = lambda _: None,
    first_size: int = BATCH_ROWS,
    size: int = BATCH_ROWS,
    earlier: Iterable[str] = (),
    read_document: Reader = read_columns,
) -> Iterator[RowBatch]:
    """`wanted` are the columns that the job names; they help to find and spell a header.

    Other columns are spelled as in `earlier`, or else as where they come first.
    """
    spellings, readers = Spellings(wanted, earlier), _READERS | {"documents": read_document}
    for untyped, group in groupby(files, lambda file: file.format in readers):
        if untyped:
            batches = _gathered(group, readers, wanted, note, min(first_size, size), size)
            yield from map(spellings.apply, batches)
        else:
            for file in group:
                with _reading(file, note):
                    yield from map(spellings.apply, _typed_batches(file, wanted, size))


@contextmanager
def _reading(file: InputFile, note: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except UnfinishedError as error:
        note(
            f"{file.name}:{error.line} is incomplete and has no line end, "
            "so it waits for the next run."
        )
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError) and not file.path.exists():
            raise InputChangedError(f"{file.name} was removed meanwhile. Try again.") from error
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {file.name} as {file.format}: {cause}") from error


def _gathered(
    files: Iterator[InputFile],
    readers: dict[str, Reader],
    wanted: list[str],
    note: Callable[[str], None],
    limit: int,
    size: int,
) -> Iterator[RowBatch]:
    batch, characters = RowBatch(), 0
    columns: set[str] = set()
    for file in files:
        with _reading(file, note):
            for line, row, length in readers[file.format](file, wanted):
                if isinstance(row, Malformed):
                    batch.malformed[len(batch.rows)] = row.problem
                    batch.excerpts[len(batch.rows)] = row.excerpt
                    batch.causes[len(batch.rows)] = row.cause
                    row = row.readable
                elif type(row) is Unterminated:
                    batch.unterminated.add(len(batch.rows))
                    row = dict(row)
                if file.partition:
                    row = {n: value for n, value in file.partition.items() if n not in row} | row
                columns.update(row)
                batch.rows.append(row)
                batch.sources.append(file.name)
                batch.lines.append(line)
                characters += length
                is_large = len(batch.rows) * len(columns) >= BATCH_CELLS
                if is_large or len(batch.rows) >= limit or characters >= BATCH_CHARACTERS:
                    yield batch
                    batch, characters, columns, limit = RowBatch(), 0, set(), size
    if batch.rows:
        yield batch


def _typed_batches(file: InputFile, wanted: list[str], size: int) -> Iterator[RowBatch]:
    done = file.first_line - 1
    for piece in _record_batches(file, size):
        names = column_names([name or "column" for name in piece.schema.names], wanted, file.name)
        table = pa.table(piece).rename_columns(names)
        for name in (name for name in file.partition if name not in names):
            value = pa.scalar(file.partition[name], pa.string())
            table = table.add_column(
                table.num_columns - len(names), name, pa.repeat(value, len(table))
            )
        lines = list(range(done + 1, done + len(table) + 1))
        yield RowBatch(list(rows_of([table])), [file.name] * len(table), lines, table=table)
        done += len(table)


def _record_batches(file: InputFile, size: int) -> Iterator[pa.Table]:
    if file.format == "table":
        table = file.options.table
        size = min(size, BATCH_CELLS // max(1, table.num_columns))
        longest = sum(max(map(longest_entries, c.chunks), default=0) for c in table.columns)
        rows = BATCH_CHARACTERS // max(1, table.nbytes // max(1, len(table)) + longest)
        yield from filter(len, table.to_batches(max(1, min(size, rows))))
        return
    with open_bytes(file) as stream:
        compressed = file.path.suffix.lower() in COMPRESSION
        source = pa.BufferReader(stream.read()) if compressed else stream
        groups = range(file.part.start, file.part.end) if file.part else None
        yield from parquet_tables(source, size, BATCH_CHARACTERS, groups=groups)
