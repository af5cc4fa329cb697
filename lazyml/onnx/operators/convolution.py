"""Convolutions and pooling. Both work on channels-last views, as their kernels do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyml import ops
from lazyml.ir.node import Convolution
from lazyml.ir.views import Shape, Window
from lazyml.nn.functional.operands import widened
from lazyml.onnx.graph import Node, UnsupportedError
from lazyml.onnx.operators.table import (
    choose,
    operator,
)
from lazyml.ops import convolution
from lazyml.ops.conversion import cast
from lazyml.ops.movement import sliding_windows
from lazyml.ops.norms import vector_norm
from lazyml.tensor.tensor import Tensor

Sizes = Sequence[int] | None
Pairs = tuple[tuple[int, int], ...]


def _ones(given: Sizes, rank: int) -> tuple[int, ...]:
    return tuple(given or (1,) * rank)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _reaches(window: Sequence[int], dilations: Sizes) -> list[int]:
    return [d * (n - 1) + 1 for n, d in zip(window, _ones(dilations, len(window)), strict=True)]


def _padding(
    spatial: Shape, reaches: Sequence[int], strides: Shape, pads: Sizes, auto_pad: str
) -> Pairs:
    modes = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    if choose("auto_pad", auto_pad, modes):
        return tuple(
            _halves(max(0, (n - 1) // stride * stride + reach - n), auto_pad)
            for n, reach, stride in zip(spatial, reaches, strides, strict=True)
        )
    amounts = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * len(spatial)
    return tuple(zip(amounts[: len(spatial)], amounts[len(spatial) :], strict=True))


class WindowGrid(NamedTuple):
    """How windows lie in an image whose spatial axes start at 1."""

    windows: tuple[Window, ...]
    padding: Pairs
    #: How many fit along each axis.
    positions: Shape


def window_grid(
    spatial: Shape, window: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes
) -> WindowGrid:
    stride, dilation = _ones(strides, len(window)), _ones(dilations, len(window))
    padding = _padding(spatial, _reaches(window, dilation), stride, pads, "NOTSET")
    how = Convolution(stride, padding, dilation, 1)
    positions = convolution.result_shape((1, *spatial, 1), (1, 1, *window), how)[1:-1]
    windows = (Window(at + 1, n, stride[at], dilation[at]) for at, n in enumerate(window))
    return WindowGrid(tuple(windows), padding, positions)


def _finished(image: Tensor, bias: Tensor | None) -> Tensor:
    return ops.moveaxis(image if bias is None else image + cast(bias, image.dtype), -1, 1)


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    stride, dilation = _ones(strides, x.ndim - 2), _ones(dilations, x.ndim - 2)
    padding = _padding(x.shape[2:], _reaches(weight.shape[2:], dilation), stride, pads, auto_pad)
    how = Convolution(stride, padding, dilation, group)
    return _finished(convolution.convolve(ops.moveaxis(x, 1, -1), cast(weight, x.dtype), how), bias)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    rank, spatial = x.ndim - 2, x.shape[2:]
    if weight.ndim != x.ndim or weight.shape[0] != x.shape[1] or x.shape[1] % group:
        raise ValueError(f"a weight of shape {weight.shape} does not fit an input of {x.shape}")
    stride, dilation = _ones(strides, rank), _ones(dilations, rank)
    reaches = _reaches(weight.shape[2:], dilation)
    full = [(n - 1) * s + reach for n, s, reach in zip(spatial, stride, reaches, strict=True)]
    extended = [n + extra for n, extra in zip(full, output_padding or (0,) * rank, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [n * s for n, s in zip(spatial, stride, strict=True)]
        totals = [n - m for n, m in zip(extended, wanted[-rank:], strict=True)]
        crops = tuple(_halves(total, auto_pad) if total > 0 else (0, total) for total in totals)
    else:
        crops = _padding(spatial, reaches, stride, pads, auto_pad)
    how = Convolution(stride, ((0, 0),) * rank, dilation, group)
    shape = (len(x), *full, weight.shape[1] * group)
    image = convolution.input_gradient(ops.moveaxis(x, 1, -1), cast(weight, x.dtype), how, shape)
    ends = [n - after for n, (_, after) in zip(extended, crops, strict=True)]
    widths = [(0, max(0, end - n)) for end, n in zip(ends, full, strict=True)]
    kept = [slice(before, end) for (before, _), end in zip(crops, ends, strict=True)]
    return _finished(ops.pad(image, [(0, 0), *widths, (0, 0)])[(slice(None), *kept)], bias)


class _Pooling(NamedTuple):
    windows: list[Window]
    padding: Pairs
    #: With what `ceil_mode` adds at the end of each axis.
    outer_padding: Pairs

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that run within a window."""
        return tuple(range(len(self.windows) + 2, 2 * len(self.windows) + 2))

    def over(self, image: Tensor, fill: Any, padding: Pairs | None = None) -> Tensor:
        """(N, *positions, C, *window) for a channels-last image."""
        widths = [(0, 0), *(padding or self.outer_padding), (0, 0)]
        return sliding_windows(ops.pad(image, widths, constant_values=fill), self.windows)


def _pooling(
    x: Tensor,
    window: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int,
) -> _Pooling:
    spatial, rank = x.shape[2:], len(window)
    stride, dilation, reaches = (
        _ones(strides, rank),
        _ones(dilations, rank),
        _reaches(window, dilations),
    )
    padding, outer = _padding(spatial, reaches, stride, pads, auto_pad), []
    for n, reach, step, (before, after) in zip(spatial, reaches, stride, padding, strict=True):
        room = n + before + after - reach
        extra = -room % step if ceil_mode and auto_pad == "NOTSET" else 0
        if ceil_mode and room + extra >= n + before:  # no window may start in the padding
            extra -= step
        outer.append((before, max(after + extra, 0)))
    windows = [
        Window(axis=at + 1, size=window[at], stride=stride[at], dilation=dilation[at])
        for at in range(rank)
    ]
    return _Pooling(windows, padding, tuple(outer))


@operator("MaxPool", "AveragePool", "LpPool")
def pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    node: Node,
) -> tuple[Tensor, ...]:
    how = _pooling(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    image = ops.moveaxis(x, 1, -1)
    if node.op == "LpPool":
        results = [vector_norm(how.over(image, 0), axis=how.axes, ord=p)]
    elif node.op == "AveragePool":
        results = [_average(image, how, bool(count_include_pad))]
    else:
        results = [how.over(image, x.dtype.lowest).max(how.axes)]
        if any(node.outputs[1:]):
            results.append(_positions_of_maxima(x, how, bool(storage_order)))
    return tuple(ops.moveaxis(result, -1, 1) for result in results)


def _average(image: Tensor, how: _Pooling, counts_padding: bool) -> Tensor:
    wide, dtype = widened(image)
    if not np.any(how.outer_padding) or (counts_padding and how.padding == how.outer_padding):
        return cast(how.over(wide, 0).mean(how.axes), dtype)
    if counts_padding and any(window.dilation > 1 for window in how.windows):
        # Without dilation, PyTorch settles whether the overhang counts: it does not.
        raise UnsupportedError(
            "unsupported: a dilated AveragePool with count_include_pad whose last window overhangs "
            "the padding, for which ONNX's reference and onnxruntime divide by different counts"
        )
    counted = ops.ones((1, *image.shape[1:-1], 1), wide.dtype)
    rest = how.outer_padding
    if counts_padding:
        inner = np.minimum(how.padding, rest)
        counted = ops.pad(counted, [(0, 0), *inner.tolist(), (0, 0)], constant_values=1)
        rest = tuple((rest - inner).tolist())
    return cast(how.over(wide, 0).sum(how.axes) / how.over(counted, 0, rest).sum(how.axes), dtype)


def _positions_of_maxima(x: Tensor, how: _Pooling, column_major: bool) -> Tensor:
    spatial = x.shape[2:]
    numbers = ops.arange(x.size).reshape(
        *x.shape[:2], *(spatial[::-1] if column_major else spatial)
    )
    if column_major:
        numbers = numbers.permute(0, 1, *range(x.ndim - 1, 1, -1))
    values = how.over(ops.moveaxis(x._snapshot(), 1, -1), x.dtype.lowest).flatten(x.ndim)
    places = how.over(ops.moveaxis(numbers, 1, -1), -1).flatten(x.ndim)
    best = ((values == values.max(-1, keepdims=True)) | ops.isnan(values)) & (places >= 0)
    first = ops.argmax(best, -1, keepdims=True)
    return ops.take_along_axis(places, first)[..., 0]


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def pool_globally(x: Tensor, *, p: int = 2, node: Node) -> Tensor:
    axes = tuple(range(2, x.ndim))
    if node.op == "GlobalLpPool":
        return vector_norm(x, axis=axes, keepdims=True, ord=p)
    return (ops.max if node.op == "GlobalMaxPool" else ops.mean)(x, axes, keepdims=True)
