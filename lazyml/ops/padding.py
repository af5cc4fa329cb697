"""Padding. With a constant it is a view; the other modes take from inside the tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ops import reduction
from lazyml.ops.conversion import TensorLike, as_tensor, cast, copy, expand, joined
from lazyml.ops.creation import arange
from lazyml.ops.elementwise import floor, rint, where
from lazyml.ops.indexing import take
from lazyml.ops.movement import flip, pad_constant
from lazyml.ops.operands import inexact, lying_along, part
from lazyml.tensor.tensor import Tensor

_FROM_INSIDE = ("edge", "reflect", "symmetric", "wrap")
_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": reduction.max,
    "minimum": reduction.min,
    "mean": reduction.mean,
}
_MODES = ("constant", "empty", *_FROM_INSIDE, "linear_ramp", *_STATISTICS)


def pad(
    x: TensorLike,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = 0,
    stat_length: Any = None,
) -> Tensor:
    """Add elements before and after each axis.

    `pad_width` is a (before, after) pair for each axis, one pair for all, or one number. The `mode`
    "constant" fills with `constant_values`, given in the same way. "edge" repeats the last element,
    "reflect" mirrors about it, "symmetric" mirrors it too, and "wrap" goes on from the other end.
    "linear_ramp" runs from it to `end_values`. "maximum", "minimum" and "mean" fill with that of
    the nearest `stat_length` elements, by default all.

        >>> lm.pad(lm.asarray([1, 2, 3]), (2, 1), "reflect").tolist()
        [3, 2, 1, 2, 3, 2]
    """
    x = as_tensor(x)
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu" and widths.size:
        raise TypeError(f"pad_width must be whole numbers: {pad_width}")
    if (widths < 0).any():
        raise ValueError(f"pad_width must not be negative: {pad_width}")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if mode in ("constant", "empty") and np.ndim(constant_values) == 0:
        return pad_constant(x, pairs, constant_values)
    if mode not in _MODES:
        raise ValueError(f"pad has no mode {mode!r}; the modes are {', '.join(_MODES)}")
    given = stat_length if mode in _STATISTICS else end_values
    given = constant_values if mode in ("constant", "empty") else given
    options = np.broadcast_to(np.asarray(given), (x.ndim, 2)).tolist()
    for axis, (before, after) in enumerate(pairs):
        if mode in ("constant", "empty"):
            for side, fill in zip(((before, 0), (0, after)), options[axis], strict=True):
                x = pad_constant(x, [side if at == axis else (0, 0) for at in range(x.ndim)], fill)
        elif not (before or after):
            continue
        elif not x.shape[axis]:
            raise ValueError(f"axis {axis} of {x.shape} is empty, so mode {mode!r} cannot pad it")
        elif mode in _FROM_INSIDE:
            x = _pad_from_inside(x, axis, before, after, mode)
        else:
            first = _margin(x, axis, before, mode, options[axis][0])
            last = _margin(flip(x, axis), axis, after, mode, options[axis][1])
            x = joined([first, x, flip(last, axis)], axis)
    return copy(x)


def _margin(x: Tensor, axis: int, width: int, mode: str, option: Any) -> Tensor:
    """What goes before `x`, for the modes that compute it."""
    if mode == "linear_ramp":
        edge = cast(part(x, axis, 0, 1), dtypes.accumulator(inexact(x.dtype)))
        steps = lying_along(arange(width, dtype=edge.dtype.real, device=x.device), axis, x.ndim)
        values, whole = steps * (edge - option) / max(width, 1) + option, floor
    else:
        values, whole = _STATISTICS[mode](part(x, axis, 0, option), axis, keepdims=True), rint
    values = cast(values if x.dtype.is_inexact else whole(values), x.dtype)
    return expand(values, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def _pad_from_inside(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    extent = x.shape[axis]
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
