"""Functions that are known by samples: their derivatives, integrals and values in between."""

from __future__ import annotations

import math
from typing import Any

from lazyml.ir import dtypes
from lazyml.ops import reduction
from lazyml.ops.arguments import Axes, as_axes, as_axis
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, asarray, cast
from lazyml.ops.elementwise import abs, clip, isinf, isnan, where
from lazyml.ops.indexing import take
from lazyml.ops.joining import concat
from lazyml.ops.movement import flatten
from lazyml.ops.operands import inexact, lying_along, part, widened
from lazyml.ops.promotion import prepare, promoted_dtype
from lazyml.ops.searching import searchsorted
from lazyml.ops.sorting import argsort
from lazyml.ops.statistics import diff
from lazyml.tensor.tensor import Tensor


def ediff1d(ary: TensorLike, to_end: TensorLike = None, to_begin: TensorLike = None) -> Tensor:
    """The differences between neighbours in the flattened tensor, with more values around them."""
    x = flatten(ary)
    pieces = [to_begin, x[1:] - x[:-1], to_end]
    pieces = prepare(tuple(piece for piece in pieces if piece is not None))
    if x.dtype.is_integer and not promoted_dtype(*pieces).is_integer:
        raise TypeError(f"to_begin and to_end must be integers, to join differences of {x.dtype}")
    return concat([asarray(piece, x.dtype, device=x.device) for piece in pieces], None)


def _steps(x: Tensor, axis: int, dtype: dtypes.DType) -> Tensor:
    """Differences as floats. Integers are subtracted first, since times can be large and close."""
    return cast(diff(cast(x, dtypes.int64) if x.dtype.is_integer else x, axis=axis), dtype)


def _derivative(f: Tensor, axis: int, spacing: TensorLike, edge_order: int, dtype: Any) -> Tensor:
    extent = f.shape[axis]
    if extent <= edge_order:
        raise ValueError(f"axis {axis} of shape {f.shape} needs {edge_order + 1} samples or more")
    step = asarray(spacing, device=f.device) if hasattr(spacing, "__len__") else spacing
    if getattr(step, "ndim", 0):
        if step.shape != (extent,):
            raise ValueError(f"coordinates of shape {step.shape} do not fit {extent} samples")
        exact = step if step.dtype.is_integer else asarray(spacing, dtype, device=f.device)
        step = lying_along(_steps(exact, 0, dtype), axis, f.ndim)
        before, after = part(step, axis, None, -1), part(step, axis, 1)
        slopes = _steps(f, axis, dtype) / step
        # The parabola through three samples has each side's slope half way along that side.
        bend = diff(slopes, axis=axis) / (before + after)
        inner = part(slopes, axis, None, -1) + bend * before
        first, last = part(bend * before, axis, None, 1), part(bend * after, axis, -1)
    else:
        step = cast(step, dtype) if isinstance(step, Tensor) else step
        wide = cast(f, dtypes.int64) if f.dtype.is_integer else f
        inner = cast(part(wide, axis, 2) - part(wide, axis, None, -2), dtype) / (2 * step)
        slopes = _steps(f, axis, dtype) / step
        change = diff(slopes, axis=axis) / 2
        first, last = part(change, axis, None, 1), part(change, axis, -1)
    start, end = part(slopes, axis, None, 1), part(slopes, axis, -1)
    if edge_order == 2:
        start, end = start - first, end + last
    return concat([start, inner, end], axis)


def gradient(f: TensorLike, *varargs: TensorLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """The derivative of samples along each axis, by central differences. For autograd, see `grad`.

    `varargs` is one spacing for all axes, or for each axis a spacing or the coordinates of the
    samples. At the ends the differences are one-sided, of `edge_order` 1 or 2. One axis gives a
    tensor, and several a tuple.

        >>> lm.gradient([1.0, 2.0, 4.0, 7.0]).tolist()
        [1.0, 1.5, 2.5, 3.0]
    """
    f = as_tensor(f)
    axes, dtype = as_axes(axis, f.ndim), inexact(f.dtype)
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}")
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not as_tensor(spacings[0], f.device).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"{len(varargs)} spacings do not fit {len(axes)} axes")
    wide = dtypes.accumulator(dtype)
    f = f if f.dtype.is_integer else cast(f, wide)
    results = tuple(
        cast(_derivative(f, at, spacing, edge_order, wide), dtype)
        for at, spacing in zip(axes, spacings, strict=True)
    )
    return results[0] if len(results) == 1 else results


def trapezoid(y: TensorLike, x: TensorLike = None, dx: TensorLike = 1.0, axis: int = -1) -> Tensor:
    """The integral of samples along `axis`, by the trapezoidal rule.

    They lie at the coordinates `x`, which are a vector or broadcast with `y`, or else `dx` apart.
    """
    if x is None:
        dtype, (y, dx) = widened(y, dx)
    else:
        y, x = as_tensors(y, x)
        dtype, (y, wide) = widened(y, x)
        dx = _steps(x if x.dtype.is_integer else wide, 0 if x.ndim == 1 else axis, y.dtype)
        dx = lying_along(dx, as_axis(axis, y.ndim), y.ndim) if x.ndim == 1 else dx
    at = as_axis(axis, y.ndim)
    return cast(reduction.sum(dx * (part(y, at, 1) + part(y, at, None, -1)), axis) / 2, dtype)


def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    left: TensorLike = None,
    right: TensorLike = None,
    period: float | None = None,
) -> Tensor:
    """The values at `x` of the broken line through the points `(xp, fp)`, for ascending `xp`.

    Past its ends they are `left` and `right`, by default those at the ends. With a `period`, all
    abscissae are taken modulo that, and may come in any order. All three operands get gradients.

        >>> lm.interp([0.5, 3.0], [0, 1, 2], [0, 10, 40]).tolist()
        [5.0, 40.0]
    """
    x, xp, fp = as_tensors(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"xp and fp must be vectors of one length: {xp.shape} and {fp.shape}")
    dtype, (*_, fp) = widened(x, xp, fp)
    common = promoted_dtype(x, xp)
    # Integers stay exact until they have been subtracted, since times can be large and close.
    exact = common.is_integer and (period is None or isinstance(period, int))
    places = dtypes.int64 if exact else dtypes.accumulator(inexact(common))
    x, xp = cast(x, places), cast(xp, places)
    if period is not None:
        if period == 0:
            raise ValueError("the period must not be 0")
        period = max(period, -period)
        order = argsort(xp % period)
        x, xp, fp, left, right = x % period, take(xp % period, order), take(fp, order), None, None
        xp = concat([xp[-1:] - period, xp, xp[:1] + period])
        fp = concat([fp[-1:], fp, fp[:1]])
    last = xp.size - 1
    after = clip(searchsorted(xp, x, "right"), min(1, last), last)
    before = after - min(1, last)
    (x0, x1), (f0, f1) = ((take(line, before), take(line, after)) for line in (xp, fp))
    inside = (x >= x0) & (x < x1)
    run, width = where(inside, x - x0, 0), where(inside, x1 - x0, 1)
    share = cast(run, fp.dtype.real) / cast(width, fp.dtype.real)
    between = f0 + share * (f1 - f0)
    # An infinite value holds up to its neighbour, but not at it.
    between = where(isnan(between), where(x == x0, f0, where(isinf(f0), f0 + f1, between)), between)
    result = where(inside, between, where(x < x0, f0, f1))
    if left is not None:
        result = where(x < xp[0], left, result)
    if right is not None:
        result = where(x > xp[-1], right, result)
    return cast(where(isnan(x), math.nan, result), dtype)


def unwrap(
    p: TensorLike, discont: float | None = None, axis: int = -1, *, period: float = math.tau
) -> Tensor:
    """Add multiples of `period` along `axis`, to undo the jumps of a phase that wraps around.

    A step counts as a jump if it is more than `discont`, and more than half a period.
    """
    p = as_tensor(p)
    axis, dtype = as_axis(axis, p.ndim), promoted_dtype(p, period)
    p = cast(p, dtypes.int64 if dtype.is_integer else dtypes.accumulator(dtype))
    steps = diff(p._snapshot(), axis=axis)
    half = period // 2 if dtype.is_integer else period / 2
    turns = (steps + half) // period
    if not dtype.is_integer or period % 2 == 0:  # half a period forwards stays forwards
        turns = turns - cast(((steps + half) % period == 0) & (steps > 0), turns.dtype)
    turns = where(abs(steps) < (period / 2 if discont is None else discont), 0, turns)
    # Whole turns are added up, and not periods, so that no rounding builds up.
    total = reduction.cumulative_sum(turns, axis=axis, include_initial=True)
    return cast(p - part(total, axis, None, p.shape[axis]) * period, dtype)
