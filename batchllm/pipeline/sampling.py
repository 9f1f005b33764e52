"""A few of the units, for `try`, where all would take long to fetch or to extract."""

import numpy as np

from batchllm.pipeline.units import Unit

_DOCUMENTS, _OBJECTS = 100, 3


def sample_of(units: list[Unit], rows: int) -> tuple[list[Unit], float]:
    """With how many times more rows all of them seem to have."""
    files = [file for unit in units for file in unit.files]
    if not all(unit.files for unit in units):
        return units, 1
    if all(file.format == "documents" for file in files):
        extents, enough = np.array([len(unit.files) for unit in units]), max(_DOCUMENTS, rows)
    elif all(file.remote for file in files):
        extents = np.array([max(1, unit.size) for unit in units])
        # Objects may be of one row each.
        enough = max(_OBJECTS * int(extents.mean()), rows << 12)
    else:
        return units, 1
    order = np.random.default_rng(0).permutation(len(units))
    chosen = np.sort(order[: extents[order].cumsum().searchsorted(enough) + 1])
    return [units[number] for number in chosen], extents.sum() / extents[chosen].sum()
