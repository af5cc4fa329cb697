"""Norms of vectors. Those of matrices can need an SVD, and are in `lazyml/linalg`."""

from __future__ import annotations

import math

from lazyml.ir import dtypes
from lazyml.ops import reduction
from lazyml.ops.arguments import Axes, as_axes
from lazyml.ops.conversion import (
    TensorLike,
    as_tensor,
    cast,
)
from lazyml.ops.elementwise import where
from lazyml.tensor.tensor import Tensor


def _largest(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """The maximum of magnitudes, which is 0 where there are none."""
    if any(x.shape[at] == 0 for at in axes):
        return reduction.sum(x, axes, keepdims=keepdims)
    return reduction.max(x, axes, keepdims=keepdims)


def vector_norm(
    x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over one axis or several, by default all.

    An `ord` of `inf` or `-inf` gives the largest or smallest magnitude, and 0 counts the non-zero
    elements. Where the norm is 0, so is its gradient.
    """
    x = as_tensor(x)
    x = abs(x) if x.dtype.is_complex else x
    dtype, axes = x.dtype if x.dtype.is_float else dtypes.float32, as_axes(axis, x.ndim)
    wide = cast(x, dtypes.accumulator(dtype))
    if ord == math.inf:
        return cast(_largest(abs(wide), axes, keepdims), dtype)
    if ord == -math.inf:
        return cast(reduction.min(abs(wide), axes, keepdims=keepdims), dtype)
    if ord in (0, 1):
        terms = abs(wide) if ord else cast(wide != 0, wide.dtype)
        return cast(reduction.sum(terms, axes, keepdims=keepdims), dtype)
    if ord > 1:
        terms = wide * wide if ord == 2 else abs(wide) ** ord
    else:  # the power of an element that is 0 has no finite gradient
        zero = wide == 0
        terms = where(zero, 0 if ord > 0 else math.inf, abs(where(zero, 1, wide)) ** ord)
    total = reduction.sum(terms, axes, keepdims=keepdims)
    return cast(reduction.root(total, ord) if ord > 0 else total ** (1 / ord), dtype)
