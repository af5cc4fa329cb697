"""Arithmetic, comparisons and elementary functions of each element."""

from __future__ import annotations

import math
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.complex_numbers import complex_of
from lazyml.ops.conversion import cast
from lazyml.ops.operands import alike
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import (
    as_element,
    as_operand,
    compares,
    computes,
    in_dtype,
    require_float,
    rounded,
    scaled,
    selects,
)
from lazyml.torch.lowering import Result
from lazyml.torch.table import lowers

# Operators that mean what our function of the same name does

for _name in (
    "sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf erfc sinc deg2rad rad2deg "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh atan2 hypot logaddexp2"
).split():
    computes(_name)(getattr(ops, _name))
for _name in "floor ceil trunc maximum minimum fmax fmin nextafter gcd lcm".split():
    selects(_name)(getattr(ops, _name))
for _name in (
    "abs signbit isnan isinf isposinf isneginf logical_not logical_and logical_or logical_xor"
).split():
    lowers(_name)(getattr(ops, _name))
for _name in "bitwise_and bitwise_or bitwise_xor".split():
    selects(f"{_name}.Tensor {_name}.Scalar {_name}.Scalar_Tensor")(getattr(ops, _name))

# Those that have another name

computes("mul.Tensor mul.Scalar")(ops.multiply)
computes("div.Tensor div.Scalar")(ops.divide)
computes("floor_divide floor_divide.Scalar")(ops.floor_divide)
computes("round.decimals")(ops.round)
selects("round")(ops.rint)
selects("neg")(ops.negative)
selects("copysign.Tensor copysign.Scalar")(ops.copysign)
selects("bitwise_not")(ops.bitwise_invert)
selects("_conj_physical")(ops.conj)
lowers("complex")(complex_of)
lowers("frexp.Tensor")(ops.frexp)
for _name, _short in ("bitwise_left_shift", "__lshift__"), ("bitwise_right_shift", "__rshift__"):
    _forms = f"{_name}.Tensor {_name}.Tensor_Scalar {_name}.Scalar_Tensor"
    selects(f"{_forms} {_short}.Tensor {_short}.Scalar")(getattr(ops, _name))
for _name, _function in {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}.items():
    compares(f"{_name}.Tensor {_name}.Scalar")(_function)


# Arithmetic. An operand that is typed `Any` may be a Python number.


@computes("add.Tensor add.Scalar")
def add(x: Any, y: Any, alpha: Any) -> Tensor:
    return ops.add(x, scaled(alike(y, x)[0], alpha))


@computes("sub.Tensor sub.Scalar")
def subtract(x: Any, y: Any, alpha: Any) -> Tensor:
    return ops.subtract(x, scaled(alike(y, x)[0], alpha))


@computes("rsub.Tensor rsub.Scalar")
def subtract_from(x: Any, y: Any, alpha: Any) -> Tensor:
    return subtract(y, x, alpha)


@computes("addcmul")
def add_product(x: Tensor, first: Tensor, second: Tensor, *, value: Any) -> Tensor:
    return x + scaled(first, value) * second


@computes("addcdiv")
def add_quotient(x: Tensor, first: Tensor, second: Tensor, *, value: Any) -> Tensor:
    return x + scaled(first / second, value)


@lowers("div.Tensor_mode div.Scalar_mode")
def divide(first: Any, second: Any, *, rounding_mode: str | None, result: Result) -> Tensor:
    x, y = alike(as_operand(first, result.dtype), as_operand(second, result.dtype))
    if rounding_mode != "trunc":
        return x // y if rounding_mode == "floor" else x / y
    if not x.dtype.is_inexact:
        return (x - ops.fmod(x, y)) // y
    # PyTorch rounds a quotient of halves first, unless the divisor is one number.
    return ops.trunc(cast(x / y, result.dtype) if y.ndim else x / y)


@selects("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(x: Any, y: Any) -> Tensor:
    return ops.remainder(*alike(x, y))


@selects("fmod.Tensor fmod.Scalar")
def fmod(x: Any, y: Any) -> Tensor:
    return ops.fmod(*alike(x, y))


@computes("frac")
def fraction(x: Tensor) -> Tensor:
    return x - ops.trunc(x)


@computes("lerp.Tensor lerp.Scalar")
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """It steps from the nearer end, so that both are met exactly."""
    require_float("lerp", start.dtype, or_complex=True)
    weight, span = alike(weight, end - start)
    is_near = abs(weight) < 0.5
    return ops.where(is_near, start, end) + ops.where(is_near, weight, weight - 1) * span


@computes("pow.Tensor_Tensor pow.Scalar")
def power(base: Any, exponent: Tensor) -> Tensor:
    x, y = alike(base, exponent)
    if y.dtype.kind != "int":
        return x**y
    return ops.where(y >= 0, x ** ops.maximum(y, 0), ops.where(abs(x) == 1, x ** (y & 1), 0))


@lowers("pow.Tensor_Scalar")
def power_of_number(x: Tensor, exponent: Any, *, result: Result) -> Tensor:
    x = as_operand(x, result.dtype)
    if exponent in (0, 1):
        return x if exponent else ops.ones_like(x)
    if not x.dtype.is_inexact and exponent < 0:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    if exponent in (-0.5, -2):
        return ops.rsqrt(x) if exponent == -0.5 else ops.reciprocal(x * x)
    return ops.pow(x, exponent)


@selects("sign sgn")
def sign(x: Tensor) -> Tensor:
    """That of NaN is 0."""
    if x.dtype is dtypes.bool:
        return x
    return ops.sign(x) if x.dtype.is_complex else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@computes("logaddexp")
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return ops.logaddexp(x, y)
    is_less = ops.real(x) < ops.real(y)
    low, high = ops.where(is_less, x, y), ops.where(is_less, y, x)
    return ops.where(ops.real(low) == -math.inf, high, high + ops.log1p(ops.exp(low - high)))


# Choosing


@lowers("where.self")
def where(condition: Tensor, x: Any, y: Any, *, result: Result) -> Tensor:
    return ops.where(condition, in_dtype(x, result.dtype), in_dtype(y, result.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got dtype {mask.dtype}")
    return ops.where(mask, as_element(value, x), x)


@lowers("clamp clamp.Tensor clamp_min clamp_min.Tensor hardtanh")
def clamp(x: Tensor, low: Any, high: Any = None, *, result: Result) -> Tensor:
    x = in_dtype(x, result.dtype)
    for bound, limit in (low, ops.maximum), (high, ops.minimum):
        if isinstance(bound, int | float):
            bound = rounded(bound, dtypes.accumulator(x.dtype))
        if bound is not None:
            x = limit(x, in_dtype(bound, x.dtype))
    return x


@lowers("clamp_max clamp_max.Tensor")
def clamp_max(x: Tensor, high: Any, *, result: Result) -> Tensor:
    return clamp(x, None, high, result=result)


@selects("heaviside")
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return ops.where(x == 0, at_zero, cast(x > 0, x.dtype))


@selects("nan_to_num")
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    return ops.nan_to_num(x, nan=0.0 if nan is None else nan, posinf=high, neginf=low)


# Complex numbers


@lowers("angle")
def angle(x: Tensor, *, result: Result) -> Tensor:
    if x.dtype.is_complex:
        return ops.angle(x)
    x = as_operand(x, result.dtype)
    return ops.where(ops.isnan(x), x, cast(x < 0, x.dtype) * math.pi)


@lowers("polar")
def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return complex_of(radius * ops.cos(angle), radius * ops.sin(angle))


@lowers("conj_physical_", meta=False)
def conjugate_in_place(x: Tensor) -> None:
    """PyTorch's kernel for every device calls one that only its own devices have."""
    x[...] = ops.conj(x)
