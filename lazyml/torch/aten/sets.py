"""Distinct elements, membership and counts. Every NaN is distinct, as in PyTorch."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast
from lazyml.ops.indexing import nonzero_int32, taken
from lazyml.ops.movement import pad_constant
from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers

#: Up to this many candidates, comparing with each takes less time than sorting them.
_FEW = 64

Found = tuple[Tensor, Tensor, Tensor]


def _wanted(found: Found, inverse: bool, counts: bool) -> Found:
    """What is not asked for is empty, and is never computed."""
    none = ops.zeros(0, dtypes.int64)
    return found[0], found[1] if inverse else none, found[2] if counts else none


def _axis(x: Tensor, axis: int) -> int:
    axis = as_axis(axis, x.ndim)
    if x.shape.count(0) > (not x.shape[axis]):
        raise RuntimeError("There are 0 sized dimensions that are not selected for unique")
    return axis


@lowers("_unique2", meta=False)
def unique(x: Tensor, sort: bool, inverse: bool, counts: bool) -> Found:
    if not (inverse or counts):
        return _wanted((ops.unique_values(x), x, x), False, False)
    found = ops.unique_all(x)
    return _wanted((found.values, found.inverse_indices, found.counts), inverse, counts)


@lowers("_unique", meta=False)
def unique_pair(x: Tensor, sort: bool, inverse: bool) -> tuple[Tensor, Tensor]:
    return unique(x, sort, inverse, False)[:2]


@lowers("unique_dim", meta=False)
def unique_dim(x: Tensor, axis: int, sort: bool, inverse: bool, counts: bool) -> Found:
    found = ops.unique(x, return_inverse=True, return_counts=True, axis=_axis(x, axis))
    return _wanted(found, inverse, counts)


def _runs(x: Tensor, axis: int) -> Found:
    """The first slice of each run of equal ones, each slice's run, and the runs' lengths."""
    if not (count := x.shape[axis]):
        return _wanted((x, x, x), False, False)
    rows = ops.moveaxis(x, axis, 0).reshape(count, -1)
    opens = pad_constant((rows[1:] != rows[:-1]).any(1), [(1, 0)], True)
    (starts,) = nonzero_int32(opens)
    lengths = pad_constant(starts[1:], [(0, 1)], count) - starts
    return taken(x, starts, axis), ops.cumsum(opens) - 1, cast(lengths, dtypes.int64)


@lowers("unique_dim_consecutive", meta=False)
def unique_dim_consecutive(x: Tensor, axis: int, inverse: bool, counts: bool) -> Found:
    return _wanted(_runs(x, _axis(x, axis)), inverse, counts)


@lowers("unique_consecutive", meta=False)
def unique_consecutive(x: Tensor, inverse: bool, counts: bool, axis: int | None) -> Found:
    if axis is not None and x.ndim:
        return unique_dim_consecutive(x, axis, inverse, counts)
    values, runs, lengths = _runs(ops.flatten(x), 0)
    return _wanted((values, runs.reshape(x.shape), lengths), inverse, counts)


@lowers("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def isin(x: Any, pool: Any, *, assume_unique: bool, invert: bool) -> Tensor:
    if not isinstance(pool, Tensor):
        found = ops.equal(x, pool)
    elif not isinstance(x, Tensor):
        found = ops.equal(pool, x).any()
    elif pool.size <= _FEW:
        found = (x[..., None] == ops.flatten(pool)).any(-1)
    else:
        found = ops.isin(x, pool)
    return ~found if invert else found


@lowers("bincount", meta=False)
def bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    if weights is not None and weights.dtype is not dtypes.float32:
        weights = cast(weights, dtypes.float64)
    try:
        return ops.bincount(x, weights if x.size else None, least)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None
