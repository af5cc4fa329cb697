"""Polynomials as vectors of coefficients, with that of the highest power first."""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np

from lazyml import linalg, ops
from lazyml.ir import dtypes
from lazyml.numerics.convolution import convolve
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, cast, common_device
from lazyml.ops.operands import alike, inexact, widened
from lazyml.tensor.tensor import Tensor


def _coefficients(p: TensorLike) -> Tensor:
    x: Tensor = ops.atleast_1d(p)
    if x.ndim != 1:
        raise ValueError(f"the coefficients of a polynomial are a vector, not of shape {x.shape}")
    return x


def _order(m: int) -> int:
    if operator.index(m) < 0:
        raise ValueError(f"the order must not be negative, and is {m}")
    return m


def vander(x: TensorLike, N: int | None = None, increasing: bool = False) -> Tensor:  # noqa: N803
    """The matrix with a row of `N` powers for each element of a vector, by default square.

    The powers fall to 0 along a row, or with `increasing` rise from it.
    """
    x = as_tensor(x)
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, not shape {x.shape}")
    exponents = ops.arange(len(x) if N is None else _order(N), device=x.device)
    powers = ops.cumprod(ops.where(exponents > 0, x[:, None], 1), 1)
    return powers if increasing else ops.flip(powers, 1)


def polyval(p: TensorLike, x: TensorLike) -> Tensor:
    """The value of a polynomial at each element of `x`, by Horner's rule.

    >>> lm.polyval([2, 0, 1], 3).item()
    19
    """
    p, x = alike(*as_tensors(p, x))
    dtype, wide = x.dtype, dtypes.accumulator(x.dtype)
    total, x = ops.zeros_like(x, wide), cast(x, wide)
    for coefficient in ops.unstack(cast(p, wide)):
        total = total * x + coefficient
    return cast(total, dtype)


def _aligned(a1: TensorLike, a2: TensorLike) -> list[Tensor]:
    pair = list(map(_coefficients, as_tensors(a1, a2)))
    return [ops.pad(p, (max(map(len, pair)) - len(p), 0)) for p in pair]


def polyadd(a1: TensorLike, a2: TensorLike) -> Tensor:
    """The sum of two polynomials."""
    return ops.add(*_aligned(a1, a2))


def polysub(a1: TensorLike, a2: TensorLike) -> Tensor:
    """The first polynomial less the second."""
    return ops.subtract(*_aligned(a1, a2))


def _without_leading(p: Tensor, is_zero: Tensor) -> Tensor:
    """Drop the first coefficients that count as zero, but keep one. Their number is read."""
    return p[int(ops.cumprod(is_zero[:-1]).sum()) :].copy()


def polymul(a1: TensorLike, a2: TensorLike) -> Tensor:
    """The product of two polynomials, without leading zeros, whose number is read from the device.

    `convolve` gives the same product with them, and reads nothing.
    """
    first, second = (_without_leading(p, p == 0) for p in map(_coefficients, as_tensors(a1, a2)))
    return convolve(first, second)


def polydiv(u: TensorLike, v: TensorLike) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder of two polynomials.

    The remainder loses its leading coefficients below 1e-8, whose number is read from the device.
    """
    dtype, (rest, divisor) = widened(*map(_coefficients, as_tensors(u, v)))
    digits = []
    while len(rest) >= len(divisor):
        digits.append(rest[0] / divisor[0])
        rest = rest[1:] - ops.pad(digits[-1] * divisor[1:], (0, len(rest) - len(divisor)))
    zero = ops.zeros(1, rest.dtype, device=rest.device)
    rest = _without_leading(rest, abs(rest) <= 1e-8) if len(rest) else zero
    return cast(ops.stack(digits) if digits else zero, dtype), cast(rest, dtype)


def polyder(p: TensorLike, m: int = 1) -> Tensor:
    """The `m`th derivative of a polynomial."""
    p = _coefficients(p)
    dtype = p.dtype.real if p.dtype.is_inexact or p.dtype is dtypes.uint64 else dtypes.int64
    for _ in range(_order(m)):
        p = p[:-1] * ops.arange(len(p) - 1, 0, -1, dtype, device=p.device)
    return ops.copy(p)


def polyint(p: TensorLike, m: int = 1, k: TensorLike = None) -> Tensor:
    """The `m`th antiderivative of a polynomial.

    `k` is the constant that each integration adds, or one for each in turn, and 0 by default.
    """
    dtype, (p, k) = widened(_coefficients(p), 0 if k is None else k)
    k = ops.flatten(k)
    if k.size < _order(m) and k.size != 1:
        raise ValueError(f"{m} integrations need one constant or {m}, not {k.size}")
    for turn in range(m):
        powers = ops.arange(len(p), 0, -1, p.dtype.real, device=p.device)
        p = ops.concat([p / powers, k[turn % k.size, None]])
    return cast(p, dtype).copy()


def poly(seq_of_zeros: TensorLike) -> Tensor:
    """The polynomial with these roots and a leading 1, or a square matrix's characteristic one.

    Complex roots in conjugate pairs give real coefficients, which is read from the device.
    """
    zeros: Tensor = ops.atleast_1d(seq_of_zeros)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] > 0:
        coefficients = poly(linalg.eigvals(zeros))
        return coefficients if zeros.dtype.is_complex else ops.real(coefficients)
    if zeros.ndim != 1:
        raise ValueError(f"poly needs a vector or a square matrix, not shape {zeros.shape}")
    dtype, (zeros,) = widened(zeros)
    p = ops.ones(1, zeros.dtype, device=zeros.device)
    for zero in zeros:
        p = ops.pad(p, (0, 1)) - zero * ops.pad(p, (1, 0))
    if dtype.is_complex and ops.array_equal(ops.sort(zeros), ops.sort(ops.conj(zeros))):
        return ops.real(p)
    return cast(p, dtype)


def roots(p: TensorLike) -> Tensor:
    """The roots of a polynomial: the eigenvalues of its companion matrix, as `linalg` finds them.

    They are real if the coefficients and all of them are. That is read from the device, as is the
    number of zeros at either end of `p`.
    """
    dtype, (whole,) = widened(_coefficients(p))
    p = ops.trim_zeros(whole)
    at_zero = len(ops.trim_zeros(whole, "f")) - len(p)
    found = p[:0]
    if len(p) > 1:
        below = ops.eye(len(p) - 2, len(p) - 1, dtype=p.dtype, device=p.device)
        found = linalg.eigvals(ops.vstack([-p[1:] / p[0], below]))
        if not dtype.is_complex and ops.isreal(found).all():
            found = cast(ops.real(found), dtype)
    return ops.pad(found, (0, at_zero))


def polyfit(
    x: TensorLike,
    y: TensorLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: TensorLike = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` with the least squared error at the points `(x, y)`.

    Powers are nearly dependent, so it works in float64 on a device that has that. It reads the
    rank from the device, and warns if that is too low.

    Args:
        x: A vector of abscissae.
        y: Their ordinates, or a column of those for each of several fits.
        deg: The degree.
        rcond: Singular values below this fraction of the largest are ignored.
        full: Whether to return the residuals, the rank, the singular values and `rcond` too.
        w: Factors for the errors, before they are squared.
        cov: Whether to return the covariance of the coefficients too. Unless it is "unscaled",
            it is scaled by the squared error for each degree of freedom.
    """
    count, device = _order(deg) + 1, common_device(x, y, w)
    dtype = inexact(ops.result_type(*as_tensors(x, y, device=device)))
    precise = dtypes.float64 if dtypes.float64 in device.capabilities.dtypes else dtypes.float32
    wide = dtypes.promote(dtype, precise)
    x, y = (ops.asarray(values, wide, device=device) for values in (x, y))
    w = ops.ones_like(x, precise) if w is None else ops.asarray(w, precise, device=device)
    if x.ndim != 1 or not x.size or y.ndim > 2 or not x.shape == w.shape == y.shape[:1]:
        raise TypeError(f"x, y and w of shapes {x.shape}, {y.shape} and {w.shape} are no points")
    rcond = len(x) * ops.finfo(precise).eps if rcond is None else rcond
    powers = vander(x, count) * w[:, None]
    lengths = linalg.norm(powers._snapshot(), axis=0)
    lengths = ops.where(lengths > 0, lengths, 1)
    scaled, residuals, rank, singular = linalg.lstsq(powers / lengths, (y.T * w).T, rcond)
    coefficients = cast((scaled.T / lengths).T, dtype)
    if full:
        return coefficients, cast(residuals, dtype.real), rank, cast(singular, dtype.real), rcond
    if rank < count:
        category = getattr(np.exceptions, "RankWarning", RuntimeWarning)
        warnings.warn("the fit may be poorly conditioned", category, stacklevel=2)
    if not cov:
        return coefficients
    if cov != "unscaled" and len(x) <= count:
        raise ValueError(f"a scaled covariance needs more than {count} points")
    inverse = linalg.pinv(powers / lengths, rcond) / lengths[:, None]
    spread = inverse @ inverse.mT
    factor = 1 if cov == "unscaled" else residuals / (len(x) - count)
    return coefficients, cast((spread if y.ndim == 1 else spread[..., None]) * factor, dtype)
