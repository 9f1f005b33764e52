"""Rows of floats to rotated integers, for weights and inputs alike.

A few outliers would leave the other numbers of their group with few steps. So both sides of a
product are multiplied by the same rotation, which evens them out and keeps the product.
"""

import numpy as np

from batchllm.engine.kernels.extension import (
    TARGET,
    Pointer,
    Record,
    kernel,
    pointer,
    reader,
    stack,
)
from batchllm.engine.kernels.simd import (
    hadamard,
    integer_sum,
    largest_magnitude,
    load,
    rounded,
    splat,
    store,
)
from batchllm.engine.kernels.structs import GROUPS, ROTATION, Matrix

PANEL = TARGET.panel
matrix_at = reader(Matrix)
LARGEST_INPUT_8 = 127 if TARGET.has_vnni else 63  # see `dot`
_LONGEST_GROUP = max(GROUPS)
_LARGEST_16 = 1900  # a group's sum must fit 32 bits
_EVERY_BYTE_128 = np.int32(-0x7F7F7F80)


@kernel
def _rotate(source: Pointer, target: Pointer, group: int) -> None:
    """Lengths grow by the square root of the group's largest factor that is a power of two."""
    for at in range(0, group, ROTATION):
        store(target + at, hadamard(load(source + at, ROTATION)))
    done = ROTATION
    while done < group:
        count = 2 if group // done % 2 == 0 else 3
        for outer in range(group // (count * done)):
            for inner in range(0, done, ROTATION):
                _mix(target + (outer * count * done + inner), done, count)
        done *= count


@kernel
def _mix(at: Pointer, distance: int, count: int) -> None:
    """Two vectors as Hadamard does, or three by a reflection, as he has no matrix of that size."""
    first, second = load(at, ROTATION), load(at + distance, ROTATION)
    if count == 2:
        store(at, first + second)
        store(at + distance, first - second)
        return
    third = load(at + 2 * distance, ROTATION)
    mirror = (first + second + third) * splat(np.float32(2 / 3), ROTATION)
    store(at, first - mirror)
    store(at + distance, second - mirror)
    store(at + 2 * distance, third - mirror)


@kernel
def quantize_group(
    source: Pointer, target: Pointer, matrix: Record, largest_8: int
) -> tuple[np.float32, int]:
    """Writes one group's integers, and returns their scale and, for 8 bits, their sum."""
    group, rotated = matrix.group, stack(np.float32, _LONGEST_GROUP)
    _rotate(source, rotated, group)
    magnitude = np.float32(1e-30)
    for at in range(0, group, ROTATION):
        found = largest_magnitude(load(rotated + at, ROTATION))
        if found > magnitude or found != found:  # NaN must reach the scale, and so the results
            magnitude = found
    scale = magnitude / np.float32(largest_8 if matrix.bits == 8 else _LARGEST_16)
    factor, total = splat(np.float32(1) / scale, ROTATION), 0
    for at in range(0, group, ROTATION):
        scaled = load(rotated + at, ROTATION) * factor
        if matrix.bits == 8:
            octets = rounded(scaled, np.int8)
            store(pointer(target, np.int8) + at, octets)
            total += integer_sum(octets)
        else:
            store(pointer(target, np.int16) + at, rounded(scaled, np.int16))
    return scale, total


@kernel
def words_of(matrix: Record) -> int:
    """A group's length in lanes of 32 bits."""
    return int(matrix.group * matrix.bits // 32)


def pack_panel(address: int, panel: int, floats: int) -> None:
    """Pack PANEL rows of weights. Each group has a vector for each word, then one of scales."""
    matrix = matrix_at(address)
    words, groups = words_of(matrix), matrix.width // matrix.group
    integers = stack(np.int32, _LONGEST_GROUP)
    unsigned = _EVERY_BYTE_128 if matrix.bits == 8 else np.int32(0)
    growth = np.float32(matrix.group & -matrix.group)  # of a product, from rotating both sides
    for group in range(groups):
        target = pointer(matrix.data, np.int32) + (panel * groups + group) * (words + 1) * PANEL
        for row in range(PANEL):
            source = pointer(floats, np.float32) + (row * matrix.width + group * matrix.group)
            scale, _ = quantize_group(source, integers, matrix, 127)
            for word in range(words):
                target[word * PANEL + row] = integers[word] ^ unsigned
            pointer(target, np.float32)[words * PANEL + row] = scale / growth
