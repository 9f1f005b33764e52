"""Matrix products in integers: a tile of input rows times a panel of weight rows at a time."""

import numpy as np

from batchllm.engine.kernels.extension import LINE, TARGET, Pointer, Record, kernel, pointer, stack
from batchllm.engine.kernels.quantizing import LARGEST_INPUT_8, matrix_at, quantize_group, words_of
from batchllm.engine.kernels.simd import as_floats, dot, load, prefetch, splat, store
from batchllm.engine.kernels.structs import (
    PARAMETERS,
)
from batchllm.engine.kernels.teamwork import (
    claim,
    meet,
    parameters_at,
    scratch_of,
    team_at,
    tensor_at,
)

PANEL, TILE = TARGET.panel, TARGET.tile
_RESULTS = TILE * PANEL
_CACHED_WORDS = 32768 // PANEL  # of a panel's rows, which then take 128 KiB of the second cache
_LINE_WORDS = LINE // 4
_TASKS_PER_THREAD = 16
_PADDING = -1


def multiply(address: int, thread: int, threads: int, team: int) -> None:
    """ggml's MUL_MAT and MUL_MAT_ID. The first is a mixture of one expert."""
    node, parameters = tensor_at(address), parameters_at(address + PARAMETERS)
    matrix = matrix_at(parameters.operand)
    results = pointer(scratch_of(team, thread), np.float32)
    first_tiles = pointer(results + _RESULTS, np.int32)
    rows = first_tiles + 2 * (matrix.experts + 1)
    _sort_by_expert(node, matrix.experts, first_tiles, rows)
    inputs = pointer(team_at(team).inputs, np.int32)
    if parameters.prepares:
        tiles = first_tiles[matrix.experts]
        for tile in range(tiles * thread // threads, tiles * (thread + 1) // threads):
            _quantize_tile(node, matrix, rows, tile, inputs)
    if thread == 0:
        _zero_skipped_rows(node)
    meet(team, threads)

    # A task is a panel, or a part of its tiles if there are too few panels to go round.
    panels = matrix.experts * matrix.panels
    parts = 1 if threads == 1 else -(-_TASKS_PER_THREAD * threads // panels)
    while True:
        task, last = claim(team, panels * parts, threads)
        if task >= last:
            return
        while task < last:
            panel, part = divmod(task, parts)
            end_part = min(parts, part + last - task)
            expert = panel // matrix.panels
            first, tiles = first_tiles[expert], first_tiles[expert + 1] - first_tiles[expert]
            start, end = first + tiles * part // parts, first + tiles * end_part // parts
            _multiply_panel(node, matrix, panel, inputs, rows, start, end, results)
            task += end_part - part


@kernel
def _sort_by_expert(node: Record, experts: int, first_tiles: Pointer, rows: Pointer) -> None:
    """List the result's rows so that each expert's fill whole tiles."""
    count = node.ne[1] * node.ne[2] * node.ne[3]
    places = first_tiles + (experts + 1)
    for expert in range(experts):
        places[expert] = 0
    for row in range(count):
        expert = _expert_of(node, row)
        if expert >= 0:
            places[expert] += 1
    first_tiles[0] = 0
    for expert in range(experts):
        first_tiles[expert + 1] = first_tiles[expert] + (places[expert] + TILE - 1) // TILE
        places[expert] = first_tiles[expert] * TILE
    for place in range(first_tiles[experts] * TILE):
        rows[place] = _PADDING
    for row in range(count):
        expert = _expert_of(node, row)
        if expert >= 0:
            rows[places[expert]] = row
            places[expert] += 1


@kernel
def _zero_skipped_rows(node: Record) -> None:
    for row in range(node.ne[1] * node.ne[2]):
        if _expert_of(node, row) < 0:
            for at in range(row * node.ne[0], (row + 1) * node.ne[0]):
                pointer(node.data, np.float32)[at] = 0


@kernel
def _expert_of(node: Record, row: int) -> int:
    """-1 for a row that is skipped."""
    if not node.src[2]:
        return 0
    chosen = tensor_at(node.src[2])
    token, rank = divmod(row, chosen.ne[0])
    return int(pointer(chosen.data + token * chosen.nb[1], np.int32)[rank])


@kernel
def _quantize_tile(node: Record, matrix: Record, rows: Pointer, tile: int, inputs: Pointer) -> None:
    """In each group, a row has its words, its scale, and the sum that its products start from."""
    source = tensor_at(node.src[1])
    words, groups = words_of(matrix), matrix.width // matrix.group
    for place in range(TILE):
        row = rows[tile * TILE + place]
        if row == _PADDING:
            row = rows[tile * TILE]
        token, rank = divmod(row, node.ne[1])
        source_row = token * source.ne[1] + rank % source.ne[1]  # a token's experts may share one
        floats = pointer(source.data, np.float32) + source_row * matrix.width
        for group in range(groups):
            target = inputs + ((tile * groups + group) * TILE + place) * (words + 2)
            at = floats + group * matrix.group
            scale, total = quantize_group(at, target, matrix, LARGEST_INPUT_8)
            pointer(target, np.float32)[words] = scale
            target[words + 1] = -128 * total  # 8-bit weights are stored 128 too high


@kernel
def _multiply_panel(
    node: Record,
    matrix: Record,
    panel: int,
    inputs: Pointer,
    rows: Pointer,
    start: int,
    end: int,
    results: Pointer,
) -> None:
    words, groups = words_of(matrix), matrix.width // matrix.group
    column = panel % matrix.panels * PANEL
    columns = min(PANEL, matrix.rows - column)
    group_size = (words + 1) * PANEL
    cached = _CACHED_WORDS // words
    for stretch in range(-(-groups // cached)):
        first = stretch * cached
        count = min(cached, groups - first)
        weights = pointer(matrix.data, np.int32) + (panel * groups + first) * group_size
        # The weights that come next are fetched from memory meanwhile, a few lines at a time.
        coming = weights + count * group_size
        lines = group_size // _LINE_WORDS // max(1, end - start) + 1
        for tile in range(start, end):
            for place in range(TILE):
                store(results + place * PANEL, splat(np.float32(0), PANEL))
            for group in range(count):
                for _ in range(lines):
                    prefetch(coming)
                    coming = coming + _LINE_WORDS
                left = weights + group * group_size
                right = inputs + (tile * groups + first + group) * TILE * (words + 2)
                if matrix.bits == 8:
                    _multiply_group(results, left, right, words, 8)
                else:
                    _multiply_group(results, left, right, words, 16)
            for place in range(TILE):
                row = rows[tile * TILE + place]
                if row != _PADDING:
                    target = pointer(node.data, np.float32) + (row * matrix.rows + column)
                    _write(target, results + place * PANEL, columns, first > 0)


@kernel
def _multiply_group(
    results: Pointer, weights: Pointer, inputs: Pointer, words: int, bits: int
) -> None:
    """Nearly all of a large model's time is spent here. The sums fill the registers."""
    sums = stack(np.int32, _RESULTS)
    for place in range(TILE):
        store(sums + place * PANEL, splat(inputs[place * (words + 2) + words + 1], PANEL))
    for word in range(words):
        left = load(weights + word * PANEL, PANEL)
        for place in range(TILE):
            right = splat(inputs[place * (words + 2) + word], PANEL)
            store(sums + place * PANEL, dot(load(sums + place * PANEL, PANEL), left, right, bits))
    weight_scales = load(pointer(weights, np.float32) + words * PANEL, PANEL)
    for place in range(TILE):
        input_scale = splat(pointer(inputs, np.float32)[place * (words + 2) + words], PANEL)
        product = as_floats(load(sums + place * PANEL, PANEL)) * input_scale * weight_scales
        store(results + place * PANEL, load(results + place * PANEL, PANEL) + product)


@kernel
def _write(target: Pointer, results: Pointer, columns: int, adds: bool) -> None:
    if columns < PANEL:
        for column in range(columns):
            target[column] = target[column] + results[column] if adds else results[column]
    elif adds:
        store(target, load(target, PANEL) + load(results, PANEL))
    else:
        store(target, load(results, PANEL))
