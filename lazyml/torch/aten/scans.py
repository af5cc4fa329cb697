"""Running totals and extremes along an axis."""

from __future__ import annotations

import math
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.arguments import as_axis
from lazyml.ops.creation import as_positions, iota
from lazyml.ops.movement import pad_constant
from lazyml.ops.operands import part
from lazyml.ops.reduction import scan
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.elementwise import logaddexp
from lazyml.torch.aten.promotion import computes, in_dtype
from lazyml.torch.lowering import Result
from lazyml.torch.table import lowers


def _running(x: Tensor, combine: str, dim: int) -> Tensor:
    return scan(ops.atleast_1d(x), combine, dim).reshape(x.shape)


@lowers("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: Any, result: Result) -> Tensor:
    combine = "maximum" if result.dtype is dtypes.bool else "add"
    return _running(in_dtype(x, result.dtype), combine, dim)


@lowers("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: Any, result: Result) -> Tensor:
    combine = "minimum" if result.dtype is dtypes.bool else "multiply"
    return _running(in_dtype(x, result.dtype), combine, dim)


def _records(x: Tensor, combine: str, dim: int) -> tuple[Tensor, Tensor]:
    """The extremes so far, and where each was last met."""
    best, shape = _running(x, combine, dim), ops.atleast_1d(x).shape
    places = iota(shape, as_axis(dim, len(shape)), x.device).reshape(x.shape)
    latest = _running(ops.where((x == best) | ops.isnan(x), places, 0), "maximum", dim)
    return best, as_positions(latest, shape[dim])


@lowers("cummax")
def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _records(x, "maximum", dim)


@lowers("cummin")
def cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _records(x, "minimum", dim)


@computes("logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """No one shift suits a whole row. So pairs are added, and their sums are scanned in turn."""
    if x.size == 0 or ops.atleast_1d(x).shape[dim] == 1:
        return x
    axis, length = as_axis(dim, x.ndim), x.shape[dim]

    def padded(y: Tensor, before: int, after: int) -> Tensor:
        widths = [(before, after) if at == axis else (0, 0) for at in range(x.ndim)]
        return pad_constant(y, widths, -math.inf)

    even, odd = part(x, axis, 0, None, 2), padded(part(x, axis, 1, None, 2), 0, length % 2)
    at_odd = logcumsumexp(logaddexp(even, odd), axis)
    at_even = logaddexp(padded(part(at_odd, axis, 0, -1), 1, 0), even)
    return part(ops.stack([at_even, at_odd], axis + 1).flatten(axis, axis + 1), axis, 0, length)
