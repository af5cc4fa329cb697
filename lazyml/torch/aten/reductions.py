"""Sums, extremes, moments and norms over axes.

The meta kernel knows the shape of a result, so entries reshape to it and ignore `keepdim`.
"""

from __future__ import annotations

from typing import Any

import torch

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.arguments import as_axes
from lazyml.ops.conversion import bitcast, cast
from lazyml.ops.norms import vector_norm
from lazyml.ops.operands import require_real
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import in_dtype, require_float
from lazyml.torch.lowering import Result
from lazyml.torch.table import kernel, lowers

Dims = int | list[int] | None


def axes_of(x: Tensor, dim: Dims) -> tuple[int, ...]:
    """An empty list means all axes, and a tensor without axes may be reduced along axis 0."""
    return as_axes(None if dim == [] or not x.ndim else dim, x.ndim)


def shaped(values: Any, results: list[Result]) -> tuple[Tensor, ...]:
    return tuple(x.reshape(like.shape) for x, like in zip(values, results, strict=True))


# Totals


@lowers("sum sum.dim_IntList")
def sum_(x: Tensor, dim: Dims = None, *_: Any, dtype: Any, result: Result) -> Tensor:
    x, axes = in_dtype(x, result.dtype), axes_of(x, dim)
    total = ops.any(x, axes) if x.dtype is dtypes.bool else ops.sum(x, axes, x.dtype)
    return total.reshape(result.shape)


@lowers("nansum")
def nansum(x: Tensor, dim: Dims, *_: Any, dtype: Any, result: Result) -> Tensor:
    x = ops.where(ops.isnan(x), 0, x) if x.dtype.is_inexact else x
    return sum_(x, dim, dtype=dtype, result=result)


@lowers("prod prod.dim_int")
def prod(x: Tensor, dim: Dims = None, *_: Any, dtype: Any, result: Result) -> Tensor:
    x, axes = in_dtype(x, result.dtype), axes_of(x, dim)
    total = ops.all(x, axes) if x.dtype is dtypes.bool else ops.prod(x, axes, x.dtype)
    return total.reshape(result.shape)


@lowers("mean mean.dim")
def mean(x: Tensor, dim: Dims = None, *_: Any, dtype: Any, result: Result) -> Tensor:
    x = in_dtype(x, dtypes.accumulator(result.dtype))
    return ops.mean(x, axes_of(x, dim)).reshape(result.shape)


@lowers("logsumexp")
def logsumexp(x: Tensor, dim: Dims, *_: Any, result: Result) -> Tensor:
    return ops.logsumexp(in_dtype(x, result.dtype), axes_of(x, dim)).reshape(result.shape)


@lowers("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(x: Tensor, dim: Dims) -> Tensor:
    return ops.count_nonzero(x, axes_of(x, dim))


@lowers("hash_tensor")
def hash_tensor(x: Tensor, dim: Dims, *, keepdim: bool, mode: int, result: Result) -> Tensor:
    """The exclusive or of the elements as 64 bits. Each bit of it is the parity of a sum."""
    require_real("hash_tensor", x.dtype)
    wide = cast(x, dtypes.float64 if x.dtype.is_float else dtypes.int64)
    words, places = bitcast(wide, dtypes.uint64)[..., None], ops.arange(64, dtype=dtypes.uint64)
    parities = ops.sum(words >> places, axes_of(x, dim)) & 1
    return ops.sum(parities << places, -1).reshape(result.shape)


# Truth. Here alone an empty list means no axes.


@lowers("any any.dim any.dims")
def any_(x: Tensor, dim: Dims = None, *_: Any, result: Result) -> Tensor:
    return ops.any(x, () if dim == [] else axes_of(x, dim)).reshape(result.shape)


@lowers("all all.dim all.dims")
def all_(x: Tensor, dim: Dims = None, *_: Any, result: Result) -> Tensor:
    return ops.all(x, () if dim == [] else axes_of(x, dim)).reshape(result.shape)


@kernel("equal")
def equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool(torch.eq(x, y).all())


# Extremes. NaN beats every number, and of equal elements the first is found.


@lowers("max amax")
def max_(x: Tensor, dim: Dims = None, *_: Any, result: Result) -> Tensor:
    return ops.max(x, axes_of(x, dim)).reshape(result.shape)


@lowers("min amin")
def min_(x: Tensor, dim: Dims = None, *_: Any, result: Result) -> Tensor:
    return ops.min(x, axes_of(x, dim)).reshape(result.shape)


@lowers("aminmax")
def min_and_max(x: Tensor, *, dim: Dims, keepdim: bool, result: list[Result]) -> tuple[Tensor, ...]:
    return min_(x, dim, result=result[0]), max_(x, dim, result=result[1])


@lowers("argmax")
def argmax(x: Tensor, dim: int | None, *_: Any, result: Result) -> Tensor:
    return ops.argmax(ops.atleast_1d(x), dim).reshape(result.shape)


@lowers("argmin")
def argmin(x: Tensor, dim: int | None, *_: Any, result: Result) -> Tensor:
    return ops.argmin(ops.atleast_1d(x), dim).reshape(result.shape)


@lowers("max.dim")
def max_and_position(x: Tensor, dim: int, *_: Any, result: list[Result]) -> tuple[Tensor, ...]:
    return max_(x, dim, result=result[0]), argmax(x, dim, result=result[1])


@lowers("min.dim")
def min_and_position(x: Tensor, dim: int, *_: Any, result: list[Result]) -> tuple[Tensor, ...]:
    return min_(x, dim, result=result[0]), argmin(x, dim, result=result[1])


# Moments and norms


def _moments(spread: Any, x: Tensor, dim: Dims, correction: Any) -> tuple[Tensor, Tensor]:
    require_float("std and var", x.dtype, or_complex=True)
    axes = axes_of(x, dim)
    return spread(x, axes, correction=1 if correction is None else correction), ops.mean(x, axes)


@lowers("var.correction")
def var(x: Tensor, dim: Dims, *, correction: Any, keepdim: bool, result: Result) -> Tensor:
    return _moments(ops.var, x, dim, correction)[0].reshape(result.shape)


@lowers("std.correction")
def std(x: Tensor, dim: Dims, *, correction: Any, keepdim: bool, result: Result) -> Tensor:
    return _moments(ops.std, x, dim, correction)[0].reshape(result.shape)


@lowers("var_mean.correction")
def var_mean(x: Tensor, dim: Dims, *, correction: Any, keepdim: bool, result: list[Result]) -> Any:
    return shaped(_moments(ops.var, x, dim, correction), result)


@lowers("std_mean.correction")
def std_mean(x: Tensor, dim: Dims, *, correction: Any, keepdim: bool, result: list[Result]) -> Any:
    return shaped(_moments(ops.std, x, dim, correction), result)


@lowers(
    "linalg_vector_norm norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim "
    "norm.ScalarOpt_dim_dtype"
)
def norm(
    x: Tensor, order: Any, dim: Dims = None, *_: Any, dtype: Any = None, result: Result
) -> Tensor:
    x = in_dtype(x, dtype or x.dtype)
    lengths = vector_norm(x, axis=axes_of(x, dim), ord=2 if order is None else order)
    return lengths.reshape(result.shape)
