"""Distances between rows. The differences of all pairs are fused into sums, and never stored."""

from __future__ import annotations

import math

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.ops.indexing import scatter, select, taken
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import wide
from lazyml.torch.table import lowers

#: The pairs of so many rows can be counted in 32 bits.
_MOST_ROWS = 46_340


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return wide(a)[..., :, None, :] - wide(b)[..., None, :, :]


@lowers("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, mode: int | None = None) -> Tensor:
    sizes = abs(_differences(a, b))
    if p == 0:
        return ops.sum(ops.minimum(ops.ceil(sizes), 1), -1)
    if p == 1 or not sizes.size:
        return ops.sum(sizes, -1)
    if p == math.inf:
        return ops.max(sizes, -1)
    if p == 2:
        return ops.sqrt(ops.sum(sizes * sizes, -1))
    return ops.sum(sizes**p, -1) ** (1 / p)


@lowers("_cdist_backward")
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    differences = _differences(a, b)
    if not differences.size:
        return ops.zeros_like(a)
    sizes, distances = abs(differences), wide(distances)[..., None]
    if p == 0:
        slopes = ops.zeros_like(differences)
    elif p == 1:
        slopes = ops.sign(differences)
    elif p == math.inf:
        slopes = ops.where(cast(sizes, a.dtype) == distances, ops.sign(differences), 0)
    elif p == 2:
        slopes = differences * ops.where(distances == 0, 0, 1 / distances)
    else:
        slopes = ops.where(sizes == 0, 0, ops.sign(differences) * (sizes / distances) ** (p - 1))
    return ops.sum(wide(gradient)[..., None] * slopes, -2)


def _places(count: int) -> Tensor:
    """For each two rows, their place in the list of `pdist`. Equal ones are just past its end."""
    if count > _MOST_ROWS:
        raise NotImplementedError(f"pdist takes {_MOST_ROWS} rows on lazyml, and got {count}")
    rows = ops.arange(count, dtype=dtypes.int32)
    first, second = ops.minimum(rows[:, None], rows), ops.maximum(rows[:, None], rows)
    places = first * (2 * count - first - 3) // 2 + second - 1
    return ops.where(first == second, count * (count - 1) // 2, places)


@lowers("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    square = cdist(x, x, p)
    listed = ops.zeros(len(x) * (len(x) - 1) // 2 + 1, square.dtype)
    return scatter(listed, select(listed, {0: _places(len(x))}, 0), square)[:-1]


@lowers("_pdist_backward")
def pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    def square(listed: Tensor) -> Tensor:
        return taken(ops.pad(listed, (0, 1)), _places(len(x)))

    return cdist_backward(square(gradient), x, x, p, square(distances))
