"""Tensors that are made from a shape or a range: constants, `arange`, `linspace` and `eye`."""

from __future__ import annotations

import math

import numpy as np

from lazyml.ir import build, dtypes
from lazyml.ir.dtypes import DType, DTypeLike, Number, as_dtype
from lazyml.ir.node import Op
from lazyml.ir.sizes import ceil_div
from lazyml.ir.views import Shape
from lazyml.ops.arguments import ShapeLike, as_shape, broadcast_shapes, shape_first
from lazyml.ops.conversion import (
    TensorLike,
    _weak_float,
    as_tensor,
    as_tensors,
    asarray,
    astype,
    cast,
    expand,
    weak_scalar,
)
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.building import apply, constant
from lazyml.tensor.tensor import Tensor


@shape_first
def full(
    shape: ShapeLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape` filled with `fill_value`, a number or an array that broadcasts to it.

    Without a `dtype`, a float gives float32, an integer int64, and an array its own.
    """
    dtype = _weak_float(fill_value) if dtype is None else dtype
    value, shape = asarray(fill_value, dtype, device=device, copy=True), as_shape(shape)
    if broadcast_shapes(value.shape, shape) != shape:
        raise ValueError(f"a fill value of shape {value.shape} does not broadcast to {shape}")
    return expand(value, shape).requires_grad_() if requires_grad else expand(value, shape)


@shape_first
def zeros(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of zeros, float32 by default. `shape` is a tuple, or one integer for a vector.

    >>> lm.zeros((2, 3), lm.int32).tolist()
    [[0, 0, 0], [0, 0, 0]]
    """
    return _constant_tensor(0, shape, dtype, device).requires_grad_(requires_grad)


@shape_first
def ones(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of ones, float32 by default. `shape` is a tuple, or one integer for a vector."""
    return _constant_tensor(1, shape, dtype, device).requires_grad_(requires_grad)


@shape_first
def empty(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor to be written to. It holds zeros, which cost no more than undefined values."""
    return zeros(shape, dtype, device=device, requires_grad=requires_grad)


def _float_by_default(dtype: DTypeLike | None) -> DType:
    return dtypes.float32 if dtype is None else as_dtype(dtype)


def _constant_tensor(
    value: Number, shape: ShapeLike, dtype: DTypeLike | None, device: DeviceLike | None
) -> Tensor:
    kind, home = _float_by_default(dtype), get_device(device)
    home.require(kind)
    return expand(constant(value, kind, home), as_shape(shape))


def full_like(
    x: TensorLike,
    /,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`fill_value` in the shape of `x`, and by default in its dtype and on its device."""
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device or x.device)


def zeros_like(
    x: TensorLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Zeros in the shape of `x`, and by default in its dtype and on its device."""
    x = as_tensor(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype, device=device or x.device)


def ones_like(
    x: TensorLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Ones in the shape of `x`, and by default in its dtype and on its device."""
    x = as_tensor(x)
    return ones(x.shape, x.dtype if dtype is None else dtype, device=device or x.device)


def empty_like(
    x: TensorLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """A tensor like `x` to be written to. As with `empty`, it holds zeros."""
    return zeros_like(x, dtype, device=device)


def iota(shape: Shape, axis: int, device: Device) -> Tensor:
    """Each element's coordinate along `axis`, as int32."""
    if shape[axis] > dtypes.int32.highest:
        raise ValueError(f"an axis of {shape[axis]} elements is past the limit of 2**31 - 1")
    return Tensor(build.iota(shape, axis), device)


def as_positions(positions: Tensor, extent: int) -> Tensor:
    """int32 positions up to `extent`, as int64. The mask only shows the scheduler their range."""
    mask = constant((1 << max(extent.bit_length(), 24)) - 1, dtypes.int32, positions.device)
    masked = apply(Op.ELEMENTWISE, (positions, mask), positions.shape, dtypes.int32, "bitwise_and")
    return cast(masked, dtypes.int64)


def arange(
    start: Number,
    /,
    stop: Number | None = None,
    step: Number = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`, `step` apart.

    With one argument, they run from 0 to below it. Integers give int64, and a float among the
    arguments gives float32.

        >>> lm.arange(2, 10, 3).tolist()
        [2, 5, 8]
    """
    if stop is None:
        start, stop = 0, start
    start, stop, step = (x.item() if hasattr(x, "item") else x for x in (start, stop, step))
    if step == 0:
        raise ValueError("the step of arange must not be zero")
    if not (isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)):
        values = start + np.arange(max(0, math.ceil((stop - start) / step))) * float(step)
        # They are computed in float64, as NumPy's are.
        return asarray(values, _float_by_default(dtype), device=device)
    home, count = get_device(device), max(0, ceil_div(stop - start, step))
    ends = (start, start + max(count - 1, 0) * step)
    wide = dtypes.uint64 if max(ends) >= 1 << 63 else dtypes.int64
    if dtype is not None and as_dtype(dtype) is not wide and max(map(abs, ends)) < 1 << 31:
        wide = dtypes.int32
    result = cast(iota((count,), 0, home), wide)
    for name, number, neutral in (("multiply", step, 1), ("add", start, 0)):
        if number != neutral:
            wrapped = (number - wide.lowest) % (1 << wide.bits) + wide.lowest
            operands = (result, weak_scalar(wrapped, wide, home))
            result = apply(Op.ELEMENTWISE, operands, (count,), wide, name)
    return astype(result, dtype, copy=False)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, float32 by default.

    `endpoint=False` stops one step short. They are worked out on the host in float64, and rounded
    once. Ends that are arrays, or have gradients, give a line for each element along a new first
    axis, which the device works out.
    """
    if any(np.ndim(x) or getattr(x, "requires_grad", False) for x in (start, stop)):
        first, last = as_tensors(start, stop, device=None if device is None else get_device(device))
        wide = dtypes.promote(dtypes.promote(first.dtype, last.dtype), dtypes.float32)
        lines = _lines(cast(first, wide), cast(last, wide), num, endpoint)
        if dtype is not None and as_dtype(dtype).is_integer:
            lines = lines // 1
        return astype(lines, dtype, copy=False, device=device)
    ends = [x.item() if hasattr(x, "item") else x for x in (start, stop)]
    is_complex = any(isinstance(x, complex) for x in ends)
    with np.errstate(all="ignore"):
        low, high = map(complex if is_complex else float, ends)
        values = np.linspace(low, high, num, endpoint)
    if is_complex:
        return asarray(values, dtypes.complex64 if dtype is None else dtype, device=device)
    integer = dtype is not None and as_dtype(dtype).is_integer
    return asarray(np.floor(values) if integer else values, _float_by_default(dtype), device=device)


def _lines(first: Tensor, last: Tensor, count: int, endpoint: bool) -> Tensor:
    span = last - first
    place = iota(as_shape((count,) + (1,) * span.ndim), 0, span.device)
    lines = first + cast(place, span.dtype) * (span / max(count - endpoint, 1))
    if endpoint and count > 1:
        lines[-1] = last
    return lines


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k` and zeros elsewhere, square and float32 by default.

    `k` is 0 for the main diagonal, and positive above it.
    """
    shape, home = as_shape((n_rows, n_rows if n_cols is None else n_cols)), get_device(device)
    diagonal = iota(shape, 1, home) - iota(shape, 0, home) == k
    return cast(diagonal, _float_by_default(dtype))
