"""Find a table's header below any title rows, and give its columns one spelling."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from batchllm.errors import InputError
from batchllm.records import Row, RowBatch

SEARCHED_ROWS = 30


def folded(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


class Header(NamedTuple):
    matches: int  # how many of the wanted columns it has
    width: int
    row: int


def find_header(rows: list[list[str]], wanted: list[str]) -> Header | None:
    """The row with most of the wanted names. Only narrower rows above it count as titles."""
    names = set(map(folded, wanted))
    widths = Counter(len(cells) for cells in rows if filled(cells))
    usual = next((width for width, n in widths.items() if n > widths.total() * 2 / 3), 0)
    candidates, widest = [], 0
    for index, cells in enumerate(rows):
        width = filled(cells)
        if width > widest or width == 1 >= widest:
            matches = len(names & set(map(folded, cells)))
            # pandas leaves the header of its index blank, and that makes no title.
            below_a_title = widest == 1 < width and not _lacks_only_its_first(rows[0], usual)
            if matches or not widest or (below_a_title and len(cells) == usual):
                candidates.append(Header(matches, width, index))
        widest = max(widest, width)
    return max(candidates, key=lambda header: header[:2], default=None)


def _lacks_only_its_first(cells: list[str], width: int) -> bool:
    return len(cells) == width == filled(cells) + 1 and not cells[0].strip()


def column_names(cells: list[str], wanted: list[str], place: str) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = base = cell.strip() or f"column_{number}"
        if name in names and folded(name) in map(folded, wanted):
            raise InputError(f"{place}: two columns are called '{name}'. Rename one of them.")
        repeat = 1
        while name in names:
            repeat += 1
            name = f"{base}_{repeat}"
        names.append(name)
    return names


class Spellings:
    """Names that differ only in spaces or case are one column, spelled as the job spells it."""

    def __init__(self, wanted: list[str], earlier: Iterable[str] = ()) -> None:
        self._known = {folded(name): name for name in reversed([*wanted, *earlier])}
        self._exact = set(wanted)

    def _changes(self, names: Iterable[str]) -> dict[str, str]:
        spelled = {name: self._known.setdefault(folded(name), name.strip()) for name in names}
        return {old: new for old, new in spelled.items() if old != new and old not in self._exact}

    def spelled(self, names: list[str]) -> list[str]:
        return _renamed(names, self._changes(names))

    def apply(self, batch: RowBatch) -> RowBatch:
        rows, table = batch.rows, batch.table
        names: Row = {}
        for row in rows:
            names.update(row)
        if changes := self._changes(names):
            rows[:] = [dict(zip(_renamed(row, changes), row.values(), strict=True)) for row in rows]
            if table is not None:
                batch.table = table.rename_columns(_renamed(table.column_names, changes))
        return batch


def _renamed(names: Iterable[str], changes: dict[str, str]) -> list[str]:
    """Where a row has two spellings, they are two columns."""
    result = list(names)
    for index, name in enumerate(result):
        if name in changes and changes[name] not in result:
            result[index] = changes[name]
    return result
