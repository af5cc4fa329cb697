"""Operators that put the contents of windows back into an image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazyml import ops
from lazyml.ir import views
from lazyml.onnx.operators.convolution import Sizes, window_grid
from lazyml.onnx.operators.indexing import scatter_elements
from lazyml.onnx.operators.table import Static, integers, operator
from lazyml.ops.conversion import cast
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.tensor import Tensor


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    """The transpose of taking windows: each pixel sums the places that would have copied it."""
    spatial, block = tuple(integers(image_shape)), integers(block_shape)
    grid, rank = window_grid(spatial, block, strides, dilations, pads), len(block)
    if x.ndim != 3 or x.shape[1] % math.prod(block) or x.shape[2] != math.prod(grid.positions):
        raise ValueError(
            f"an input of shape {x.shape} does not hold {grid.positions} blocks of {tuple(block)}"
        )
    channels = x.shape[1] // math.prod(block)
    blocks = x.reshape(len(x) * channels, *block, *grid.positions)
    blocks = blocks.permute(0, *range(1 + rank, 1 + 2 * rank), *range(1, 1 + rank))
    padded = (len(blocks), *(n + sum(pair) for n, pair in zip(spatial, grid.padding, strict=True)))
    spread = view_of(blocks, views.unwindow(padded, grid.windows))
    image = cast(spread.sum(tuple(range(1 + rank, spread.ndim))), x.dtype)
    kept = (slice(before, before + n) for n, (before, _) in zip(spatial, grid.padding, strict=True))
    return image[(slice(None), *kept)].reshape(len(x), channels, *spatial)


@operator("MaxUnpool")
def unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Static = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    spatial = [
        (n - 1) * stride + size - before - after
        for n, stride, size, before, after in zip(
            x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True
        )
    ]
    shape = integers(output_shape) or [*x.shape[:2], *spatial]
    blank = ops.zeros(math.prod(shape), x.dtype)
    return scatter_elements(blank, indices.flatten(), x.flatten()).reshape(shape)
