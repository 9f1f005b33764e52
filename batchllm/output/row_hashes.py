"""A hash for each row of an old and a new results file, equal where the row has lost nothing."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchllm.pipeline.carried import common_type, converted
from batchllm.store.database import Database, scan
from batchllm.store.parquet import read_parquet, write_parquet

# These change when a row only moves.
_PLACE_COLUMNS = ("source_file", "source_row")
_PLACE_SUFFIXES = ("error", "cached_tokens")
# These can go without a loss: a row that had the mark has another answer now.
_MARK_SUFFIXES = ("truncated", "reasoning_cut")


def row_hashes(old_file: Path, new_file: Path, database: Database) -> tuple[Path, Path]:
    """Two files with the column `row`."""
    old, new = pq.read_schema(old_file), pq.read_schema(new_file)
    # A job's templates decide the letter case of the names, and may change.
    names = {name.casefold(): name for name in new.names} | {name: name for name in new.names}
    olds, news = _Side(old_file, old), _Side(new_file, new)
    for field in old:
        name = names.get(field.name, names.get(field.name.casefold()))
        if field.name in _PLACE_COLUMNS or _is_an_answers(field.name, _PLACE_SUFFIXES, old):
            continue
        if name and new.field(name).type == field.type:
            olds.terms.append(olds.column(field.name))
            news.terms.append(news.column(name))
        elif name:
            common = common_type(field.type, new.field(name).type)
            olds.retyped[field.name] = news.retyped[name] = common
        elif not _is_an_answers(field.name, _MARK_SUFFIXES, old):
            olds.terms.append(f"{olds.column(field.name)} IS NULL")
            news.terms.append("true")
    return olds.hashes(database), news.hashes(database)


class _Side:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path, self._schema = path, schema
        self.terms: list[str] = []  # SQL
        self.retyped: dict[str, pa.DataType] = {}

    def column(self, name: str) -> str:
        return f"#{self._schema.get_field_index(name) + 1}"

    def hashes(self, database: Database) -> Path:
        terms, source = list(self.terms), scan(self._path)
        if self.retyped:
            # In Arrow, as the columns were carried: DuckDB would spell their values otherwise.
            schema = pa.schema([(str(n), pa.string()) for n in range(len(self.retyped))])
            tables = read_parquet(self._path, 8192, list(self.retyped))
            texts = database.new_file()
            write_parquet(
                texts, schema, (pa.table(self._as_texts(t), schema=schema) for t in tables)
            )
            terms += (f"#{len(self._schema) + n + 1}" for n in range(len(schema)))
            source += f" POSITIONAL JOIN {scan(texts)}"
        return database.save(f"SELECT hash({', '.join(terms)}) AS row FROM {source}")

    def _as_texts(self, table: pa.Table) -> list[pa.Array]:
        columns = (converted(table[name], kind) for name, kind in self.retyped.items())
        return [converted(column, pa.string()) for column in columns]


def _is_an_answers(name: str, suffixes: tuple[str, ...], schema: pa.Schema) -> bool:
    return any(
        name.endswith(suffix) and f"{name.removesuffix(suffix)}finish_reason" in schema.names
        for suffix in suffixes
    )
