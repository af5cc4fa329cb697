"""Elementwise functions and comparisons that are written with the primitive ones."""

from __future__ import annotations

import math

from lazyml.ir import dtypes
from lazyml.ops.complex_numbers import complex_of, imag, real
from lazyml.ops.conversion import (
    TensorLike,
    as_tensor,
    as_tensors,
    asarray,
    cast,
    common_device,
    copy,
)
from lazyml.ops.data_types import finfo
from lazyml.ops.elementwise import (
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    exp,
    isfinite,
    isinf,
    isnan,
    log1p,
    maximum,
    minimum,
    where,
)
from lazyml.ops.promotion import (
    in_domain,
    in_dtype,
    prepare,
    promoted_dtype,
)
from lazyml.tensor.tensor import Tensor


def deg2rad(x: TensorLike, /) -> Tensor:
    """Convert angles from degrees to radians."""
    return as_tensor(x) * (math.pi / 180)


def rad2deg(x: TensorLike, /) -> Tensor:
    """Convert angles from radians to degrees."""
    return as_tensor(x) * (180 / math.pi)


def fmax(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The larger of each pair of elements. Unlike `maximum`, it prefers a number to NaN."""
    return _unless_nan(maximum(x1, x2), x1, x2)


def fmin(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The smaller of each pair of elements. Unlike `minimum`, it prefers a number to NaN."""
    return _unless_nan(minimum(x1, x2), x1, x2)


def _unless_nan(result: Tensor, x1: TensorLike, x2: TensorLike) -> Tensor:
    first, second = (asarray(x, result.dtype, device=result.device) for x in (x1, x2))
    return where(isnan(first), second, where(isnan(second), first, result))


def nan_to_num(
    x: TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN by `nan`, and the infinities by `posinf` and `neginf`.

    Those two default to the highest and the lowest finite number of the dtype.
    """
    x = as_tensor(x)
    if x.dtype.is_complex:
        parts = (real(x), imag(x))
        return complex_of(*(nan_to_num(p, nan=nan, posinf=posinf, neginf=neginf) for p in parts))
    if not x.dtype.is_float:
        return copy(x)
    limits = finfo(x)
    result = where(x == math.inf, limits.max if posinf is None else posinf, x)
    result = where(x == -math.inf, limits.min if neginf is None else neginf, result)
    return where(isnan(x), nan, result)


def isclose(
    x1: TensorLike,
    x2: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether `abs(x1 - x2) <= atol + rtol * abs(x2)`, for each pair of elements.

    An infinity is close only to itself, and two NaNs are close if `equal_nan`.
    """
    wide = dtypes.promote(promoted_dtype(*prepare((x1, x2))), dtypes.float32)
    device = common_device(x1, x2)
    first, second = (asarray(x, wide, device=device) for x in (x1, x2))
    close = (abs(first - second) <= atol + rtol * abs(second)) & isfinite(second) | (
        first == second
    )
    return close | isnan(first) & isnan(second) if equal_nan else close


def allclose(
    x1: TensorLike,
    x2: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """Whether `isclose` holds everywhere, as a Python bool. It waits for the device."""
    return bool(isclose(x1, x2, rtol, atol, equal_nan).all())


def array_equal(x1: TensorLike, x2: TensorLike, /, equal_nan: bool = False) -> bool:
    """Whether the shapes and all elements are equal, as a Python bool. It waits for the device.

    With `equal_nan`, two NaNs count as equal.
    """
    first, second = as_tensors(x1, x2)
    if first.shape != second.shape:
        return False
    same = first == second
    return bool((same | isnan(first) & isnan(second) if equal_nan else same).all())


def _truths(*values: TensorLike) -> list[Tensor]:
    return [cast(x, dtypes.bool) for x in as_tensors(*values)]


def logical_not(x: TensorLike, /) -> Tensor:
    """Whether each element is zero or false."""
    return bitwise_invert(*_truths(x))


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether both of each pair of elements are non-zero."""
    return bitwise_and(*_truths(x1, x2))


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether at least one of each pair of elements is non-zero."""
    return bitwise_or(*_truths(x1, x2))


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether exactly one of each pair of elements is non-zero."""
    return bitwise_xor(*_truths(x1, x2))


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    values = prepare((x1, x2))
    dtype = in_domain("logaddexp", "float", promoted_dtype(*values))
    first, second = in_dtype(values, dtypes.accumulator(dtype))
    high, low = maximum(first, second), minimum(first, second)
    return cast(high + log1p(exp(where(isinf(high) & (high == low), 0, low - high))), dtype)
