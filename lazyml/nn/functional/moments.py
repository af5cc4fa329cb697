"""Means and variances, as the norms take them."""

from __future__ import annotations

import math

from lazyml import ops
from lazyml.nn.functional.operands import widened
from lazyml.ops.conversion import cast
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor


def mean_along(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The mean, keeping the axes. Of no values it is 0, so that no NaN reaches a gradient."""
    return reduce(x, "add", axes) / max(math.prod(x.shape[axis] for axis in axes), 1)


def moments(input: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and biased variance along `axes`, from differences from a value near the mean.

    Half precision takes the first value for that: float32 has digits to spare for it.
    """
    x, dtype = widened(input)
    if dtype.itemsize == 2 and x.size:
        first = input._snapshot()[tuple(slice(1 if at in axes else None) for at in range(x.ndim))]
        near = cast(first, x.dtype)
    else:
        near = mean_along(x._snapshot(), axes)
    difference = x - near
    offset = mean_along(difference, axes)
    variance = mean_along(difference * difference, axes) - offset * offset
    return near + offset, ops.clip(variance, 0)
