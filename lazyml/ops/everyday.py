"""NumPy's small conveniences, and its older names for functions of the Array API standard."""

from __future__ import annotations

import math

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.ir.views import Shape
from lazyml.ops import elementwise, joining, reduction
from lazyml.ops.arguments import as_axis
from lazyml.ops.creation import (
    TensorLike,
    as_tensor,
    as_tensors,
    asarray,
    common_device,
    copy,
    zeros_like,
)
from lazyml.ops.data_types import finfo
from lazyml.ops.elementwise import isfinite, isnan, maximum, minimum, promoted_dtype, where
from lazyml.ops.movement import flip, reshape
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
arctan2 = elementwise.atan2
arctanh = elementwise.atanh
around = elementwise.round
concatenate = joining.concat
invert = elementwise.bitwise_invert
left_shift = elementwise.bitwise_left_shift
mod = elementwise.remainder
power = elementwise.pow
right_shift = elementwise.bitwise_right_shift
true_divide = elementwise.divide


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


def shape(x: TensorLike, /) -> Shape:
    return as_tensor(x).shape


def ndim(x: TensorLike, /) -> int:
    return as_tensor(x).ndim


def size(x: TensorLike, /, axis: int | None = None) -> int:
    tensor = as_tensor(x)
    return tensor.size if axis is None else tensor.shape[as_axis(axis, tensor.ndim)]


def ravel(x: TensorLike, /) -> Tensor:
    return reshape(x, -1)


def fliplr(x: TensorLike, /) -> Tensor:
    return flip(x, 1)


def flipud(x: TensorLike, /) -> Tensor:
    return flip(x, 0)


def real(x: TensorLike, /) -> Tensor:
    """The value of `x`: every dtype is real."""
    return copy(x)


def conj(x: TensorLike, /) -> Tensor:
    """The value of `x`: every dtype is real."""
    return copy(x)


def imag(x: TensorLike, /) -> Tensor:
    """Zeros: every dtype is real."""
    return zeros_like(x)


def deg2rad(x: TensorLike, /) -> Tensor:
    return as_tensor(x) * (math.pi / 180)


def rad2deg(x: TensorLike, /) -> Tensor:
    return as_tensor(x) * (180 / math.pi)


def fmax(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The larger operand, or the one that is not NaN."""
    return _unless_nan(maximum(x1, x2), x1, x2)


def fmin(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The smaller operand, or the one that is not NaN."""
    return _unless_nan(minimum(x1, x2), x1, x2)


def _unless_nan(result: Tensor, x1: TensorLike, x2: TensorLike) -> Tensor:
    first, second = (asarray(x, result.dtype, device=result.device) for x in (x1, x2))
    return where(isnan(first), second, where(isnan(second), first, result))


def nan_to_num(
    x: TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, these by default with the dtype's largest numbers."""
    x = as_tensor(x)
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
    """Whether `|x1 - x2| <= atol + rtol * |x2|`, or the two are equal."""
    wide = dtypes.promote(promoted_dtype(*elementwise.prepare((x1, x2))), dtypes.float32)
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
    return bool(isclose(x1, x2, rtol, atol, equal_nan).all())


def array_equal(x1: TensorLike, x2: TensorLike, /, equal_nan: bool = False) -> bool:
    """Whether the shapes and all elements are equal."""
    first, second = as_tensors(x1, x2)
    if first.shape != second.shape:
        return False
    same = first == second
    return bool((same | isnan(first) & isnan(second) if equal_nan else same).all())
