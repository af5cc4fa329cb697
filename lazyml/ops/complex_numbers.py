"""Taking complex numbers apart, and putting them together."""

from __future__ import annotations

import math

from lazyml.ir import dtypes, views
from lazyml.ir.node import Op
from lazyml.ir.views import Span
from lazyml.ops.conversion import TensorLike, as_tensor, copy, stacked
from lazyml.ops.creation import zeros_like
from lazyml.ops.elementwise import atan2
from lazyml.ops.promotion import apply_broadcast, in_dtype, prepare, promoted_dtype
from lazyml.tensor.aliasing import reshaped, view_of
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def real(x: TensorLike, /) -> Tensor:
    """The real part of each element."""
    x = as_tensor(x)
    if not x.dtype.is_complex:
        return copy(x)
    return apply(Op.ELEMENTWISE, (x,), x.shape, x.dtype.real, "real")


def imag(x: TensorLike, /) -> Tensor:
    """The imaginary part of each element, which for real numbers is zero."""
    x = as_tensor(x)
    if not x.dtype.is_complex:
        return zeros_like(x)
    return apply(Op.ELEMENTWISE, (x,), x.shape, x.dtype.real, "imag")


def conj(x: TensorLike, /) -> Tensor:
    """The complex conjugate of each element."""
    x = as_tensor(x)
    return apply(Op.ELEMENTWISE, (x,), x.shape, x.dtype, "conj") if x.dtype.is_complex else copy(x)


def angle(x: TensorLike, /, deg: bool = False) -> Tensor:
    """The phase of each element, in [-pi, pi], or with `deg` in degrees.

    >>> lm.angle(lm.asarray([1, 1j, -1]), deg=True).tolist()
    [0.0, 90.0, 180.0]
    """
    x = as_tensor(x)
    radians = atan2(imag(x), real(x))
    return radians * (180 / math.pi) if deg else radians


def complex_of(real: TensorLike, imag: TensorLike) -> Tensor:
    """Complex numbers with these parts. Unlike `real + 1j * imag`, it keeps infinities and -0.0."""
    values = prepare((real, imag))
    dtype = promoted_dtype(*values)
    if dtype.is_complex:
        raise TypeError(f"the parts of a complex number are real, not {dtype}")
    dtype = dtypes.promote(dtype, dtypes.complex64)
    return apply_broadcast("complex", in_dtype(values, dtype.real), dtype)


def as_pairs(z: Tensor) -> Tensor:
    """Real numbers with a last axis of 2, which holds the parts. A plan makes no copy for this."""
    return stacked([real(z), imag(z)], z.ndim)


def from_pairs(x: Tensor) -> Tensor:
    """The inverse of `as_pairs`."""
    if x.shape[-1:] != (2,):
        raise ValueError(f"pairs of real and imaginary parts need a last axis of 2, not {x.shape}")
    rest = tuple(Span(0, 1, extent) for extent in x.shape[:-1])
    halves = (view_of(x, views.slice_of(x.shape, (*rest, Span(at, 1, 1)))) for at in range(2))
    return complex_of(*(reshaped(half, x.shape[:-1]) for half in halves))
