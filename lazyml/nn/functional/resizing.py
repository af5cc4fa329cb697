"""Padding and resampling of the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.functional import pooling
from lazyml.nn.functional.operands import Sizes, per_axis, widened
from lazyml.nn.functional.sampling import keys_cubic
from lazyml.ops.arguments import as_integers
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.ops.indexing import narrow
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(
    input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad by a flat list of (before, after) amounts, given from the last axis back.

    So `(1, 1, 2, 0)` adds a column at each side and two rows on top. A negative amount crops.
    `mode` is "constant", which fills with `value` or 0, "reflect", "replicate" or "circular".
    `lm.pad` takes NumPy's arguments.
    """
    x, amounts = as_tensor(input), as_integers(pad)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(f"{amounts} are not pairs of amounts for the axes of shape {x.shape}")
    if mode not in _PAD_MODES:
        raise ValueError(f"pad has no mode {mode!r}: use {', '.join(_PAD_MODES)}")
    if value and mode != "constant":
        raise ValueError(f"the mode {mode!r} takes no value")
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2)
    pairs += reversed(list(zip(amounts[::2], amounts[1::2], strict=True)))
    for extent, pair in zip(x.shape, pairs, strict=True):
        most = {"reflect": max(extent - 1, 0), "circular": extent}.get(mode, math.inf)
        if max(pair) > most or extent + sum(min(amount, 0) for amount in pair) < 0:
            raise ValueError(f"the mode {mode!r} cannot pad the shape {x.shape} by {amounts}")

    def cropped(x: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(pairs):
            if before < 0 or after < 0:
                x = narrow(x, axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        return x

    widths = np.maximum(pairs, 0).reshape(-1, 2)
    if mode == "circular":  # the one mode in which PyTorch repeats what is left after cropping
        return ops.pad(cropped(x), widths, "wrap")
    return cropped(ops.pad(x, widths, _PAD_MODES[mode], constant_values=value or 0))


#: The modes that blend neighbours, and how many spatial axes each is for.
_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_PICKING = ("nearest", "nearest-exact", "area")


def interpolate(
    input: TensorLike,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resample the one to three spatial axes of (N, C, ...) to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", or one that blends neighbours: "linear" for one
    axis, "bilinear" or "bicubic" for two, and "trilinear" for three. With those, `align_corners`
    lines up the centres of the corner pixels, and not their outer edges.

    A scaled size is rounded down. With `recompute_scale_factor`, positions follow from the rounded
    size and not from the factor. PyTorch's `antialias` is not offered.
    """
    x = as_tensor(input)
    rank = x.ndim - 2
    if mode not in (*_PICKING, *_BLENDING):
        raise ValueError(f"there is no mode {mode!r}: use {', '.join((*_PICKING, *_BLENDING))}")
    if not 1 <= rank <= 3 or _BLENDING.get(mode, rank) != rank:
        raise ValueError(f"the mode {mode!r} does not fit an input of shape {x.shape}")
    if align_corners is not None and mode in _PICKING:
        raise ValueError(f"align_corners has no meaning in the mode {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ValueError("give either size or scale_factor")
    factors = None
    if size is None:
        factors = np.broadcast_to(np.asarray(scale_factor, float), rank)
        size = [math.floor(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    counts = per_axis("the output's size", size, rank)
    if mode == "area":
        return getattr(pooling, f"adaptive_avg_pool{rank}d")(x, counts)  # type: ignore[no-any-return]
    given = [None] * rank if factors is None or recompute_scale_factor else factors.tolist()
    return resized(x, counts, given, mode, bool(align_corners))


def source_step(x: Tensor, axis: int, count: int, factor: float | None, corners: bool) -> Any:
    """How far apart results lie in `x`, in PyTorch's precision: rounding decides what is picked."""
    real: Any = np.float64 if x.dtype is dtypes.float64 else np.float32
    if corners:
        return real(x.shape[axis] - 1) / real(count - 1) if count > 1 else real(0)
    return real(1 / factor) if factor else real(x.shape[axis]) / real(count)


def resized(
    x: Tensor, counts: Sequence[int], factors: Sequence[float | None], mode: str, corners: bool
) -> Tensor:
    """`interpolate` for checked arguments. Without a factor, the sizes place an axis's results."""
    x, dtype = widened(x) if mode in _BLENDING else (x, x.dtype)
    for axis, (count, factor) in enumerate(zip(counts, factors, strict=True), 2):
        step = source_step(x, axis, count, factor, corners)
        centre = step.dtype.type(0 if corners or mode == "nearest" else 0.5)
        positions = (np.arange(count, dtype=step.dtype) + centre) * step
        if mode in _BLENDING:
            x = _blend(x, axis, positions - centre, cubic=mode == "bicubic")
        else:
            x = _pick(x, axis, np.minimum(positions.astype(np.int32), x.shape[axis] - 1))
    return cast(x, dtype)


def _pick(x: Tensor, axis: int, index: Array) -> Tensor:
    times = len(index) // max(x.shape[axis], 1)
    if not np.array_equal(index, np.repeat(np.arange(x.shape[axis]), times)):
        return ops.take(x, index, axis)
    # Plain repetition is a view, whose gradient is a sum and not a scatter.
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    repeated = ops.broadcast_to(x.unsqueeze(axis + 1), (*before, x.shape[axis], times, *after))
    return repeated.reshape(*before, len(index), *after).copy()


def _blend(x: Tensor, axis: int, positions: Array, cubic: bool) -> Tensor:
    positions = positions if cubic else np.maximum(positions, 0)
    result = None
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        index = np.floor(positions) + offset
        distance = np.abs(positions - index)
        weight = keys_cubic(distance) if cubic else 1 - distance
        weight = weight.reshape((-1,) + (1,) * (x.ndim - axis - 1))
        values = ops.take(x, index.clip(0, x.shape[axis] - 1).astype(np.int32), axis)
        term = values * ops.asarray(weight, x.dtype, device=x.device)
        result = term if result is None else result + term
    assert result is not None
    return result
