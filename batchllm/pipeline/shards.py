"""Which shard a row belongs to. Every process works it out alike, so none has to coordinate.

Units are dealt to *lanes*, and a shard reads only its own lane. With enough units, each shard has
a lane to itself. Otherwise several share one, and divide its rows by their prefixes. A small job
has a single lane.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from batchllm.pipeline.prefixes import Prefixes
from batchllm.pipeline.units import Unit
from batchllm.pipeline.workspace import Workspace
from batchllm.store.manifest import Manifest, updating_manifest

SMALL_JOB_BYTES = 8 << 20  # reading all of that takes under a second
_MOST_IMBALANCE = 1.25  # of the largest lane, over the mean
_LONG_READING_BYTES, _MOST_IMBALANCE_TO_AVOID_IT = 1 << 30, 2


def count_lanes(numbers: list[int], sizes: list[int], shards: int) -> int:
    """The most that divide the shards evenly, and get about as many bytes each."""
    total = sum(sizes)
    if total < SMALL_JOB_BYTES:
        return 1
    divisors = [n for n in range(1, min(shards, len(numbers)) + 1) if shards % n == 0]
    imbalance = {n: np.bincount(np.mod(numbers, n), sizes).max() * n / total for n in divisors}
    lanes = max(n for n in divisors if imbalance[n] <= _MOST_IMBALANCE)
    if total / lanes > _LONG_READING_BYTES:
        lanes = max(n for n in divisors if imbalance[n] <= _MOST_IMBALANCE_TO_AVOID_IT)
    return lanes


def _cost(unit: Unit) -> int:
    """In bytes. Shards are not to fetch each other's objects, however small these are."""
    objects = sum(file.remote is not None for file in unit.files)
    return max(unit.size, objects * SMALL_JOB_BYTES // 2)


class Sharding:
    def __init__(self, workspace: Workspace, count: int) -> None:
        self._workspace, self.count, units = workspace, count, workspace.units
        sizes = list(map(_cost, units))
        numbers = [0] * len(units)
        if count > 1 and sum(sizes) >= SMALL_JOB_BYTES:
            with self._manifest() as manifest:
                known = manifest.unit_numbers
                numbers = [known.setdefault(unit.name, len(known)) for unit in units]
        self.lanes = count_lanes(numbers, sizes, count)
        self.lane_of = {unit: n % self.lanes for unit, n in zip(units, numbers, strict=True)}
        self._by_lane: list[list[Unit]] = [[] for _ in range(self.lanes)]
        for unit, lane in self.lane_of.items():
            self._by_lane[lane].append(unit)
        workspace.staging.for_shards = self.divides_units

    @property
    def divides_units(self) -> bool:
        return self.lanes < self.count

    @contextmanager
    def _manifest(self) -> Iterator[Manifest]:
        """What a run notes in it holds for all shards from then on."""
        if self._workspace.may_write:
            with updating_manifest(self._workspace.layout) as manifest:
                yield manifest
        else:
            yield self._workspace.manifest

    def units_of(self, shard: int) -> list[Unit]:
        return self._by_lane[shard % self.lanes]

    def owners(self, units: list[Unit]) -> NDArray[np.uint32]:
        """The shard of each of their rows."""
        staging, found = self._workspace.staging, dict[Unit, NDArray[np.uint32]]()
        for unit in units:
            if not self.divides_units:
                found[unit] = np.full(staging.facts(unit).rows, self.lane_of[unit], np.uint32)
            elif unit not in found:
                found |= self._by_prefix(self.lane_of[unit])
        return np.concatenate([found[unit] for unit in units])

    def _by_prefix(self, lane: int) -> dict[Unit, NDArray[np.uint32]]:
        units = self._by_lane[lane]
        prefixes = Prefixes(list(map(self._workspace.staging.prefixes, units)))
        spread = prefixes.common()
        if self.lanes == 1:
            with self._manifest() as manifest:
                spread = manifest.spread_prefixes = sorted({*manifest.spread_prefixes, *spread})
        sharing = self.count // self.lanes
        shards = (lane + self.lanes * (numbers % sharing) for numbers in prefixes.numbers(spread))
        return dict(zip(units, shards, strict=True))
