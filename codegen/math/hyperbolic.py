"""The hyperbolic functions, their inverses, and the error function, which is shaped like tanh."""

from __future__ import annotations

import math

from lazyml.codegen.kernel_ir.builder import Value, subroutine
from lazyml.codegen.math import coefficients
from lazyml.codegen.math.arithmetic import divide, sqrt
from lazyml.codegen.math.exponential import LOG2_E, accurate_exp, exp, fast_exp, log1p, rough_exp2
from lazyml.codegen.math.floats import (
    absolute,
    copysign,
    exact_product,
    fma,
    like,
    odd_polynomial,
    polynomial,
    select,
)
from lazyml.ir import dtypes

#: Beyond this, x^2 + 1 is x^2 in either precision.
_LARGE = 2.0**28


@subroutine
def sinh(x: Value) -> Value:
    size = absolute(x)
    half = accurate_exp(size, shift=-1)
    near_zero = odd_polynomial(size, coefficients.SINH)
    return copysign(select(size < 1, near_zero, half - 0.25 / half), x)


@subroutine
def cosh(x: Value) -> Value:
    half = accurate_exp(absolute(x), shift=-1)
    return half + 0.25 / half


@subroutine
def tanh(x: Value) -> Value:
    size = absolute(x)
    if x.dtype is dtypes.float32:  # where the argument's rounding matters, the result is 1
        growth = rough_exp2(size * (2 * LOG2_E))
    else:
        growth = exp(size * 2)
    far = fma(1 / (growth + 1), -2, 1)
    return copysign(select(size >= 0.625, far, odd_polynomial(size, coefficients.TANH)), x)


def _log_of_twice_or(size: Value, less_one: Value) -> Value:
    """log(2 * size) for a large size, whose square would overflow, or else log1p(less_one)."""
    large = size > _LARGE
    return log1p(select(large, size - 1, less_one)) + select(large, like(size, math.log(2)), 0)


@subroutine
def asinh(x: Value) -> Value:
    size = absolute(x)
    less_one = fma(size, size / (sqrt(fma(size, size, 1)) + 1), size)
    return copysign(_log_of_twice_or(size, less_one), x)


@subroutine
def acosh(x: Value) -> Value:
    excess = x - 1
    result = _log_of_twice_or(x, excess + sqrt(excess * (x + 1)))
    return select(x >= 1, result, math.nan)


@subroutine
def atanh(x: Value) -> Value:
    size = absolute(x)
    return copysign(log1p(divide(size * 2, 1 - size)) * 0.5, x)


def _erf_near_zero(x: Value, scaled: Value) -> Value:
    """erf(x), scaled by the power of two that `scaled` is of `x`."""
    return fma(scaled, polynomial(x * x, coefficients.ERF), scaled)


def _erfc_far(size: Value) -> Value:
    """erfc(size), for a size of at least a half."""
    size = select(size > 28, 28, size)  # where even float64 has run out
    square = exact_product(size, size)
    scaled = divide(polynomial(divide(size - 2, size + 2), coefficients.ERFC), size + 2)
    return fast_exp(-square.high, -square.low) * scaled


@subroutine
def erf(x: Value) -> Value:
    builder, size = x.builder, absolute(x)
    if x.dtype is dtypes.float32:
        bounded = builder.min(size, 4)
        tail = rough_exp2(polynomial(bounded, coefficients.ERF_TAIL))
    else:
        tail = _erfc_far(size)
    # The product is an eighth of a small size, and an unfused fma may flush a subnormal one.
    near_zero = _erf_near_zero(size, size * 8) * 0.125
    return copysign(select(size >= 1, 1 - tail, near_zero), x)


@subroutine
def erfc(x: Value) -> Value:
    size = absolute(x)
    tail = _erfc_far(size)
    return select(size >= 0.5, select(x < 0, 2 - tail, tail), 1 - _erf_near_zero(x, x))
