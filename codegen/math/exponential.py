"""Exponentials, logarithms and powers."""

from __future__ import annotations

import math
from fractions import Fraction

from lazyml.codegen.kernel_ir.builder import Value, subroutine
from lazyml.codegen.kernel_ir.operations import Math
from lazyml.codegen.math import coefficients
from lazyml.codegen.math.floats import (
    LN2,
    LOG10_2,
    SINGLE,
    Pair,
    absolute,
    copysign,
    exact_product,
    exact_sum,
    fma,
    isnan,
    layout_of,
    ldexp,
    leading_part,
    like,
    pair_product,
    polynomial,
    power_of_two,
    select,
    signbit,
    to_whole,
)
from lazyml.ir import dtypes

LOG2_E = float(1 / LN2)
#: Adding this to a float32 rounds it to a whole number, and leaves that in the low bits.
_SHIFTER = 1.5 * 2**23
#: Below this, exp is zero in float32.
_LEAST_EXPONENT = -104


def _split_for_exponents(x: Value, constant: Fraction) -> tuple[float, float]:
    """A constant whose leading part times any exponent of `x` is exact."""
    layout = layout_of(x)
    return layout.split(constant, layout.fraction_bits - layout.bias.bit_length() - 1)


def _clamp(x: Value, limit: float) -> Value:
    """Limit `x` to ±`limit`. NaN becomes one of the limits."""
    return select(absolute(x) < limit, x, copysign(like(x, limit), x))


def _exp_reduced(x: Pair, exponent: Value) -> Value:
    """exp(x) * 2**exponent for |x| <= 0.35, to little more than half a unit in the last place."""
    rest = x.high * x.high * polynomial(x.high, coefficients.EXP)
    high, low = exact_sum(like(rest, 1), x.high)
    return ldexp(high + (low + fma(x.low, high, rest)), exponent.to(dtypes.int32))


def accurate_exp(x: Value, tail: Value | None = None, shift: int = 0) -> Value:
    """exp(x + tail) * 2**shift, where `tail` is about the last place of `x`."""
    bounded = _clamp(x, layout_of(x).bias)
    ln2_high, ln2_low = _split_for_exponents(x, LN2)
    whole = x.builder.apply(Math.RINT, bounded * LOG2_E)
    low = whole * -ln2_low
    if tail is not None:
        low = low + select(bounded.equals(x), tail, 0)
    reduced = exact_sum(fma(whole, -ln2_high, bounded), low)
    return select(isnan(x), x, _exp_reduced(reduced, whole + shift if shift else whole))


def _nearest_whole(x: Value, factor: float) -> tuple[Value, Value]:
    """A small float32 times a factor, rounded: as a float, and in the low bits of an int32."""
    shifted = fma(x, factor, _SHIFTER)
    return shifted - _SHIFTER, shifted.bitcast(dtypes.int32)


def _between(x: Value, low: float, high: float) -> Value:
    """Limit `x` to a range. NaN stays."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def rough_exp2(x: Value) -> Value:
    """2**x of a float32, to a few ulp, and zero where it is subnormal. A GPU has an instruction."""
    if not x.builder.capabilities.processor:
        return x.builder.apply(Math.EXP2, x)
    bounded = _between(x, -SINGLE.bias, SINGLE.bias + 1)
    whole, exponent = _nearest_whole(bounded, 1)
    rest = bounded - whole
    return fma(rest, polynomial(rest, coefficients.EXP2), 1) * power_of_two(exponent, SINGLE)


def rough_log2(x: Value) -> Value:
    return log2(x) if x.builder.capabilities.processor else x.builder.apply(Math.LOG2, x)


def _polynomial_exp(x: Value, tail: Value | None) -> Value:
    """exp(x + tail) of a float32, to about one ulp."""
    bounded = _between(x, _LEAST_EXPONENT, 89)
    whole, _ = _nearest_whole(bounded, LOG2_E)
    ln2_high, ln2_low = _split_for_exponents(x, LN2)
    rest = fma(whole, -ln2_low, fma(whole, -ln2_high, bounded))
    if tail is not None:
        rest = rest + select(bounded.equals(x), tail, 0)
    near_one = fma(fma(polynomial(rest, coefficients.EXP), rest, 1), rest, 1)
    # A product that underflows takes Intel's processors a hundred cycles, and masks make many.
    return ldexp(select(x < _LEAST_EXPONENT, 0, near_one), whole.to(dtypes.int32))


def fast_exp(x: Value, tail: Value | None = None) -> Value:
    """The device's exp2, corrected for the rounding of its argument, which costs up to 64 ulp.

    That argument is cut to 16 bits, so that its product with 8 bits of ln 2 is exact.
    """
    if x.dtype is dtypes.float64:
        return accurate_exp(x, tail)
    if x.builder.capabilities.processor:
        return _polynomial_exp(x, tail)
    power = leading_part(x * LOG2_E, 16)
    ln2_high, ln2_low = SINGLE.split(LN2, 8)
    missed = fma(power, -ln2_low, fma(power, -ln2_high, x))
    missed = missed if tail is None else missed + tail
    correction = fma(missed, fma(missed, 0.5, 1), 1)
    return x.builder.apply(Math.EXP2, power) * select(correction < 2, correction, 1)


@subroutine
def exp(x: Value) -> Value:
    return fast_exp(x)


@subroutine
def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


@subroutine
def rough_exp(x: Value) -> Value:
    return exp(x) if x.dtype is dtypes.float64 else rough_exp2(x * LOG2_E)


@subroutine
def rough_sigmoid(x: Value) -> Value:
    return 1 / (rough_exp(-x) + 1)


@subroutine
def exp2(x: Value) -> Value:
    if x.dtype is dtypes.float32 and not x.builder.capabilities.processor:
        return x.builder.apply(Math.EXP2, x)
    bounded = _clamp(x, layout_of(x).bias + 77)
    whole = x.builder.apply(Math.RINT, bounded)
    reduced = Pair((bounded - whole) * float(LN2), like(x, 0))
    return select(isnan(x), x, _exp_reduced(reduced, whole))


@subroutine
def expm1(x: Value) -> Value:
    near_zero = copysign(fma(x, x * polynomial(x, coefficients.EXPM1), x), x)
    return select(absolute(x) < 1, near_zero, accurate_exp(x) - 1)


def _decompose(x: Value) -> tuple[Value, Value]:
    """(f, e) such that a positive `x` is (1 + f) * 2**e, with 1 + f within a factor √2 of 1."""
    layout = layout_of(x)
    denormal = x < layout.smallest_normal
    bits = select(denormal, x * 2.0**layout.bits, x).bitcast(layout.signed)
    exponent = bits - layout.bits_of(math.sqrt(0.5)) >> layout.fraction_bits
    fraction = (bits - (exponent << layout.fraction_bits)).bitcast(x.dtype) - 1
    whole = exponent.to(dtypes.int32).to(x.dtype)
    return fraction, select(denormal, whole - layout.bits, whole)


def _log1p_reduced(f: Value) -> Value:
    """2 atanh(s) for s = f / (2 + f), arranged so that the error of `s` counts little."""
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(square + square, polynomial(square, coefficients.ATANH), -f), f)


def _with_log_limits(x: Value, result: Value) -> Value:
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def _add_multiple(rest: Value, exponent: Value, constant: Fraction) -> Value:
    high, low = _split_for_exponents(rest, constant)
    return fma(exponent, high, fma(exponent, low, rest))


@subroutine
def log(x: Value) -> Value:
    fraction, exponent = _decompose(x)
    return _with_log_limits(x, _add_multiple(_log1p_reduced(fraction), exponent, LN2))


@subroutine
def log2(x: Value) -> Value:
    fraction, exponent = _decompose(x)
    return _with_log_limits(x, fma(_log1p_reduced(fraction), LOG2_E, exponent))


@subroutine
def log10(x: Value) -> Value:
    fraction, exponent = _decompose(x)
    rest = _log1p_reduced(fraction) * float(LOG10_2 / LN2)
    return _with_log_limits(x, _add_multiple(rest, exponent, LOG10_2))


@subroutine
def log1p(x: Value) -> Value:
    rounded = x + 1
    fraction, exponent = _decompose(rounded)
    near_zero = exponent.equals(0)
    lost = select(near_zero, 0, (x - (rounded - 1)) / rounded)
    rest = _log1p_reduced(select(near_zero, x, fraction)) + lost
    return _with_log_limits(rounded, copysign(_add_multiple(rest, exponent, LN2), x))


def _log_pair(x: Value) -> Pair:
    """The logarithm of a positive, finite `x`, with a dozen more bits than a float holds."""
    layout = layout_of(x)
    f, exponent = _decompose(x)
    divisor = exact_sum(like(f, 2), f)
    reciprocal = 1 / divisor.high
    rough = f * reciprocal
    back = exact_product(rough, divisor.high)
    s = Pair(rough, fma(-rough, divisor.low, f - back.high - back.low) * reciprocal)

    # atanh(s) = s + s^3 (1/3 + s^2 P(s^2))
    square = pair_product(s, s)
    third_high, third_low = layout.split(Fraction(1, 3), layout.fraction_bits)
    rest = fma(square.high, polynomial(square.high, coefficients.ATANH_TAIL), third_low)
    cubic = pair_product(pair_product(square, s), exact_sum(like(f, third_high), rest))
    atanh = exact_sum(s.high, cubic.high)

    ln2_high, ln2_low = _split_for_exponents(x, LN2)
    total = exact_sum(exponent * ln2_high, atanh.high * 2)
    low = fma(atanh.low + (s.low + cubic.low), 2, total.low)
    return exact_sum(total.high, fma(exponent, ln2_low, low))


@subroutine
def power(x: Value, y: Value) -> Value:
    """`x ** y`, accurate enough to be exact where a float can hold the result, as for 3**3."""
    size = absolute(x)
    logarithm = _log_pair(size)
    high, low = exact_product(_with_log_limits(size, logarithm.high), y)
    result = accurate_exp(high, fma(logarithm.low, y, low))
    result = select(y.equals(0) | size.equals(1) & ~(isnan(y) & (x < 0)), 1, result)

    fractional = to_whole(Math.TRUNC, y).differs(y)
    odd = ~fractional & to_whole(Math.TRUNC, y * 0.5).differs(y * 0.5)
    result = select(odd & signbit(x), -result, result)
    return select(fractional & (x < 0) & (size < math.inf), math.nan, result)
