"""ggml's FLASH_ATTN_EXT over an F16 cache: first the blocks' shared cells, then each token's own.

Scores are kept as powers of two. Between the passes, the output holds sums that are not yet
divided, and the team's `softmax` each query's largest score and the sum of its weights.
"""

from batchllm.engine.kernels.cell_lists import clear, list_block, sizes_of
from batchllm.engine.kernels.own_attention import attend_to_own
from batchllm.engine.kernels.shared_attention import attend_to_shared
from batchllm.engine.kernels.structs import KEYS, PARAMETERS
from batchllm.engine.kernels.teamwork import (
    claim,
    meet,
    parameters_at,
    scratch_of,
    team_at,
    tensor_at,
)


def attend(address: int, thread: int, threads: int, team: int) -> None:
    node, parameters = tensor_at(address), parameters_at(address + PARAMETERS)
    tokens, _, block = sizes_of(node)
    blocks, heads = -(-tokens // block), tensor_at(node.src[KEYS]).ne[2]
    scratch, softmax = scratch_of(team, thread), team_at(team).softmax
    if parameters.prepares:
        if thread == 0:
            clear(parameters.operand, tokens)
        meet(team, threads)
        for number in range(blocks * thread // threads, blocks * (thread + 1) // threads):
            list_block(node, parameters.operand, number * block, scratch)

    meet(team, threads)
    while True:
        first, last = claim(team, heads * blocks, threads)
        if first >= last:
            break
        for task in range(first, last):
            head, number = divmod(task, blocks)
            attend_to_shared(node, parameters, number * block, head, softmax, scratch)

    meet(team, threads)
    while True:
        first, last = claim(team, tokens, threads)
        if first >= last:
            break
        for token in range(first, last):
            attend_to_own(node, parameters, token, softmax, scratch)
