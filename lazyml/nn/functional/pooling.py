"""Pooling: a reduction over a view of sliding windows.

The view has the shape (N, *positions, *window, C). With channels last, as convolutions leave them,
neighbouring threads read neighbouring addresses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazyml import ops
from lazyml.autograd.rules.table import summed
from lazyml.ir import dtypes, views
from lazyml.ir.sizes import ceil_div
from lazyml.ir.views import Shape, Span, Window
from lazyml.nn.functional.operands import (
    Sizes,
    as_input,
    batched,
    channels_first,
    channels_last,
    fixed,
    is_tracked,
    per_axis,
    widened,
    with_gradient,
)
from lazyml.ops.conversion import TensorLike, cast, expand
from lazyml.ops.creation import iota
from lazyml.ops.reduction import reduce
from lazyml.runtime.device import Device
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.tensor import Tensor

#: One size for all spatial axes, or one for each. None keeps the input's.
OutputSize = int | Sequence[int | None]


class Grid:
    """Where the windows lie on a channels-last image."""

    def __init__(
        self,
        image: Shape,
        size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        rank = len(image) - 2
        self.image = image
        self.size = per_axis("kernel_size", size, rank)
        strides = self.size if stride is None else per_axis("stride", stride, rank)
        self.padding = per_axis("padding", padding, rank, lowest=0)
        gaps = per_axis("dilation", dilation, rank)
        self.windows = tuple(map(Window, range(1, rank + 1), self.size, strides, gaps))
        padded = list(image)
        for (axis, length, step, gap), margin in zip(self.windows, self.padding, strict=True):
            reach = gap * (length - 1) + 1
            if margin > length // 2:
                raise ValueError(f"padding {padding} is more than half of the window {self.size}")
            last = (image[axis] + 2 * margin - reach + (step - 1) * ceil_mode) // step
            last -= ceil_mode and last * step >= image[axis] + margin  # it would see only padding
            if last < 0 or not image[axis]:
                raise ValueError(f"a window of {self.size} does not fit in the shape {image[1:-1]}")
            padded[axis] = max(last * step + reach, image[axis] + margin)
        self.padded = tuple(padded)
        self.spans = tuple(map(Span, (0, *self.padding, 0), (1,) * len(image), image))
        #: The axes of a view that run within a window.
        self.axes = tuple(range(rank + 1, 2 * rank + 1))

    def _with_channels_last(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, len(self.image) - 1, -1)

    def view(self, image: Tensor) -> Tensor:
        """The windows, with zeros for padding."""
        if self.padded != self.image:
            image = view_of(image, views.embed(self.padded, self.spans))
        return self._with_channels_last(ops.movement.sliding_windows(image, self.windows))

    def spread(self, windows: Tensor) -> Tensor:
        """The transpose of `view`: each pixel sums what the windows that cover it hold for it."""
        windows = ops.moveaxis(windows, -1, len(self.image) - 1)
        covers = view_of(windows, views.unwindow(self.padded, self.windows))
        spans = (*self.spans, *(Span(0, 1, length) for length in covers.shape[len(self.spans) :]))
        covers = view_of(covers, views.slice_of(covers.shape, spans))
        return summed(self._with_channels_last(covers), self.axes, self.image)

    def coordinates(self, window: Window, like: Tensor) -> Tensor:
        """Where on the image each window of `like` starts, along the axis of `window`."""
        shape = tuple(n if axis == window.axis else 1 for axis, n in enumerate(like.shape))
        return iota(shape, window.axis, like.device) * window.stride - self.padding[window.axis - 1]

    def places(self, device: Device) -> Tensor:
        """The number of each place within a window, to broadcast against a view."""
        return iota((math.prod(self.size),), 0, device).reshape(*self.size, 1)

    def position(self, place: Tensor, like: Tensor) -> Tensor:
        """The row-major position on the image of a place in each window of `like`."""
        position = ops.zeros((), dtypes.int32, device=like.device)
        for window in self.windows:
            within = place // math.prod(self.size[window.axis :]) % window.size
            start = self.coordinates(window, like)
            position = position * self.image[window.axis] + start + within * window.dilation
        return position


def chosen_place(
    windows: Tensor, is_peak: Tensor, places: Tensor, count: int, axes: tuple[int, ...]
) -> Tensor:
    """The place that gets a window's gradient: as in PyTorch, its last NaN or its first maximum.

    Ties are common after a ReLU. `places` lie below `count`.
    """
    ranks = ops.where(ops.isnan(windows), ~places, ops.where(is_peak, places, count))
    least = reduce(ranks, "minimum", axes)
    return ops.maximum(least, ~least)


def like_input(pooled: Tensor, x: Tensor) -> Tensor:
    result = channels_first(pooled)
    return result if result.ndim == x.ndim else result[0]


def _maxima(image: Tensor, grid: Grid, return_indices: bool) -> list[Tensor]:
    """The maxima and, if they are asked for, their row-major positions in the image."""
    windows, inside = grid.view(image._snapshot()), None
    if grid.padded != grid.image:
        inside = grid.view(ops.ones(image.shape, dtypes.bool, device=image.device))
        windows = ops.where(inside, windows, fixed(image.dtype.lowest, image))
    peak = reduce(windows, "maximum", grid.axes)
    result = peak.squeeze(grid.axes)
    if not return_indices and not is_tracked(image):
        return [result]

    count, places = math.prod(grid.size), grid.places(image.device)
    found = windows == peak if inside is None else (windows == peak) & inside
    first = chosen_place(windows, found, places, count, grid.axes)
    if count <= dtypes.uint8.highest:  # the backward pass reads it for each window over a pixel
        first = cast(ops.contiguous(cast(first, dtypes.uint8)), places.dtype)

    def rule(gradient: Tensor, forward: Forward) -> Gradients:
        return (grid.spread(ops.where(first == places, gradient.reshape(first.shape), 0)),)

    result = with_gradient(result.copy(), image, rule)
    if not return_indices:
        return [result]
    return [result, cast(grid.position(first.squeeze(grid.axes), result), dtypes.int64)]


def _averages(image: Tensor, grid: Grid, count_include_pad: bool, divisor: int | None) -> Tensor:
    wide, dtype = widened(image)
    total = reduce(grid.view(wide._snapshot()), "add", grid.axes)
    kept, shape = total.shape, (*total.shape[: image.ndim - 1], *grid.size, image.shape[-1])
    total = with_gradient(
        total.squeeze(grid.axes).copy(),
        wide,
        lambda gradient, _: (grid.spread(expand(gradient.reshape(kept), shape)),),
    )
    if divisor is not None:
        return cast(total / divisor, dtype)
    count: Any = 1
    for window, margin in zip(grid.windows, grid.padding, strict=True):
        counted = margin if count_include_pad else 0
        end = image.shape[window.axis] + counted
        if counted == margin and grid.padded[window.axis] <= end + margin:
            count = count * window.size
        else:
            start = grid.coordinates(window, total)
            count = count * (ops.minimum(start + window.size, end) - ops.maximum(start, -counted))
    return cast(total / count, dtype)


def _first_maximum(x: Tensor, axis: int) -> Tensor:
    """The maximum along an axis, with its gradient going to the first place that has it."""
    if not is_tracked(x):
        return x.max(axis)
    chosen = iota(x.shape, axis, x.device) == x.argmax(axis, keepdims=True)
    return ops.where(chosen, x, 0).sum(axis)


def adaptive_windows(extent: int, count: int, device: Device) -> tuple[Tensor, Tensor]:
    """Their coordinates (count, places) and lengths (count, 1). A short one repeats its last."""
    number = iota((count, 1), 0, device)
    start, end = number * extent // count, ((number + 1) * extent + count - 1) // count
    at = start + iota((ceil_div(extent, count) + 1,), 0, device)
    return ops.minimum(at, end - 1), end - start


def adaptive_pool(input: TensorLike, output_size: Any, rank: int, maximum: bool) -> Tensor:
    x = as_input(input)
    spatial = batched(x, rank).shape[2:]
    if ops.arguments.is_sequence(output_size) and len(output_size) == rank:
        pairs = zip(output_size, spatial, strict=True)
        output_size = [extent if wanted is None else wanted for wanted, extent in pairs]
    counts = per_axis("output_size", output_size, rank)
    if not min(spatial):
        raise ValueError(f"an input of shape {x.shape} has nothing to pool")
    if not maximum and max(counts) == 1:
        return ops.mean(x, range(-rank, 0), keepdims=True)
    if not any(extent % count for extent, count in zip(spatial, counts, strict=True)):
        size = [extent // count for extent, count in zip(spatial, counts, strict=True)]
        return max_pool(x, rank, size) if maximum else average_pool(x, rank, size)

    # Windows of unequal lengths: one axis at a time, the last first, so that ties stay row-major.
    x, dtype = (x, x.dtype) if maximum else widened(x)
    for axis, count in zip(range(x.ndim - 1, -1, -1), reversed(counts), strict=False):
        at, lengths = adaptive_windows(x.shape[axis], count, x.device)
        windows = ops.take(x, at, axis)
        if maximum:
            x = _first_maximum(windows, axis + 1)
        else:
            tail = (1,) * (x.ndim - axis - 1)
            inside = iota(at.shape, 1, x.device) < lengths
            total = ops.where(inside.reshape(at.shape + tail), windows, 0).sum(axis + 1)
            x = total / lengths.reshape(count, *tail)
    return cast(x, dtype)


def max_pool(
    input: TensorLike,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    x = as_input(input)
    image = channels_last(batched(x, rank))
    grid = Grid(image.shape, kernel_size, stride, padding, dilation, ceil_mode)
    results = tuple(like_input(part, x) for part in _maxima(image, grid, return_indices))
    return results if return_indices else results[0]


def average_pool(
    input: TensorLike,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise ValueError("divisor_override must not be zero")
    x = as_input(input)
    image = channels_last(batched(x, rank))
    grid = Grid(image.shape, kernel_size, stride, padding, 1, ceil_mode)
    return like_input(_averages(image, grid, count_include_pad, divisor_override), x)


def max_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `max_pool2d`, for (N, C, L) or (C, L)."""
    return max_pool(input, 1, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of (N, C, H, W) or (C, H, W).

    Sizes are one integer, or one for each spatial axis. `stride` defaults to `kernel_size`, and
    `dilation` is the step within a window. `padding` is at most half a window, and is never the
    maximum. `ceil_mode` keeps a last window that hangs over the edge.

    With `return_indices` the result is a pair, whose second part has the position of each maximum
    in its flattened channel. Of equal values, the first gets the index and the gradient.

        >>> F.max_pool2d(lm.arange(16.0).reshape(1, 4, 4), 2).tolist()
        [[[5.0, 7.0], [13.0, 15.0]]]
    """
    return max_pool(input, 2, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `max_pool2d`, for (N, C, D, H, W) or (C, D, H, W)."""
    return max_pool(input, 3, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Like `avg_pool2d`, for (N, C, L) or (C, L)."""
    return average_pool(
        input, 1, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (N, C, H, W) or (C, H, W).

    The windows lie as in `max_pool2d`. Padding counts as zeros, or with `count_include_pad=False`
    not at all. `divisor_override` divides each window's sum in place of the count.
    """
    return average_pool(
        input, 2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Like `avg_pool2d`, for (N, C, D, H, W) or (C, D, H, W)."""
    return average_pool(
        input, 3, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_max_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Like `adaptive_max_pool2d`, for (N, C, L) or (C, L)."""
    return adaptive_pool(input, output_size, 1, maximum=True)


def adaptive_max_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Max pooling of (N, C, H, W) or (C, H, W) to `output_size`, whatever H and W are.

    The windows lie as in `adaptive_avg_pool2d`. PyTorch's `return_indices` is not offered.
    """
    return adaptive_pool(input, output_size, 2, maximum=True)


def adaptive_max_pool3d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Like `adaptive_max_pool2d`, for (N, C, D, H, W) or (C, D, H, W)."""
    return adaptive_pool(input, output_size, 3, maximum=True)


def adaptive_avg_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Like `adaptive_avg_pool2d`, for (N, C, L) or (C, L)."""
    return adaptive_pool(input, output_size, 1, maximum=False)


def adaptive_avg_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Average pooling of (N, C, H, W) or (C, H, W) to `output_size`, whatever H and W are.

    `output_size` is one integer or a pair, in which None keeps a size. Where it does not divide the
    input's size, neighbouring windows can overlap and differ in length.
    """
    return adaptive_pool(input, output_size, 2, maximum=False)


def adaptive_avg_pool3d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Like `adaptive_avg_pool2d`, for (N, C, D, H, W) or (C, D, H, W)."""
    return adaptive_pool(input, output_size, 3, maximum=False)
