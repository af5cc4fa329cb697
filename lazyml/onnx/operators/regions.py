"""The operators of detection models, which sample an image where their other inputs say."""

from __future__ import annotations

import math

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.functional.operands import widened
from lazyml.nn.functional.sampling import interpolated, linear_taps, within
from lazyml.onnx.graph import Node
from lazyml.onnx.operators.convolution import Sizes, window_grid
from lazyml.onnx.operators.table import choose, operator
from lazyml.ops.conversion import cast
from lazyml.ops.movement import contiguous
from lazyml.tensor.tensor import Tensor

#: Regions are pooled in batches that take about this many values from the image.
_MOST_TAPS = 1 << 26


def _bin_taps(
    start: Tensor, size: Tensor, counts: Tensor, bins: int, most: int, extent: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis, the pixels that each bin mixes, their weights, and which of them count.

    A region has `counts` samples in each bin, and room for `most`. All are (regions, bins, taps).
    """
    start, size, counts = (x[:, None, None] for x in (start, size, counts))
    number, sample = ops.arange(bins, dtype=size.dtype), ops.arange(most, dtype=size.dtype)
    width = size / bins
    at = start + number[:, None] * width + (sample + 0.5) * width / ops.maximum(counts, 1)
    counted = ops.broadcast_to(sample < counts, at.shape)
    seen = counted & (at >= -1) & (at <= extent)
    taps = within(linear_taps(at.clip(0, extent - 1)), extent)
    places, weights = (ops.concat(parts, -1) for parts in zip(*taps, strict=True))
    weights = ops.where(ops.tile(seen, 2), weights, 0)
    return contiguous(places), contiguous(weights), ops.tile(counted, 2)


@operator("RoiAlign", sized_by_data=True)
def align_regions(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    """Without a `sampling_ratio`, the regions are read, for their sizes say how many samples."""
    averages = choose("mode", mode, {"avg": True, "max": False})
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    default = "half_pixel" if node.version >= 16 else "output_half_pixel"
    shift = choose("the transformation", coordinate_transformation_mode or default, shifts)
    if x.ndim != 4 or regions.shape != (images.size, 4):
        raise ValueError(f"regions of shape {regions.shape} do not fit an input of {x.shape}")
    bins = (output_height, output_width)
    corners = widened(regions)[0].reshape(-1, 2, 2)[..., ::-1] * spatial_scale - shift
    starts, sizes = corners[:, 0], corners[:, 1] - corners[:, 0]
    sizes = sizes if shift else ops.maximum(sizes, 1)
    if sampling_ratio > 0:
        counts = rooms = np.full(sizes.shape, sampling_ratio)
    else:
        counts = np.ceil((read := sizes.numpy()) / np.array(bins, read.dtype)).clip(0)
        if not (counts.max(initial=0) * 2) ** 2 * math.prod(bins) <= _MOST_TAPS:
            raise ValueError(f"a region of {read.max()} pixels is too large to sample")
        # Regions of like size go together, so that one large one does not slow the rest.
        rooms = 2 ** np.ceil(np.log2(counts.clip(1))).astype(int)
    channels_last = contiguous(ops.moveaxis(x, 1, -1))

    def pooled(chosen: Tensor, own_counts: Tensor, room: list[int]) -> Tensor:
        axes = (ops.unstack(part, axis=1) for part in (starts[chosen], sizes[chosen], own_counts))
        down, across = map(_bin_taps, *axes, bins, room, x.shape[2:])
        # The axes are regions, bins down, bins across, taps down, taps across and channels.
        rows, row_weights, row_counted = (part[:, :, None, :, None] for part in down)
        columns, column_weights, column_counted = (part[:, None, :, None, :] for part in across)
        pixels = channels_last[images[chosen].reshape(-1, 1, 1, 1, 1), rows, columns]
        terms = pixels * (row_weights * column_weights)[..., None]
        number = own_counts.prod(1).reshape(-1, 1, 1, 1)
        if averages:
            return terms.sum((3, 4)) / ops.maximum(number, 1)
        # The standard takes the greatest weighted pixel, and not the greatest sample.
        terms = ops.where((row_counted & column_counted)[..., None], terms, -math.inf)
        return ops.where(number > 0, terms.max((3, 4)), 0)

    result = ops.zeros((len(regions), *bins, x.shape[1]), sizes.dtype)
    for room in np.unique(rooms, axis=0).tolist():
        (alike,) = (rooms == room).all(1).nonzero()
        most = _MOST_TAPS // (4 * math.prod((max(x.shape[1], 1), *bins, *room)))
        step = 1 << max(most.bit_length() - 1, 0)
        for batch in np.split(alike, range(step, len(alike), step)):
            # Batches have few sizes and a plan each, so that other regions compile nothing new.
            filled = np.resize(batch, 1 << (len(batch) - 1).bit_length())
            own_counts = ops.asarray(counts[filled], sizes.dtype)
            values = pooled(ops.asarray(filled, dtypes.int32), own_counts, room)
            result[batch] = (values if sampling_ratio > 0 else values.realize())[: len(batch)]
    return cast(ops.moveaxis(result, -1, 1), x.dtype)


@operator("DeformConv")
def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    offset_group: int = 1,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    """Samples the displaced patches, and multiplies them by the weight."""
    (count, channels, *spatial), rank = x.shape, x.ndim - 2
    grid = window_grid(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    window, positions = math.prod(weight.shape[2:]), math.prod(grid.positions)
    needed = (count, offset_group * window * rank, *grid.positions)
    if offset.shape != needed or weight.shape[1] * group != channels:
        raise ValueError(
            f"a weight of shape {weight.shape} and offsets of shape {offset.shape} do not fit an "
            f"input of {x.shape}, whose offsets have the shape {needed}"
        )
    sets = count * offset_group
    moves = widened(offset)[0].reshape(sets, *weight.shape[2:], rank, *grid.positions)
    taps = []
    for axis, move in enumerate(ops.unstack(moves, axis=1 + rank)):
        size, stride, dilation = grid.windows[axis][1:]
        inner = (ops.arange(size) * dilation).reshape(-1, *[1] * (2 * rank - 1 - axis))
        outer = (ops.arange(grid.positions[axis]) * stride).reshape(-1, *[1] * (rank - 1 - axis))
        at = move + cast(inner + outer - grid.padding[axis][0], move.dtype)
        taps.append(within(linear_taps(at.reshape(sets, 1, 1, window * positions)), spatial[axis]))
    patches = interpolated(x.reshape(sets, channels // offset_group, *spatial), taps)
    if mask is not None:
        patches = patches * cast(mask, x.dtype).reshape(sets, 1, window * positions)
    matrices = cast(weight, x.dtype).reshape(group, len(weight) // group, -1)
    result = matrices @ patches.reshape(count, group, matrices.shape[-1], positions)
    result = result.reshape(count, len(weight), *grid.positions)
    return result if bias is None else result + cast(bias, x.dtype).reshape(-1, *[1] * rank)
