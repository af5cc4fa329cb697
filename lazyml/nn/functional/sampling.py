"""Reading an image between its pixels, at positions that are tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.functional.operands import widened
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor

#: The positions along one axis that each sample mixes, and their weights.
Taps = list[tuple[Tensor, Tensor]]


def keys_cubic(distance: Any, a: float = -0.75, where: Callable[..., Any] = np.where) -> Any:
    """Keys' kernel, for a distance of 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    """The folding is exact, so no rounding of its own moves a point across a pixel."""
    if not (span := high - low):
        return at * 0
    rest = abs(at - low) % (2 * span)
    return ops.where(rest < span, rest, 2 * span - rest) + low


def linear_taps(at: Tensor) -> Taps:
    low = ops.floor(at)
    return [(low, low + 1 - at), (low + 1, at - low)]


def within(taps: Taps, extent: int) -> Taps:
    """With positions that are indices into an axis. What lay outside it has no weight."""
    kept = []
    for place, weight in taps:
        inside = (place >= 0) & (place < extent)
        kept.append((cast(ops.where(inside, place, 0), dtypes.int32), ops.where(inside, weight, 0)))
    return kept


def interpolated(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """(N, C, samples) of an image, given taps of shape (N, 1, 1, samples) for each spatial axis."""
    # The taps of all axes are combined along axis 2.
    positions, weights = ops.zeros_like(axes[0][0][0]), ops.ones_like(axes[0][0][1])
    for taps, extent in zip(axes, x.shape[2:], strict=True):
        positions = ops.concat([positions * extent + place for place, _ in taps], 2)
        weights = ops.concat([weights * weight for _, weight in taps], 2)
    samples = ops.take_along_axis(x.flatten(2)[:, :, None], positions)
    # A sample without weight must not make a NaN, and yet gives its weight a gradient.
    samples = ops.where((weights == 0) & ~ops.isfinite(samples), 0, samples)
    return cast((samples * weights).sum(2), x.dtype)


def _grid_taps(at: Tensor, extent: int, mode: str, padding: str, corners: bool) -> Taps:
    def inside(at: Tensor) -> Tensor:
        if padding == "reflection":
            at = _reflected(at, *((0, extent - 1) if corners else (-0.5, extent - 0.5)))
        if padding == "zeros":
            return at
        # Unlike `clip`, this leaves a point on the border no gradient, as in PyTorch.
        return ops.where(at >= extent - 1, extent - 1, ops.where(at > 0, at, 0))

    at = (at + 1) / 2 * (extent - 1) if corners else ((at + 1) * extent - 1) / 2
    if mode == "cubic":
        places = [ops.floor(at) + step for step in (-1, 0, 1, 2)]
        taps = [(inside(place), keys_cubic(abs(at - place), -0.75, ops.where)) for place in places]
    elif mode == "linear":
        taps = linear_taps(inside(at))
    else:
        taps = [(ops.rint(inside(at)), ops.ones_like(at))]
    return within(taps, extent)


def sampled(x: Tensor, grid: Tensor, mode: str, padding: str, corners: bool) -> Tensor:
    """An image (N, C, ...) at the points of a grid (N, ..., rank), which has the last axis first.

    Coordinates run from -1 to 1. `mode` is "nearest", "linear" or "cubic", and `padding` is
    "zeros", "border" or "reflection".
    """
    points, _ = widened(grid.reshape(len(x), 1, 1, math.prod(grid.shape[1:-1]), x.ndim - 2))
    taps = [
        _grid_taps(points[..., -1 - number], extent, mode, padding, corners)
        for number, extent in enumerate(x.shape[2:])
    ]
    return interpolated(x, taps).reshape(*x.shape[:2], *grid.shape[1:-1])
