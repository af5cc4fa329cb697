"""Sorting, ranks and searching. Equal elements keep their order, and NaN counts as the largest."""

from __future__ import annotations

import math
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.ops.creation import as_positions, iota
from lazyml.ops.indexing import gather, select_along, taken
from lazyml.ops.operands import alike, part, require_real
from lazyml.ops.reduction import scan
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.indexing import with_axis
from lazyml.torch.aten.promotion import common_dtype, in_dtype
from lazyml.torch.aten.reductions import shaped
from lazyml.torch.lowering import Result
from lazyml.torch.table import lowers

Pair = tuple[Tensor, ...]


def _rows(name: str, x: Tensor, dim: int) -> tuple[Tensor, int]:
    require_real(name, x.dtype)
    return with_axis(x, dim)


def _at(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, for places that are known to be in range."""
    return gather(x, select_along(x, cast(places, dtypes.int32), axis))


@lowers("topk")
def topk(x: Tensor, k: int, dim: int, largest: bool, *_: Any, result: list[Result]) -> Pair:
    rows, axis = _rows("sorting", x, dim)
    return shaped(ops.topk(rows, k if x.ndim else 1, axis, largest=largest), result)


@lowers("sort sort.stable")
def sort(
    x: Tensor, dim: int, descending: bool, stable: Any = None, *, result: list[Result]
) -> Pair:
    return topk(x, ops.atleast_1d(x).shape[dim], dim, descending, result=result)


@lowers("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool, *, result: list[Result]) -> Pair:
    x, axis = _rows("kthvalue", x, dim)
    return shaped([part(y, axis, -1) for y in ops.topk(x, k, axis, largest=False)], result)


def _median(x: Tensor, dim: int, skips_nan: bool) -> Pair:
    """The lower of the middle elements. Unless NaN is skipped, the first NaN takes its place."""
    x, axis = _rows("median", x, dim)
    length = x.shape[axis]
    if not length:
        raise IndexError(f"median(): Expected reduction dim {axis} to have non-zero size.")
    count = ops.sum(~ops.isnan(x), axis, dtypes.int32, keepdims=True)
    if skips_nan:
        rank = ops.where(count == 0, length - 1, count - 1) >> 1
    else:
        rank = ops.where(count < length, count, (length - 1) // 2)
    places = _at(ops.argsort(x, axis), rank, axis)
    return _at(x, places, axis), places


def _whole_median(x: Tensor, skips_nan: bool) -> Tensor:
    if not x.size:
        return cast(ops.full((), math.nan), x.dtype)
    return _median(x.reshape(-1), 0, skips_nan)[0].reshape(())


@lowers("median")
def median(x: Tensor) -> Tensor:
    return _whole_median(x, skips_nan=False)


@lowers("nanmedian")
def nanmedian(x: Tensor) -> Tensor:
    return _whole_median(x, skips_nan=True)


@lowers("median.dim")
def median_along(x: Tensor, dim: int, keepdim: bool, *, result: list[Result]) -> Pair:
    return shaped(_median(x, dim, skips_nan=False), result)


@lowers("nanmedian.dim")
def nanmedian_along(x: Tensor, dim: int, keepdim: bool, *, result: list[Result]) -> Pair:
    return shaped(_median(x, dim, skips_nan=True), result)


@lowers("mode")
def mode(x: Tensor, dim: int, keepdim: bool, *, result: list[Result]) -> Pair:
    """The smallest of the commonest elements, and where it is last met."""
    x, axis = _rows("mode", x, dim)
    values, places = ops.topk(x, x.shape[axis], axis, largest=False)
    ranks = iota(x.shape, axis, x.device)
    starts = scan(ops.where(values != ops.roll(values, 1, axis), ranks, 0), "maximum", axis)
    end = ops.argmax(ranks - starts, axis, keepdims=True)
    return shaped([_at(values, end, axis), _at(places, end, axis)], result)


@lowers("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    rows: Tensor,
    x: Any,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Bisection in one vector, or for each row of `x` in its own. NaN is beyond every number."""
    dtype, length = common_dtype(rows, x), rows.shape[-1]
    rows, x = alike(in_dtype(rows, dtype), in_dtype(x, dtype))
    rows = rows if sorter is None else ops.take_along_axis(rows, sorter)
    low, high = ops.zeros(x.shape, dtypes.int32), ops.full(x.shape, length, dtypes.int32)
    for _ in range(length.bit_length()):
        middle = low + ((high - low) >> 1)
        place = ops.minimum(middle, length - 1)
        key = taken(rows, place) if rows.ndim == 1 else _at(rows, place, rows.ndim - 1)
        is_before = key > x if right or side == "right" else key >= x
        low = ops.where(is_before, low, ops.minimum(middle + 1, high))
        high = ops.where(is_before, middle, high)
    return low if out_int32 else as_positions(low, length)


@lowers("bucketize.Tensor bucketize.Scalar", meta=False)
def bucketize(x: Any, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.ndim})")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
