"""Order statistics. The device sorts, and the host works out in float64 which ranks to mix."""

from __future__ import annotations

import math

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.views import Shape
from lazyml.ops.arguments import Axes, as_axes
from lazyml.ops.conversion import TensorLike, as_tensor, asarray, cast
from lazyml.ops.creation import full
from lazyml.ops.elementwise import isnan, where
from lazyml.ops.indexing import take_along_axis
from lazyml.ops.movement import moveaxis, reshape
from lazyml.ops.operands import inexact, require_real
from lazyml.ops.sorting import sort
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

#: Hyndman and Fan's continuous methods. Of `n` elements, the `k`th is the quantile
#: `(k - alpha) / (n + 1 - alpha - beta)`.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def as_fractions(q: TensorLike) -> Array:
    fractions = np.asarray(q, np.float64)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"quantiles must lie in [0, 1]: {q}")
    return fractions


def _ranks(q: Array, count: Array, method: str) -> Array:
    """Where quantiles lie among `count` sorted elements, counted from 0. Fractions interpolate."""
    linear, below = (count - 1) * q, count * q
    ranks = {
        "linear": linear,
        "lower": np.floor(linear),
        "higher": np.ceil(linear),
        "nearest": np.rint(linear),
        "midpoint": (np.floor(linear) + np.ceil(linear)) / 2,
        "inverted_cdf": np.ceil(below) - 1,
        "averaged_inverted_cdf": (np.ceil(below) - 1 + np.floor(below)) / 2,
        "closest_observation": np.rint(below) - 1,
    }
    if method in _CONTINUOUS:
        alpha, beta = _CONTINUOUS[method]
        ranks[method] = below + (alpha + q * (1 - alpha - beta)) - 1
    if method not in ranks:
        raise ValueError(f"{method!r} is no method; they are {', '.join([*ranks, *_CONTINUOUS])}")
    return np.asarray(np.clip(ranks[method], 0, count - 1))


def between(low: Tensor, high: Tensor, weight: TensorLike) -> Tensor:
    """The value part of the way from `low` to `high`. Equal ends give themselves, infinite too."""
    return where(low == high, low, low * (1 - weight) + high * weight)


class Rows:
    """The slices of a tensor over some axes, each sorted as a row of `ordered`."""

    def __init__(self, x: TensorLike, axis: Axes, keepdims: bool) -> None:
        x = as_tensor(x)
        require_real("a quantile", x.dtype)
        axes = as_axes(axis, x.ndim)
        length = math.prod(x.shape[at] for at in axes)
        self._dtype = inexact(x.dtype)
        self._kept = [
            1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
        ]
        rows = reshape(moveaxis(x, axes, range(-len(axes), 0)), (math.prod(self._kept), length))
        if not length:
            rows = full((len(rows), 1), math.nan, device=x.device)
        self.ordered = cast(sort(rows), dtypes.accumulator(self._dtype))

    def at(self, fractions: Array, counts: Array, method: str) -> Tensor:
        """The quantiles of each row's first elements, which the column `counts` counts."""
        ordered, ranks = self.ordered, _ranks(fractions.reshape(1, -1), counts, method)
        low, high = (
            take_along_axis(ordered, near(ranks).astype(np.int64), 1)
            for near in (np.floor, np.ceil)
        )
        return between(low, high, asarray(ranks % 1, ordered.dtype, device=ordered.device))

    def result(self, values: Tensor, leading: Shape) -> Tensor:
        """A row of values for each slice, in the shape and the dtype of a reduction."""
        return cast(reshape(values.T, (*leading, *self._kept)), self._dtype)


def quantile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The quantiles `q`, from 0 to 1, over one axis or several, by default all.

    Between two elements it interpolates linearly, unless `method` names another of NumPy's, such as
    "lower", "nearest" or "hazen". The result is a float, and any NaN gives NaN, as does an empty
    slice. `q` is read on the host, and its axes come first in the result.
    """
    fractions, rows = as_fractions(q), Rows(x, axis, keepdims)
    values = rows.at(fractions, np.array([[rows.ordered.shape[1]]]), method)
    return rows.result(where(isnan(rows.ordered[:, -1:]), math.nan, values), fractions.shape)


def percentile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """Like `quantile`, with `q` from 0 to 100."""
    return quantile(x, np.asarray(q, np.float64) / 100, axis, method=method, keepdims=keepdims)


def median(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value over one axis or several, by default all.

    Of an even count it is the mean of the middle two, where PyTorch takes the lower.
    """
    return quantile(x, 0.5, axis, keepdims=keepdims)
