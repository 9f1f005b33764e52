"""The memory layouts that Python and the compiled kernels both read. Addresses are integers."""

from __future__ import annotations

from ctypes import Structure, c_float, c_int32, c_int64, c_uint8

ROTATION = 64  # a row's length must be a multiple of this
# How many numbers may share a scale. Short groups cost time, and longer ones precision.
GROUPS = (256, 192, 128, 64)
BLOCK_ROWS = 64  # queries that attend together, one for each bit of a word
QUAD = 4  # queries of one token that attend together
CHUNK_CELLS = 48  # a block's scores for this many stay in the first-level cache
# Attention's sources, in ggml's order.
QUERIES, KEYS, VALUES, MASK, SINKS, MASK_CELLS = range(6)
# A delta net's go on differently. We add the last two to nodes that we take.
DECAYS, RATES, STATES, CACHED, CONVOLUTION_WEIGHTS = range(3, 8)
STATE_SIZE = 128  # of a delta net's head, in both directions
CHANNELS = 32  # that are convolved together


class Parameters(Structure):
    """A tensor's `op_params`, once its operation is a custom one. ggml reads the first three."""

    _fields_ = (
        ("function", c_int64),
        ("tasks", c_int64),
        ("team", c_int64),
        ("operand", c_int64),  # a product's Matrix, attention's CellLists, or states' moves
        ("prepares", c_int32),  # or else an earlier node has left its inputs or cell lists ready
        ("scale", c_float),
    )


class Tensor(Structure):
    """`struct ggml_tensor`."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_int64),
        ("ne", c_int64 * 4),  # lengths, innermost first
        ("nb", c_int64 * 4),  # strides in bytes
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_int64 * 10),
        ("view_src", c_int64),
        ("view_offs", c_int64),
        ("data", c_int64),
        ("name", c_uint8 * 64),
        ("extra", c_int64),  # zero in a new graph, and free for us on a CPU
    )

    def source(self, index: int) -> Tensor:
        return Tensor.from_address(self.src[index])


PARAMETERS = Tensor.op_params.offset


class Team(Structure):
    """What the threads of one worker share while they compute a node."""

    _fields_ = (
        ("arrived", c_int64),
        ("meetings", c_int64),
        ("claimed", c_int64),
        ("inputs", c_int64),  # a product's quantized inputs
        ("softmax", c_int64),  # each query's largest score and sum so far
        ("scratch", c_int64),
        ("scratch_each", c_int64),  # bytes for each thread
    )


class Matrix(Structure):
    """Packed weights. A mixture's experts follow each other."""

    _fields_ = (
        ("data", c_int64),
        ("experts", c_int64),
        ("panels", c_int64),  # of one expert
        ("rows", c_int64),  # of one expert
        ("width", c_int64),
        ("group", c_int64),
        ("bits", c_int64),
        ("min_inputs", c_int64),  # fewer rows are faster on the file's weights
    )


class CellLists(Structure):
    """The cache cells that a batch's tokens see. They hold for all layers with the same mask."""

    _fields_ = (
        ("data", c_int64),
        ("used", c_int64),  # bytes
    )


class Watch(Structure):
    """The nodes that Python wants to see."""

    _fields_ = (
        ("callback", c_int64),
        ("attention", c_int64),
        ("unary", c_int64),
        ("gelu", c_int64),  # among the unary operations
        ("copy", c_int64),
        ("product", c_int64),
        ("expert_product", c_int64),
        ("min_tokens", c_int64),  # of a product
    )
