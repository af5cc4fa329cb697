"""Reductions and running totals that leave NaN out, as a value that is missing."""

from __future__ import annotations

import math

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike, as_dtype
from lazyml.ops import quantiles, reduction
from lazyml.ops.arguments import Axes
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensor_for, cast
from lazyml.ops.elementwise import abs, isnan, where
from lazyml.ops.indexing import take_along_axis
from lazyml.ops.operands import inexact, widened
from lazyml.tensor.tensor import Tensor


def _filled(x: TensorLike, value: bool, dtype: DTypeLike | None) -> Tensor:
    """NaN replaced by 0 or 1. As booleans, these change no dtype."""
    x = as_tensor_for(x, dtype)
    return where(isnan(x), value, x)


def nansum(
    x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """Like `sum`, with each NaN counted as 0."""
    return reduction.sum(_filled(x, False, dtype), axis, dtype, keepdims=keepdims)


def nanprod(
    x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """Like `prod`, with each NaN counted as 1."""
    return reduction.prod(_filled(x, True, dtype), axis, dtype, keepdims=keepdims)


def nancumsum(x: TensorLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Like `cumsum`, with each NaN counted as 0."""
    return reduction.cumsum(_filled(x, False, dtype), axis, dtype)


def nancumprod(x: TensorLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Like `cumprod`, with each NaN counted as 1."""
    return reduction.cumprod(_filled(x, True, dtype), axis, dtype)


def _count(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return reduction.sum(~isnan(x), axis, dtypes.int32, keepdims=keepdims)


def nanmean(
    x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """Like `mean`, of the elements that are not NaN. With none, the result is NaN."""
    x = as_tensor_for(x, dtype)
    result, (x,) = widened(x if dtype is None else cast(x, inexact(as_dtype(dtype))))
    return cast(nansum(x, axis, keepdims=keepdims) / _count(x, axis, keepdims), result)


def _variance(x: TensorLike, axis: Axes, correction: float, ddof: float, keepdims: bool) -> Tensor:
    if correction and ddof:
        raise ValueError("correction and ddof mean the same; give only one")
    _, (x,) = widened(x)
    distance = abs(where(isnan(x), 0, x - nanmean(x, axis, keepdims=True)))
    freedom = cast(_count(x, axis, keepdims), distance.dtype) - (correction or ddof)
    total = reduction.sum(distance * distance, axis, keepdims=keepdims)
    return total / where(freedom > 0, freedom, math.nan)


def _like_variance(result: Tensor, x: TensorLike) -> Tensor:
    return cast(result, inexact(abs(x).dtype))


def nanvar(
    x: TensorLike,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """Like `var`, of the elements that are not NaN. With too few, the result is NaN."""
    x = as_tensor(x)
    return _like_variance(_variance(x, axis, correction, ddof, keepdims), x)


def nanstd(
    x: TensorLike,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """Like `std`, of the elements that are not NaN. With too few, the result is NaN."""
    x = as_tensor(x)
    return _like_variance(reduction.root(_variance(x, axis, correction, ddof, keepdims)), x)


def nanmax(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Like `max`, of the elements that are not NaN. With none, the result is NaN."""
    return _extreme_number(as_tensor(x), True, axis, keepdims)


def nanmin(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Like `min`, of the elements that are not NaN. With none, the result is NaN."""
    return _extreme_number(as_tensor(x), False, axis, keepdims)


def _extreme_number(x: Tensor, largest: bool, axis: Axes, keepdims: bool) -> Tensor:
    extreme = reduction.max if largest else reduction.min
    if not x.dtype.is_float:
        return extreme(x, axis, keepdims=keepdims)
    best = extreme(where(isnan(x), -math.inf if largest else math.inf, x), axis, keepdims=keepdims)
    return where(reduction.all(isnan(x), axis, keepdims=keepdims), math.nan, best)


def _position(x: Tensor, largest: bool, axis: int | None, keepdims: bool) -> Tensor:
    x = x._snapshot()
    best = _extreme_number(x, largest, axis, True)
    best = required(best, ~isnan(best), "a slice is all NaN")
    return reduction.argmax(x == best, axis, keepdims=keepdims)


def nanargmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Like `argmax`, of the elements that are not NaN.

    A slice with none raises `ValueError` when the result is read.
    """
    return _position(as_tensor(x), True, axis, keepdims)


def nanargmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Like `argmin`, of the elements that are not NaN. See `nanargmax`."""
    return _position(as_tensor(x), False, axis, keepdims)


def nanquantile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Like `quantile`, of the elements that are not NaN. Their numbers are read from the device."""
    rows, fractions = quantiles.Rows(x, axis, keepdims), quantiles.as_fractions(q)
    counts = _count(rows.ordered, 1, True).numpy()
    return rows.result(rows.at(fractions, np.maximum(counts, 1), method), fractions.shape)


def nanpercentile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Like `nanquantile`, with `q` from 0 to 100."""
    return nanquantile(x, np.asarray(q, np.float64) / 100, axis, method=method, keepdims=keepdims)


def nanmedian(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Like `median`, of the elements that are not NaN. With none, the result is NaN."""
    rows = quantiles.Rows(x, axis, keepdims)
    count = _count(rows.ordered, 1, True)
    low, high = (take_along_axis(rows.ordered, at // 2, 1) for at in (count - 1, count))
    return rows.result(quantiles.between(low, high, 0.5), ())
