"""The answers to a step's items, gathered into one list for each row and sample."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# The other columns become lists.
_SUMMED_UP = {
    "error": "first",
    "finished_at": "max",
    **dict.fromkeys(("prompt_tokens", "cached_tokens", "output_tokens"), "sum"),
    **dict.fromkeys(("truncated", "reasoning_cut"), "any"),
}
_REASONS = ("skipped", "stop", "length", "error", None)  # a list has the last that an item has


class Items(NamedTuple):
    """The entries of some cells."""

    starts: NDArray[np.intp]  # each cell's first
    indexes: NDArray[np.int32]  # each one's `item_index`; negative where it stands for its cell
    is_empty: NDArray[np.bool_]  # and so for an empty list

    @property
    def cells(self) -> NDArray[np.intp]:
        return np.cumsum(self.indexes <= 0) - 1


NO_CELLS = Items(np.zeros(0, np.intp), np.zeros(0, np.int32), np.zeros(0, bool))


def gathered(columns: dict[str, Any], items: Items) -> dict[str, Any]:
    """From a value an entry to a value a cell. A cell that was skipped or failed has no list."""
    entries, is_item = pa.table(columns), items.indexes >= 0
    has_list = (is_item | items.is_empty)[items.starts]
    offsets = np.concatenate([[0], np.cumsum(is_item)])[[*items.starts, len(is_item)]]
    summed = _summed_up(entries, items)
    found = {}
    for name in columns:
        if name == "finish_reason":
            ranks = pc.index_in(entries[name], pa.array(_REASONS)).to_numpy()
            ranks = np.maximum.reduceat(np.where(items.is_empty, 0, ranks), items.starts)
            found[name] = pa.array(_REASONS).take(np.maximum(ranks, has_list))
        elif name in _SUMMED_UP:
            found[name] = summed[f"{name}_{_SUMMED_UP[name]}"].cast(entries[name].type)
        else:
            values = entries[name].filter(is_item).combine_chunks()
            found[name] = pa.ListArray.from_arrays(offsets, values, mask=pa.array(~has_list))
    return found


def _summed_up(entries: pa.Table, items: Items) -> pa.Table:
    columns = {name: entries[name] for name in entries.column_names if name in _SUMMED_UP}
    if "error" in columns:
        numbers = pa.array(items.indexes, mask=items.indexes < 0).cast(pa.string())
        placed = pc.binary_join_element_wise("item ", numbers, ": ", columns["error"], "")
        columns["error"] = pc.coalesce(placed, columns["error"])
    even_of_none = pc.ScalarAggregateOptions(min_count=0)
    how = [
        (name, _SUMMED_UP[name], even_of_none if _SUMMED_UP[name] in ("sum", "any") else None)
        for name in columns
    ]
    table = pa.table({"cell": items.cells, **columns})
    return table.group_by("cell", use_threads=False).aggregate(how).sort_by("cell")
