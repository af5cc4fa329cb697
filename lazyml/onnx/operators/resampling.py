"""Resize and GridSample."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.functional.sampling import keys_cubic, sampled
from lazyml.onnx.operators.table import (
    Static,
    choose,
    integers,
    operator,
)
from lazyml.ops.arguments import as_axes
from lazyml.ops.conversion import cast
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor


def _sources(mode: str, extent: int, count: int, scale: float, roi: Sequence[float]) -> Array:
    """Where each of `count` results lies in an axis of the input."""
    at, exact = np.arange(count, dtype=np.float64), scale * extent
    centres = (at + 0.5) / scale - 0.5
    spread = at / max(count - 1, 1)
    formulas = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + extent / 2 * (1 - count / exact),
        "pytorch_half_pixel": centres * (count > 1),
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": centres + 0.5,
        "align_corners": spread * (extent - 1),
        "tf_crop_and_resize": (extent - 1)
        * (roi[0] + (roi[1] - roi[0]) * (spread if count > 1 else at + 0.5)),
    }
    # Rounding must not decide which side of a tie a position falls on.
    return np.asarray(choose("coordinate_transformation_mode", mode, formulas)).round(9)


def _targets(
    extents: Sequence[int], scales: Static, sizes: Static, policy: str
) -> tuple[list[int], list[float]]:
    """The result's extents, and the scale of each axis."""
    if sizes is None or not sizes.size:
        if scales is None or scales.size != len(extents):
            raise ValueError(f"{len(extents)} scales or sizes are needed")
        counts = np.floor(np.array(extents, np.float32) * scales.astype(np.float32))
        return integers(counts), scales.astype(np.float64).tolist()
    ratios = [count / extent for count, extent in zip(integers(sizes), extents, strict=True)]
    policies = {"stretch": None, "not_larger": min(ratios), "not_smaller": max(ratios)}
    if (ratio := choose("keep_aspect_ratio_policy", policy, policies)) is None:
        return integers(sizes), ratios
    return [int(ratio * extent + 0.5) for extent in extents], [ratio] * len(extents)


_NEAREST = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _taps(sources: Array, is_cubic: bool, shrink: float, a: float) -> tuple[Array, Array]:
    """The positions that each result mixes and their weights, both (taps, results)."""
    radius = 2 if is_cubic else 1
    reach = math.ceil(radius / shrink)
    positions = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.minimum(np.abs(positions - sources) * shrink, radius)
    return positions.astype(np.int64), keys_cubic(distance, a) if is_cubic else 1 - distance


@operator("Resize")
def resize(
    x: Tensor,
    roi: Static = None,
    scales: Static = None,
    sizes: Static = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """One axis at a time. Positions and weights follow from shapes, so the host works them out."""
    along, dtype = as_axes(axes, x.ndim), x.dtype
    is_cubic = choose("mode", mode, {"nearest": None, "linear": False, "cubic": True})
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.reshape(roi, (2, -1)).T.tolist() if crops else [(0, 1)] * len(along)
    targets = _targets([x.shape[at] for at in along], scales, sizes, keep_aspect_ratio_policy)
    if is_cubic is not None:
        x = cast(x, dtypes.promote(dtype, dtypes.float32))
    outside = np.zeros((1,) * x.ndim, bool)
    for axis, count, scale, region in zip(along, *targets, regions, strict=True):
        extent, line = x.shape[axis], (count, *[1] * (x.ndim - axis - 1))
        sources = _sources(coordinate_transformation_mode, extent, count, scale, region)
        if np.array_equal(sources, np.arange(extent)):
            continue
        if crops:
            outside = outside | ((sources < 0) | (sources > extent - 1)).reshape(line)
        if is_cubic is None:
            roundings = _NEAREST | {"simple": np.ceil if scale < 1 else np.floor}
            nearest = choose("nearest_mode", nearest_mode, roundings)(sources)
            x = ops.take(x, nearest.clip(0, extent - 1).astype(np.int64), axis)
            continue
        positions, weights = _taps(
            sources, is_cubic, min(scale, 1) if antialias else 1, cubic_coeff_a
        )
        if exclude_outside:
            weights = weights * ((positions >= 0) & (positions < extent))
        shares = ops.asarray((weights / weights.sum(0)).reshape(-1, *line), x.dtype)
        taps = ops.take(x, positions.clip(0, extent - 1), axis) * shares
        x = functools.reduce(ops.add, ops.unstack(taps, axis=axis))
    x = cast(
        x if dtype.is_float or is_cubic is None else ops.round(x).clip(dtype.lowest, dtype.highest),
        dtype,
    )
    return ops.where(outside, ops.asarray(extrapolation_value, dtype), x) if outside.any() else x


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")
    choose("mode", mode, dict.fromkeys(("nearest", "linear", "cubic")))
    choose("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    if (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    return sampled(x, grid, mode, padding_mode, bool(align_corners))
