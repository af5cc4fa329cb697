"""Matrices of covariances and of correlations."""

from __future__ import annotations

import operator

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.ops.checks import required
from lazyml.ops.complex_numbers import conj, real
from lazyml.ops.conversion import TensorLike, as_tensors, asarray, cast, common_device
from lazyml.ops.creation import ones
from lazyml.ops.elementwise import abs, maximum, sqrt
from lazyml.ops.joining import concat
from lazyml.ops.matrices import diagonal
from lazyml.ops.movement import squeeze
from lazyml.ops.operands import widened
from lazyml.ops.tiling import atleast_2d
from lazyml.tensor.tensor import Tensor


def _weights(name: str, given: TensorLike, like: Tensor) -> Tensor:
    """A weight for each observation."""
    if given is None:
        return ones(like.shape[1], real(like).dtype, device=like.device)
    if name == "fweights" and not isinstance(given, Tensor) and (np.asarray(given) % 1).any():
        raise TypeError("fweights must be whole numbers")
    weights = asarray(given, real(like).dtype, device=common_device(given, like))
    if weights.shape != like.shape[1:]:
        raise RuntimeError(f"{name} of shape {weights.shape} do not fit {like.shape[1]} samples")
    return required(weights, weights >= 0, f"{name} must not be negative")


def _variables(
    m: TensorLike, y: TensorLike, rowvar: bool, dtype: DTypeLike | None
) -> tuple[dtypes.DType, Tensor]:
    """The result's dtype, and a matrix with a row for each variable."""
    given = [x for x in (m, y) if x is not None]
    if dtype is not None:
        given = [asarray(x, dtype, device=common_device(*given)) for x in given]
    result, parts = widened(*as_tensors(*given))
    if any(x.ndim > 2 for x in parts):
        raise ValueError(f"variables come in a vector or a matrix, not {[x.shape for x in parts]}")
    return result, concat([x.T if x.ndim == 2 and not rowvar else atleast_2d(x) for x in parts])


def _covariances(x: Tensor, ddof: int, fweights: TensorLike, aweights: TensorLike) -> Tensor:
    if fweights is None and aweights is None:
        centred = x - x.mean(1, keepdims=True)
        return centred @ conj(centred).T / max(x.shape[1] - ddof, 0)
    reliability = _weights("aweights", aweights, x)
    weights = _weights("fweights", fweights, x) * reliability
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdims=True) / total
    freedom = total - ddof * (weights * reliability).sum() / total
    return centred @ conj(centred * weights).T / maximum(freedom, 0)


def cov(
    m: TensorLike,
    y: TensorLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: TensorLike = None,
    aweights: TensorLike = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The covariance of each pair of variables. One variable gives its variance, with no axes.

    Args:
        m: A row for each variable, and a column for each observation.
        y: More variables.
        rowvar: If false, the variables are the columns.
        bias: Whether to divide by the number of observations, and not by one less.
        ddof: How much less to divide by, whatever `bias` says.
        fweights: How often each observation was made.
        aweights: How much each observation counts, relative to the others.
        dtype: The dtype to convert the variables to.
    """
    result, x = _variables(m, y, rowvar, dtype)
    ddof = int(not bias) if ddof is None else operator.index(ddof)
    return cast(squeeze(_covariances(x, ddof, fweights, aweights)), result)


def corrcoef(
    x: TensorLike, y: TensorLike = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Pearson's correlation of each pair of variables, which are given as for `cov`."""
    result, variables = _variables(x, y, rowvar, dtype)
    covariances = _covariances(variables, 0, None, None)
    deviations = sqrt(real(diagonal(covariances)))
    ratios = covariances / deviations[:, None] / deviations
    # Rounding can pass 1. Scaling back, unlike clipping, keeps the gradient.
    return cast(squeeze(ratios / maximum(abs(ratios._snapshot()), 1)), result)
