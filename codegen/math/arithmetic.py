"""Division, roots and remainders of floats."""

from __future__ import annotations

import math

from lazyml.codegen.kernel_ir.builder import Value, subroutine
from lazyml.codegen.kernel_ir.operations import Math
from lazyml.codegen.math.floats import (
    absolute,
    bits_of,
    copysign,
    fma,
    layout_of,
    like,
    power_of_two,
    select,
    to_whole,
    with_sign_of,
)
from lazyml.ir import dtypes


def _is_ieee(x: Value) -> bool:
    """Whether the device's division and square root of `x` are correctly rounded."""
    limits = x.builder.capabilities
    return x.dtype is dtypes.float64 or limits.emulated or limits.processor is not None


def _moderating_scale(size: Value, limit: int, shift: int) -> Value:
    """A factor toward 1: 2**shift below 2**-limit, 2**-shift above 2**limit, and otherwise 1."""
    inner = select(size < 2.0**-limit, like(size, 2.0**shift), 1)
    return select(size > 2.0**limit, 2.0**-shift, inner)


def divide(a: Value, b: Value) -> Value:
    """`a / b`, refined where the device's division is rough.

    GPUs multiply by an approximate reciprocal, which makes 41 / 41 less than 1, and 1e38 / 1e38
    zero. This is inline so that the work on a divisor that a row shares is done once.
    """
    if _is_ieee(a):
        return a / b
    scale = _moderating_scale(absolute(b), 100, 32)
    divisor = b * scale
    reciprocal = 1 / divisor
    rough = a * reciprocal
    refined = fma(fma(-rough, divisor, a), reciprocal, rough)
    # Refining turns an infinity into NaN, and loses the sign of a zero.
    return select(absolute(refined) > 0, refined, rough) * scale


def sqrt(x: Value) -> Value:
    rough = x.builder.apply(Math.SQRT, x)
    if _is_ieee(x):
        return rough
    refined = fma(fma(-rough, rough, x), x.builder.apply(Math.RSQRT, x) * 0.5, rough)
    return select(refined > 0, refined, rough)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x) if _is_ieee(x) else x.builder.apply(Math.RSQRT, x)


@subroutine
def hypot(x: Value, y: Value) -> Value:
    bias = layout_of(x).bias
    x, y = absolute(x), absolute(y)
    scale = _moderating_scale(select(x > y, x, y), bias * 4 // 10, bias * 7 // 10)
    a, b = x * scale, y * scale
    length = divide(sqrt(fma(a, a, b * b)), scale)
    return select(x.equals(math.inf) | y.equals(math.inf), math.inf, length)


def fields(x: Value) -> tuple[Value, Value]:
    """The integer significand and the biased uint32 exponent, without the sign."""
    layout = layout_of(x)
    bits = bits_of(x) & layout.sign_bit - 1
    exponent = x.builder.max(bits >> layout.fraction_bits, 1)
    return bits - (exponent - 1 << layout.fraction_bits), exponent.to(dtypes.uint32)


@subroutine
def _multiply_modulo(a: Value, b: Value, modulus: Value) -> Value:
    """For significands below the modulus, or twice it.

    Floats give the quotient to within a few units, so the remainder fits the wrapped product.
    """
    dtype = layout_of(a).dtype
    quotient = (a.to(dtype) * b.to(dtype) / modulus.to(dtype)).to(a.dtype)
    return (a * b - (quotient - 32) * modulus) % modulus


@subroutine
def _modulo(x: Value, y: Value, from_above: Value) -> Value:
    """The distance from |x| down, or up, to a multiple of |y|. |x| is not the smaller.

    Exact: the significand of `x`, times a power of two, modulo the significand of `y`.
    """
    builder, layout = x.builder, layout_of(x)
    (top, top_exponent), (modulus, exponent) = fields(x), fields(y)
    modulus = builder.max(modulus, 1)
    gap = builder.max(top_exponent, exponent) - exponent
    squarings = (2 * (layout.bias + 1) // layout.bits).bit_length() - 1
    power = (like(top, 1) << (gap >> squarings)) % modulus
    for bit in reversed(range(squarings)):
        power = _multiply_modulo(power, power << (gap >> bit & 1), modulus)
    rest = _multiply_modulo(top % modulus, power, modulus)
    rest = select(from_above & rest.differs(0), modulus - rest, rest).to(x.dtype)
    unit = power_of_two(exponent.to(dtypes.int32) - layout.bias, layout)
    return rest * 2.0**-layout.fraction_bits * unit


def _where_defined(x: Value, y: Value, result: Value) -> Value:
    return select((absolute(x) < math.inf) & (absolute(y) > 0), result, math.nan)


@subroutine
def fmod(x: Value, y: Value) -> Value:
    rest = with_sign_of(_modulo(x, y, x.builder.literal(False, dtypes.bool)), x)
    return _where_defined(x, y, select(absolute(x) < absolute(y), x, rest))


def _crosses_zero(rest: Value, y: Value) -> Value:
    return rest.differs(0) & ((y < 0) ^ (rest < 0))


@subroutine
def remainder(x: Value, y: Value) -> Value:
    """Python's `x % y`. It avoids `fmod`, whose result may be flushed where this one is normal."""
    crosses = _crosses_zero(x, y)
    rest = select(absolute(x) < absolute(y), select(crosses, x + y, x), _modulo(x, y, crosses))
    return _where_defined(x, y, copysign(rest, y))


@subroutine
def floor_divide(x: Value, y: Value) -> Value:
    """Consistent with `remainder`, as in Python: 1 // 0.1 is 9."""
    rest, plain = fmod(x, y), divide(x, y)
    quotient = divide(x - rest, y)
    quotient = select(_crosses_zero(rest, y), quotient - 1, quotient)
    whole = to_whole(Math.FLOOR, quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y.equals(0), plain, copysign(whole, plain))


def sign(x: Value) -> Value:
    return select(absolute(x) > 0, copysign(like(x, 1), x), absolute(x))


def next_bits(start: Value, target: Value, width: int) -> Value:
    """The float of `width` bits after `start` in the direction of `target`, all as their bits.

    Comparing bits keeps denormals apart where the device would take them for zero.
    """
    sign_bit = 1 << width - 1
    size, target_size = start & sign_bit - 1, target & sign_bit - 1
    outwards = ((start ^ target) < sign_bit) & (size < target_size)
    moved = select(outwards, start + 1, start - 1)
    moved = select(size.equals(0), target & sign_bit | 1, moved)
    return select(start.equals(target) | (size | target_size).equals(0), target, moved)
