"""Resizing, and sampling at the points of a grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.nn.functional.resizing import resized, source_step
from lazyml.nn.functional.sampling import keys_cubic, sampled
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gradients import pulled_back, wanted
from lazyml.torch.aten.promotion import wide, wide_floats
from lazyml.torch.table import lowers

Sizes = Sequence[int]


def _picked(mode: str, x: Tensor, counts: Sizes, *factors: float | None) -> Tensor:
    return resized(x, counts, _changing(x, counts, factors), mode, corners=False)


def _blended(mode: str, x: Tensor, counts: Sizes, corners: bool, *factors: float | None) -> Tensor:
    x = wide_floats(f"upsample_{mode}", x)
    return resized(x, counts, _changing(x, counts, factors), mode, corners)


def _changing(x: Tensor, counts: Sizes, factors: Sequence[float | None]) -> list[float | None]:
    """An axis that keeps its size keeps its values, whatever the factor."""
    axes = zip(x.shape[2:], counts, factors, strict=True)
    return [None if extent == count else factor for extent, count, factor in axes]


def _filtered(
    weight_at: Callable[[Array], Array],
    radius: int,
    x: Tensor,
    counts: Sizes,
    corners: bool,
    *factors: float | None,
) -> Tensor:
    """With antialiasing: the filter widens as the image shrinks, and ends at the image's edge."""
    x = wide_floats("upsampling with antialiasing", x)
    for axis, (count, factor) in enumerate(zip(counts, factors, strict=True), 2):
        if count == (extent := x.shape[axis]):
            continue
        step = float(source_step(x, axis, count, factor, corners))
        width, centres = max(step, 1), (np.arange(count)[:, None] + 0.5) * step
        first = np.maximum(np.floor(centres - radius * width + 0.5), 0)
        places = first + np.arange(min(math.ceil(2 * radius * width), extent))
        distances = np.abs(places + 0.5 - centres) / width
        weights = weight_at(distances) * (distances < radius) * (places < extent)
        totals = weights.sum(1, keepdims=True)
        weights = (weights / np.where(totals, totals, 1))[(..., *[None] * (x.ndim - axis - 1))]
        taps = ops.take(x, np.minimum(places, extent - 1).astype(np.int32), axis)
        shares = ops.asarray(weights, x.dtype)
        x = ops.where(shares == 0, 0, taps * shares).sum(axis + 1)
    return x


def _enter(name: str, function: Callable[..., Tensor], *given: Any) -> None:
    def backward(gradient: Tensor, counts: Sizes, shape: Sizes, *options: Any) -> Tensor:
        x = wide(ops.zeros(tuple(shape), gradient.dtype))
        return pulled_back(lambda x: function(*given, x, counts, *options), gradient, x)[0]

    lowers(f"{name}?")(functools.partial(function, *given))
    lowers(f"{name}_backward?")(backward)


for _rank, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    _enter(f"upsample_nearest{_rank}d", _picked, "nearest")
    _enter(f"_upsample_nearest_exact{_rank}d", _picked, "nearest-exact")
    _enter(f"upsample_{_mode}{_rank}d", _blended, _mode)
_enter("upsample_bicubic2d", _blended, "bicubic")
_enter("_upsample_bilinear2d_aa", _filtered, lambda distance: 1 - distance, 1)
_enter("_upsample_bicubic2d_aa", _filtered, lambda distance: keys_cubic(distance, -0.5), 2)
_enter("_upsample_lanczos2d_aa", _filtered, lambda at: np.sinc(at) * np.sinc(at / 3), 3)


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """As PyTorch's manual has it, a coordinate that is NaN counts as -1."""
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampled(
        wide_floats("grid_sampler", x), ops.where(ops.isnan(grid), -1, grid), *names, corners
    )


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sampler_backward(gradient: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> Any:
    *options, needs = rest
    found = pulled_back(lambda *pair: grid_sampler(*pair, *options), gradient, x, grid)
    return wanted(found, (needs[0], True))
