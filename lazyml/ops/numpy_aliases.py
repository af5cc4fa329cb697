"""NumPy's constants, and its other names for functions and attributes that exist already."""

from __future__ import annotations

import math

from lazyml.ir.dtypes import DTypeLike
from lazyml.ir.strides import is_row_major
from lazyml.ir.views import Shape
from lazyml.ops import (
    complex_numbers,
    compound_elementwise,
    elementwise,
    joining,
    reduction,
    ufunc_methods,
)
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, asarray
from lazyml.ops.matrices import as_matrices
from lazyml.ops.movement import flip, moveaxis, reshape
from lazyml.ops.products import matmul
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.tensor import Tensor

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

absolute = elementwise.abs
amax = reduction.max
amin = reduction.min
arccos = elementwise.acos
arccosh = elementwise.acosh
arcsin = elementwise.asin
arcsinh = elementwise.asinh
arctan = elementwise.atan
arctan2 = ufunc_methods.atan2
arctanh = elementwise.atanh
around = elementwise.round
asanyarray = asarray
bitwise_not = elementwise.bitwise_invert
concatenate = joining.concat
conjugate = complex_numbers.conj
degrees = compound_elementwise.rad2deg
fix = elementwise.trunc
invert = elementwise.bitwise_invert
left_shift = elementwise.bitwise_left_shift
mod = ufunc_methods.remainder
power = ufunc_methods.pow
radians = compound_elementwise.deg2rad
right_shift = elementwise.bitwise_right_shift
true_divide = ufunc_methods.divide


def array(
    obj: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `asarray`, but the result never shares writes with `obj`."""
    return asarray(obj, dtype, device=device, copy=True, requires_grad=requires_grad)


def ascontiguousarray(a: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Like `asarray`, with at least one axis. A view that is not row-major is copied."""
    x = asarray(a, dtype)
    if x._alias is not None and not is_row_major(x._alias.strides, x.shape):
        return x.copy()
    return x if x.ndim else reshape(x, 1)


def asarray_chkfinite(a: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Like `asarray`, but NaN or an infinity raises `ValueError`. It waits for the device."""
    x = asarray(a, dtype)
    if not elementwise.isfinite(x).all():
        raise ValueError("the tensor must not hold NaN or an infinity")
    return x


def shape(x: TensorLike, /) -> Shape:
    """The size of each axis of `x`, as a tuple. Nothing is computed."""
    return as_tensor(x).shape


def ndim(x: TensorLike, /) -> int:
    """The number of axes of `x`."""
    return as_tensor(x).ndim


def size(x: TensorLike, /, axis: int | None = None) -> int:
    """The number of elements in `x`, or along one `axis` of it."""
    tensor = as_tensor(x)
    return tensor.size if axis is None else tensor.shape[as_axis(axis, tensor.ndim)]


def ravel(x: TensorLike, /) -> Tensor:
    """The elements of `x` on one axis, in row-major order, as a view wherever that can be."""
    return reshape(x, -1)


def fliplr(x: TensorLike, /) -> Tensor:
    """A view that runs backwards along axis 1, which mirrors a matrix left to right."""
    return flip(x, 1)


def flipud(x: TensorLike, /) -> Tensor:
    """A view that runs backwards along axis 0, which turns a matrix upside down."""
    return flip(x, 0)


def rollaxis(a: TensorLike, axis: int, start: int = 0) -> Tensor:
    """A view with `axis` moved before the one that is now at `start`. `moveaxis` is clearer."""
    x = as_tensor(a)
    axis, start = as_axis(axis, x.ndim), start if start == x.ndim else as_axis(start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


def matvec(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Matrices times vectors: (..., M, K) and (..., K) give (..., M). Leading axes broadcast."""
    matrices, vectors = as_tensors(x1, x2)
    return matmul(as_matrices(matrices, "matvec"), vectors[..., None])[..., 0]


def vecmat(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Conjugated vectors times matrices: (..., K) and (..., K, N) give (..., N)."""
    vectors, matrices = as_tensors(x1, x2)
    return matvec(as_matrices(matrices, "vecmat").mT, conjugate(vectors))
