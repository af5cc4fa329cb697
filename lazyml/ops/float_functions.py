"""The parts of floating-point numbers, and special functions that are made of elementary ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.conversion import TensorLike, as_tensor, asarray, bitcast, cast, common_device
from lazyml.ops.elementwise import (
    abs,
    bitwise_and,
    clip,
    copysign,
    exp,
    exp2,
    floor_divide,
    isfinite,
    isinf,
    isnan,
    log1p,
    maximum,
    minimum,
    nextafter,
    pow,
    remainder,
    rsqrt,
    sin,
    subtract,
    trunc,
    where,
)
from lazyml.ops.operands import inexact, integers, require_real, widened
from lazyml.tensor.building import constant
from lazyml.tensor.tensor import Tensor


def _reals(name: str, *values: TensorLike) -> tuple[DType, list[Tensor]]:
    dtype, operands = widened(*values)
    require_real(name, dtype)
    return dtype, operands


def _layout(dtype: DType) -> tuple[DType, int, int]:
    """The integer dtype of a float's bits, how many are fraction bits, and the exponent's bias."""
    return (dtypes.int64, 52, 1023) if dtype is dtypes.float64 else (dtypes.int32, 23, 127)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """`x * 2 ** exponent` in three steps, of which only the last can round."""
    word, digits, bias = _layout(x.dtype)
    lowest = 1 - bias
    for _ in range(2):
        step = where(exponent > bias, bias, where(exponent < lowest, lowest + digits + 1, 0))
        x = x * bitcast(cast(step + bias, word) << digits, x.dtype)
        exponent = exponent - cast(step, exponent.dtype)
    return x * bitcast(cast(clip(exponent, lowest, bias) + bias, word) << digits, x.dtype)


def ldexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * 2 ** x2` for integers `x2`, rounded once. It undoes `frexp`."""
    device = common_device(x1, x2)
    dtype, (x,) = _reals("ldexp", as_tensor(x1, device))
    exponent = clip(integers("ldexp", x2, x), -4096, 4096)
    return cast(_scaled(x, cast(exponent, dtypes.int32)), dtype)


def frexp(x: TensorLike, /) -> tuple[Tensor, Tensor]:
    """The mantissas, of magnitude in [0.5, 1), and int32 exponents with `x == m * 2 ** e`.

    Zero, the infinities and NaN are their own mantissas, with the exponent 0.
    """
    dtype, (x,) = _reals("frexp", x)
    word, digits, bias = _layout(x.dtype)
    is_small = abs(x) < 1  # and so perhaps subnormal
    bits = bitcast(where(is_small, abs(x) * 2.0**digits, abs(x)), word)
    exponent = cast(bits >> digits, dtypes.int32) - cast(is_small, dtypes.int32) * digits
    exponent = where(isfinite(x) & (x != 0), exponent - (bias - 1), 0)
    return cast(_scaled(x, -exponent), dtype), exponent


def modf(x: TensorLike, /) -> tuple[Tensor, Tensor]:
    """The fractional and the whole part of each element. Both have its sign."""
    dtype, (x,) = _reals("modf", x)
    fraction = where(isinf(x), 0, x - trunc(x))
    return cast(copysign(fraction, x), dtype), cast(trunc(x), dtype)


def divmod(x1: TensorLike, x2: TensorLike, /) -> tuple[Tensor, Tensor]:
    """`x1 // x2` and `x1 % x2`."""
    return floor_divide(x1, x2), remainder(x1, x2)


def spacing(x: TensorLike, /) -> Tensor:
    """The step from each element to the next float away from zero. An infinity gives NaN."""
    x = as_tensor(x)
    x = cast(x, inexact(x.dtype))._snapshot()
    far = constant(x.dtype.highest, x.dtype, x.device)
    return subtract(nextafter(x, where(x < 0, -far, far)), x)


def fabs(x: TensorLike, /) -> Tensor:
    """The magnitude of each real element, as a float."""
    dtype, (x,) = _reals("fabs", x)
    return cast(abs(x), dtype)


def isposinf(x: TensorLike, /) -> Tensor:
    """Whether each element is positive infinity."""
    x = as_tensor(x)
    require_real("isposinf", x.dtype)
    return bitwise_and(isinf(x), x > 0)


def isneginf(x: TensorLike, /) -> Tensor:
    """Whether each element is negative infinity."""
    x = as_tensor(x)
    require_real("isneginf", x.dtype)
    return bitwise_and(isinf(x), x < 0)


def heaviside(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The step function: 0 where `x1` is negative, 1 where it is positive, and `x2` at 0."""
    dtype, (x, at_zero) = _reals("heaviside", x1, x2)
    return cast(where(x == 0, at_zero, where(isnan(x), x, cast(x > 0, x.dtype))), dtype)


def float_power(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2` in double precision, whatever the operands' dtypes."""
    device = common_device(x1, x2)
    kinds = (as_tensor(x, device).dtype for x in (x1, x2))
    dtype = dtypes.promote(*(dtypes.promote(kind, dtypes.float64) for kind in kinds))
    return pow(asarray(x1, dtype, device=device), asarray(x2, dtype, device=device))


def cbrt(x: TensorLike, /) -> Tensor:
    """The real cube root of each element, which has its sign."""
    dtype, (x,) = _reals("cbrt", x)
    root = copysign(pow(abs(x), 1 / 3), x)
    # A third is no float, so a step of Newton's method restores the last digits.
    regular = isfinite(root) & (root != 0)
    guess, cube = where(regular, root, 1), where(regular, x, 1)
    return cast(where(regular, guess - (guess - cube / (guess * guess)) / 3, root), dtype)


def logaddexp2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log2(2 ** x1 + 2 ** x2)`, without overflow."""
    dtype, operands = _reals("logaddexp2", x1, x2)
    high, low = maximum(*operands), minimum(*operands)
    gap = where(isinf(high) & (high == low), 0, low - high)
    return cast(high + log1p(exp2(gap)) * (1 / math.log(2)), dtype)


def series(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """A power series in `x`, from its constant term up. The numbers become text in the kernel."""
    *lower, total = (constant(number, x.dtype, x.device) for number in coefficients)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def sinc(x: TensorLike) -> Tensor:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0."""
    dtype, (x,) = widened(x)
    angle = x * math.pi
    # Near 0 the quotient's gradient would lose its digits.
    is_near = abs(angle) < 0.5
    near, far = where(is_near, angle, 0), where(is_near, 1, angle)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
    return cast(where(is_near, series(terms, near * near), sin(far) / far), dtype)


def i0(x: TensorLike) -> Tensor:
    """The modified Bessel function of the first kind and of order 0."""
    dtype, (x,) = _reals("i0", x)
    # The power series below a border, and the asymptotic series above it.
    border, count = (20.0, 40) if x.dtype is dtypes.float64 else (10.0, 20)
    rising = [((border / 2) ** k / math.factorial(k)) ** 2 for k in range(count)]
    falling = [
        math.prod((2 * j + 1) ** 2 / (8 * border * (j + 1)) for j in range(k))
        for k in range(count * 2 // 3)
    ]
    is_near = abs(x) < border
    near, far = where(is_near, x, 0) / border, where(is_near, border, abs(x))
    half = exp(far / 2)  # in two factors, since `exp(far)` overflows before the result does
    large = half * series(falling, border / far) * rsqrt(far * math.tau) * half
    return cast(where(is_near, series(rising, near * near), where(isinf(x), far, large)), dtype)
