"""Differences, weighted means, ranges and counts."""

from __future__ import annotations

import operator
from typing import Any

from lazyml.ir import dtypes
from lazyml.ops import reduction
from lazyml.ops.arguments import Axes, as_axes, as_axis
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, cast, copy, expand
from lazyml.ops.creation import full_like
from lazyml.ops.indexing import Selection, scatter
from lazyml.ops.joining import concat
from lazyml.ops.movement import moveaxis, reshape
from lazyml.ops.operands import inexact
from lazyml.tensor.building import constant
from lazyml.tensor.tensor import Tensor


def diff(
    x: TensorLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: TensorLike = None,
    append: TensorLike = None,
) -> Tensor:
    """Each element along `axis` less the one before it, taken `n` times over.

    `prepend` and `append` are joined to `x` first. Booleans give whether neighbours differ.
    """
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if n < 0:
        raise ValueError(f"there are no differences of order {n}")
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        pieces = as_tensors(*(piece for piece in (prepend, x, append) if piece is not None))
        x = concat([piece if piece.ndim else expand(piece, edge) for piece in pieces], axis)
    leading = (slice(None),) * axis
    for _ in range(n):
        later, earlier = x[(*leading, slice(1, None))], x[(*leading, slice(-1))]
        x = later != earlier if x.dtype is dtypes.bool else later - earlier
    return copy(x)


def average(
    x: TensorLike,
    /,
    axis: Axes = None,
    weights: TensorLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean. Weights have the shape of `x`, or that of the axes that are averaged.

    With `returned`, it is a tuple that also has the sum of the weights for each mean.
    """
    if weights is None:
        x = as_tensor(x)
        mean = reduction.mean(x, axis, keepdims=keepdims)
        return (mean, full_like(mean, x.size / max(mean.size, 1))) if returned else mean
    x, weights = as_tensors(x, weights)
    axes = as_axes(axis, x.ndim)
    if weights.shape != x.shape:
        if weights.shape != tuple(x.shape[at] for at in axes):
            raise ValueError(f"weights of shape {weights.shape} do not fit {axes} of {x.shape}")
        padded = reshape(weights, weights.shape + (1,) * (x.ndim - len(axes)))
        weights = moveaxis(padded, range(len(axes)), axes)
    dtype = dtypes.promote(inexact(x.dtype), inexact(weights.dtype))
    x, weights = (cast(tensor, dtypes.accumulator(dtype)) for tensor in (x, weights))
    total = reduction.sum(x * weights, axes, keepdims=keepdims)
    weight = reduction.sum(weights, axes, keepdims=keepdims)
    mean = cast(total / weight, dtype)
    return (mean, cast(expand(weight, mean.shape), dtype)) if returned else mean


def ptp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The maximum less the minimum, over one axis or several, by default all."""
    return reduction.max(x, axis, keepdims=keepdims) - reduction.min(x, axis, keepdims=keepdims)


def bincount(x: TensorLike, /, weights: TensorLike = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2, ... occurs in a vector of integers, none negative.

    With `weights`, each element adds its weight in place of 1. The result has at least `minlength`
    bins. The largest value is read from the device.
    """
    x = as_tensor(x)
    if x.dtype.is_float and x.size:
        raise TypeError(f"bincount counts integers, not {x.dtype}")
    values = (
        constant(1, dtypes.int32, x.device) if weights is None else as_tensor(weights, x.device)
    )
    if x.ndim != 1 or (weights is not None and values.shape != x.shape):
        raise ValueError(f"bincount needs vectors of one length: {x.shape} and {values.shape}")
    if weights is not None and not values.dtype.is_float:
        values = cast(values, dtypes.float32)
    # As an unsigned number, a negative one is the largest of all, so one read finds either.
    highest = reduction.reduce(cast(x, dtypes.uint64), "maximum", (0,)).item() if x.size else -1
    if highest > dtypes.int64.highest or operator.index(minlength) < 0:
        raise ValueError("the values and the minlength of bincount must not be negative")
    if highest >= dtypes.int32.highest:
        raise OverflowError(f"bincount has fewer than 2**31 bins, so it cannot count {highest}")
    bins = expand(constant(0, values.dtype, x.device), (max(highest + 1, minlength),))
    totals = scatter(bins, Selection((None,), [cast(x, dtypes.int32)], x.shape), values, "add")
    return cast(totals, dtypes.int64) if weights is None else totals
