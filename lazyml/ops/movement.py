"""Functions that rearrange one tensor. Each is a view, and costs no kernel of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyml.ir import dtypes, views
from lazyml.ir.node import Op
from lazyml.ir.views import Span, Window
from lazyml.ops.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_integers,
    as_shape,
    axis_numbers,
    broadcast_shapes,
)
from lazyml.ops.creation import TensorLike, as_tensor, asarray, copy, ones
from lazyml.ops.elementwise import where
from lazyml.tensor.aliasing import alias_of, view_of
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor

_copy = copy


def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. One extent may be -1."""
    x, wanted = as_tensor(x), as_integers(shape)
    size, target = x.size, wanted
    if -1 in wanted and (known := -math.prod(wanted)) > 0:
        at = wanted.index(-1)
        target = (*wanted[:at], size // known, *wanted[at + 1 :])
    if math.prod(target) != size or min(target, default=0) < 0:
        raise ValueError(f"a tensor of shape {x.shape} cannot take the shape {wanted}")
    result = alias_of(x, views.reshape(x.shape, target))
    if copy is False and result._alias is None:
        raise ValueError(f"copy=False, but this view can only take the shape {wanted} as a copy")
    return _copy(result) if copy else result


def flatten(x: TensorLike, /, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a run of axes, by default all. As in NumPy, the result shares no writes with `x`."""
    x = as_tensor(x)
    start, end = (as_axis(axis, max(x.ndim, 1)) for axis in (start_dim, end_dim))
    if start > end:
        raise ValueError(f"cannot flatten from axis {start_dim} back to axis {end_dim}")
    shape = (*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])
    return view_of(x, views.reshape(x.shape, shape))


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    order = as_axes(axis_numbers(axes), x.ndim)
    if len(order) != x.ndim:
        raise ValueError(
            f"{tuple(order)} is no order of the axes of shape {x.shape}; "
            "to exchange two axes, use swapaxes"
        )
    return alias_of(x, views.permute(x.shape, order))


def transpose(x: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    x = as_tensor(x)
    if axes is not None:
        return permute_dims(x, axes)
    return alias_of(x, views.permute(x.shape, tuple(range(x.ndim - 1, -1, -1))))


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return alias_of(x, views.permute(x.shape, tuple(order)))


def moveaxis(x: TensorLike, source: ShapeLike, destination: ShapeLike, /) -> Tensor:
    x = as_tensor(x)
    sources, destinations = (as_axes(axis_numbers(axes), x.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ValueError(f"cannot move the axes {source} to the places {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def expand_dims(x: TensorLike, /, axis: ShapeLike = 0) -> Tensor:
    x = as_tensor(x)
    rank = x.ndim + len(axis_numbers(axis))
    new, old = as_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if at in new else next(old) for at in range(rank)])


def squeeze(x: TensorLike, /, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if axis is not None and any(x.shape[at] != 1 for at in axes):
        raise ValueError(f"axis {axis} of shape {x.shape} does not have extent 1")
    return reshape(x, [n for at, n in enumerate(x.shape) if n != 1 or at not in axes])


def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """A read-only view in a larger shape."""
    x, shape = as_tensor(x), as_shape(shape)
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"shape {x.shape} does not broadcast to {shape}")
    return alias_of(x, views.broadcast(x.shape, shape))


def flip(x: TensorLike, /, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    spans = tuple(Span(0, -1 if at in axes else 1, n) for at, n in enumerate(x.shape))
    return alias_of(x, views.slice_of(x.shape, spans))


def narrow(x: Tensor, axis: int, start: int | Tensor, length: int) -> Tensor:
    """`length` elements along an axis, as a view that can be written through.

    An integer `start` is part of the kernel, which suits one that is the same at every run. A
    tensor of shape () is read on the device, so one recording serves every position.
    """
    axis = as_axis(axis, x.ndim)
    spans = [Span(0, 1, extent) for extent in x.shape]
    room = x.shape[axis] - length
    if length < 0 or room < 0 or (not isinstance(start, Tensor) and not 0 <= start <= room):
        raise IndexError(f"{length} elements from {start} do not fit in axis {axis} of {x.shape}")
    if not isinstance(start, Tensor):
        spans[axis] = Span(start, 1, length)
        return alias_of(x, views.slice_of(x.shape, tuple(spans)))
    from lazyml.ops.indexing import checked

    spans[axis] = Span(0, 1, length, granule=1)
    offset = checked(reshape(start, ()), room + 1, wrap=False)
    return alias_of(x, views.slice_of(x.shape, tuple(spans)), offset)


def pad(
    x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    """Pad as `numpy.pad` does, in the modes constant, edge, reflect, symmetric and wrap."""
    x = as_tensor(x)
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu" and widths.size:
        raise TypeError(f"pad_width must be whole numbers: {pad_width}")
    if (widths < 0).any():
        raise ValueError(f"pad_width must not be negative: {pad_width}")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if mode == "constant" and np.ndim(constant_values) == 0:
        return _pad_constant(x, pairs, constant_values)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(
            f"pad has no mode {mode!r}: use constant, edge, reflect, symmetric or wrap"
        )
    fills = np.broadcast_to(np.asarray(constant_values), (x.ndim, 2)).tolist()
    for axis, (before, after) in enumerate(pairs):
        if mode == "constant":
            for side, fill in zip(((before, 0), (0, after)), fills[axis], strict=True):
                x = _pad_constant(x, [side if at == axis else (0, 0) for at in range(x.ndim)], fill)
        elif before or after:
            x = _pad_from_inside(x, axis, before, after, mode)
    return copy(x)


def _pad_constant(x: Tensor, pairs: Sequence[Sequence[int]], fill: Any) -> Tensor:
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, pairs, strict=True))
    how = views.embed(shape, tuple(Span(p[0], 1, n) for n, p in zip(x.shape, pairs, strict=True)))
    if type(fill) is int and fill == 0:
        return view_of(x, how)
    inside = view_of(ones(x.shape, dtypes.bool, device=x.device), how)
    return where(inside, view_of(x, how), asarray(fill, x.dtype, device=x.device))


def _pad_from_inside(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    from lazyml.ops.creation import arange
    from lazyml.ops.indexing import take

    extent = x.shape[axis]
    if extent == 0:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty, so mode {mode!r} cannot pad it")
    at = arange(-before, extent + after, dtype=dtypes.int32, device=x.device)
    if mode == "edge" or extent == 1:
        at = at.clip(0, extent - 1)
    elif mode == "wrap":
        at = at % extent
    else:
        period = 2 * extent - 2 * (mode == "reflect")
        at = at % period
        at = where(at < extent, at, period - (mode == "symmetric") - at)
    return take(x, at, axis=axis)


def sliding_windows(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Each window's axis counts its positions, and a new last axis runs within the window."""
    for window in windows:
        if min(window[1:]) < 1 or window.dilation * (window.size - 1) >= x.shape[window.axis]:
            raise ValueError(f"{window} does not fit in shape {x.shape}")
    return view_of(x, views.window(x.shape, tuple(windows)))


def contiguous(x: TensorLike, /) -> Tensor:
    """The value of `x`, stored row-major before anything reads it. Nothing fuses across this."""
    x = as_tensor(x)
    return apply(Op.BOUNDARY, (x,), x.shape, x.dtype)
