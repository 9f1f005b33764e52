"""The vector instructions that the kernels use."""

from typing import Any

from llvmlite import ir
from numba import types

from batchllm.engine.kernels.extension import I32, I64, TARGET, VectorType, call, instruction


def _first(kind: Any, *_: Any) -> Any:
    return kind


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Pick lanes from two vectors, which are numbered as one."""
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


@instruction(lambda at, lanes: VectorType(at.dtype, lanes.literal_value))
def load(builder: Any, at: Any, _lanes: Any) -> Any:
    return builder.load(builder.bitcast(at, builder.result.as_pointer()), align=1)


@instruction(lambda _, lanes: VectorType(types.float32, lanes.literal_value))
def load_halves(builder: Any, at: Any, _lanes: Any) -> Any:
    """F16 numbers, as F32."""
    halves = ir.VectorType(ir.HalfType(), builder.result.count)
    loaded = builder.load(builder.bitcast(at, halves.as_pointer()), align=1)
    return builder.fpext(loaded, builder.result)


@instruction(lambda *_: types.void)
def store(builder: Any, at: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(at, vector.type.as_pointer()), align=1)


@instruction(lambda *_: types.void)
def prefetch(builder: Any, at: Any) -> None:
    """Start to bring a line into the second-level cache."""
    byte = builder.bitcast(at, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(2), I32(1))


@instruction(lambda number, lanes: VectorType(number, lanes.literal_value))
def splat(builder: Any, number: Any, _lanes: Any) -> Any:
    """The same number in every lane."""
    one = builder.insert_element(builder.result(ir.Undefined), number, I32(0))
    return _shuffle(builder, one, one, [0] * builder.result.count)


@instruction(lambda vector: VectorType(types.float32, vector.lanes))
def as_floats(builder: Any, integers: Any) -> Any:
    return builder.sitofp(integers, builder.result)


@instruction(lambda vector, dtype: VectorType(dtype.instance_type, vector.lanes))
def rounded(builder: Any, floats: Any, _dtype: Any) -> Any:
    """To the nearest small integer. Adding 1.5 * 2^23 leaves it in a float's lowest bits."""
    shifted = builder.fadd(floats, floats.type([1.5 * 2**23] * floats.type.count))
    bits = builder.bitcast(shifted, ir.VectorType(I32, floats.type.count))
    return builder.trunc(bits, builder.result)


@instruction(_first)
def larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@instruction(_first)
def smaller(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


@instruction(lambda _, vector, __: vector)
def where(builder: Any, bits: Any, if_set: Any, if_clear: Any) -> Any:
    """Choose each lane by one bit of a word, the lowest first."""
    lanes = if_set.type.count
    word = builder.trunc(bits, ir.IntType(lanes))
    chosen = builder.bitcast(word, ir.VectorType(ir.IntType(1), lanes))
    return builder.select(chosen, if_set, if_clear)


@instruction(lambda _: types.float32)
def largest_magnitude(builder: Any, vector: Any) -> Any:
    """NaN if any lane is, as the bits are compared and not the numbers."""
    lanes = vector.type.count
    integers = ir.VectorType(I32, lanes)
    bits = builder.and_(builder.bitcast(vector, integers), integers([0x7FFFFFFF] * lanes))
    largest = call(builder, f"llvm.vector.reduce.smax.v{lanes}i32", I32, bits)
    return builder.bitcast(largest, builder.result)


@instruction(lambda _: types.int32)
def integer_sum(builder: Any, vector: Any) -> Any:
    lanes = vector.type.count
    wide = builder.sext(vector, ir.VectorType(I32, lanes))
    return call(builder, f"llvm.vector.reduce.add.v{lanes}i32", I32, wide)


@instruction(lambda vector, lanes: VectorType(vector.dtype, lanes.literal_value))
def sums_of_runs(builder: Any, vector: Any, _lanes: Any) -> Any:
    """Cut a vector into that many equal runs, and add up each."""
    while (lanes := vector.type.count) > builder.result.count:
        even, odd = (_shuffle(builder, vector, vector, range(n, lanes, 2)) for n in (0, 1))
        vector = builder.fadd(even, odd)
    return vector


@instruction(lambda _: types.float32)
def total(builder: Any, vector: Any) -> Any:
    while (lanes := vector.type.count) > 1:
        low, high = (
            _shuffle(builder, vector, vector, range(n, n + lanes // 2)) for n in (0, lanes // 2)
        )
        vector = builder.fadd(low, high, flags=["contract"])
    return builder.extract_element(vector, I32(0))


@instruction(lambda vector, _, step: VectorType(vector.dtype, vector.lanes // step.literal_value))
def every(builder: Any, vector: Any, _first_lane: Any, _step: Any) -> Any:
    """As `vector[first::step]`."""
    first, step = (kind.literal_value for kind in builder.kinds[1:])
    return _shuffle(builder, vector, vector, range(first, vector.type.count, step))


@instruction(lambda vector, *_: VectorType(vector.dtype, 3 * vector.lanes))
def interleaved(builder: Any, first: Any, second: Any, third: Any) -> Any:
    """A lane of each in turn."""
    lanes = first.type.count
    halves = (
        _shuffle(builder, *pair, range(2 * lanes)) for pair in ((first, second), (third, third))
    )
    order = (which * lanes + lane for lane in range(lanes) for which in range(3))
    return _shuffle(builder, next(halves), next(halves), order)


@instruction(_first)
def hadamard(builder: Any, vector: Any) -> Any:
    """The Walsh-Hadamard transform, after fixed sign flips that spread out a constant vector."""
    lanes = range(vector.type.count)
    flips = [1.0 - 2 * (0x9E3779B97F4A7C15 >> lane & 1) for lane in lanes]
    vector = builder.fmul(vector, vector.type(flips))
    for distance in (1 << bit for bit in range(len(lanes).bit_length() - 1)):
        partners = _shuffle(builder, vector, vector, (lane ^ distance for lane in lanes))
        signs = vector.type([-1.0 if lane & distance else 1.0 for lane in lanes])
        signed = builder.fmul(vector, signs, flags=["contract"])
        vector = builder.fadd(partners, signed, flags=["contract"])
    return vector


@instruction(_first)
def power_of_two(builder: Any, exponents: Any) -> Any:
    """2^x to five digits for x < 127, and 0 below -60, where products would turn denormal."""
    floats, integers = exponents.type, ir.VectorType(I32, exponents.type.count)

    def constant(number: float) -> Any:
        return floats([number] * floats.count)

    shifted = builder.fadd(exponents, constant(1.5 * 2**23 + 127))  # the float's biased exponent
    fraction = builder.fsub(exponents, builder.fsub(shifted, constant(1.5 * 2**23 + 127)))
    series = constant(0.00133335581)
    for coefficient in (0.00967175, 0.0555072, 0.240222, 0.693147, 1.0):
        product = builder.fmul(series, fraction, flags=["contract"])
        series = builder.fadd(product, constant(coefficient), flags=["contract"])
    whole = builder.shl(builder.bitcast(shifted, integers), integers([23] * floats.count))
    power = builder.fmul(series, builder.bitcast(whole, floats))
    return builder.select(
        builder.fcmp_ordered("<", exponents, constant(-60.0)), constant(0.0), power
    )


def _dot(builder: Any, bits: int, sums: Any, left: Any, right: Any) -> Any:
    """For one register."""
    width = 32 * TARGET.register
    family = "llvm.x86.avx512" if width == 512 else "llvm.x86.avx2"
    if TARGET.has_vnni:
        name = "vpdpbusd" if bits == 8 else "vpdpwssd"
        return call(builder, f"llvm.x86.avx512.{name}.{width}", sums.type, sums, left, right)
    suffix = ".512" if width == 512 else ""
    octets, shorts = (ir.VectorType(ir.IntType(n), width // n) for n in (8, 16))
    if bits == 8:
        left, right = builder.bitcast(left, octets), builder.bitcast(right, octets)
        name = f"{family}.pmaddubs.w.512" if suffix else f"{family}.pmadd.ub.sw"
        left, right = call(builder, name, shorts, left, right), shorts([1] * shorts.count)
    left, right = builder.bitcast(left, shorts), builder.bitcast(right, shorts)
    name = f"{family}.pmaddw.d.512" if suffix else f"{family}.pmadd.wd"
    return builder.add(sums, call(builder, name, sums.type, left, right))


@instruction(_first)
def dot(builder: Any, sums: Any, left: Any, right: Any, _bits: Any) -> Any:
    """Add to each lane the dot product of the 8-bit or 16-bit integers in that lane.

    With 8 bits, `left` is unsigned. Without VNNI, two of its products must then fit 16 bits.
    """
    parts = []
    for first in range(0, sums.type.count, TARGET.register):
        lanes = range(first, first + TARGET.register)
        registers = (_shuffle(builder, each, each, lanes) for each in (sums, left, right))
        parts.append(_dot(builder, builder.kinds[3].literal_value, *registers))
    while len(parts) > 1:
        joined = range(2 * parts[0].type.count)
        parts = [_shuffle(builder, parts[n], parts[n + 1], joined) for n in range(0, len(parts), 2)]
    return parts[0]


@instruction(lambda _: types.int64)
def lowest_bit(builder: Any, word: Any) -> Any:
    """The position of the lowest bit that is set."""
    return builder.cttz(word, ir.IntType(1)(1))


@instruction(lambda _: types.int64)
def bit_count(builder: Any, word: Any) -> Any:
    return call(builder, "llvm.ctpop.i64", I64, word)
