"""Parts of matrices: diagonals and triangles, and the matrices that are made of these."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from lazyml.ir.dtypes import DTypeLike
from lazyml.ops import reduction
from lazyml.ops.arguments import as_axes
from lazyml.ops.conversion import (
    TensorLike,
    as_tensor,
    as_tensor_for,
    copy,
    expand,
)
from lazyml.ops.creation import eye, iota, ones, zeros_like
from lazyml.ops.elementwise import where
from lazyml.ops.movement import flatten, flip, moveaxis, swapaxes
from lazyml.ops.padding import pad
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.tensor import Tensor


def as_matrices(x: TensorLike, action: str) -> Tensor:
    tensor = as_tensor(x)
    if tensor.ndim < 2:
        raise ValueError(f"{action} needs at least two axes, not shape {tensor.shape}")
    return tensor


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """A view with the last two axes exchanged: (..., M, N) becomes (..., N, M)."""
    return swapaxes(as_matrices(x, "matrix_transpose"), -1, -2)


def _diagonal_numbers(x: Tensor) -> Tensor:
    return iota(x.shape[-2:], 1, x.device) - iota(x.shape[-2:], 0, x.device)


def _diagonal(k: int | Tensor) -> int | Tensor:
    """An integer tensor of one number stays on the device."""
    return k if isinstance(k, Tensor) and k.dtype.is_integer and not k.ndim else operator.index(k)


def tril(x: TensorLike, /, k: int | Tensor = 0) -> Tensor:
    """The lower triangle of the last two axes, with zeros above diagonal `k`.

    `k` is 0 for the main diagonal, and positive above it.
    """
    x = as_matrices(x, "tril")
    return where(_diagonal_numbers(x) <= _diagonal(k), x, zeros_like(x))


def triu(x: TensorLike, /, k: int | Tensor = 0) -> Tensor:
    """The upper triangle of the last two axes, with zeros below diagonal `k`; see `tril`."""
    x = as_matrices(x, "triu")
    return where(_diagonal_numbers(x) >= _diagonal(k), x, zeros_like(x))


def tri(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix with ones at and below diagonal `k`, square and float32 by default."""
    return tril(ones((n_rows, n_rows if n_cols is None else n_cols), dtype, device=device), k)


def identity(n: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """The `n` by `n` identity matrix, float32 by default."""
    return eye(n, dtype=dtype, device=device)


def diagonal(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements at `i` on `axis1` and `i + offset` on `axis2`, as a new last axis.

    The result is a copy, where NumPy gives a view.
    """
    x = moveaxis(as_matrices(x, "diagonal"), (axis1, axis2), (-2, -1))
    rows, columns = x.shape[-2:]
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset >= 0 else -offset * columns
    return copy(flatten(x, -2)[..., start :: columns + 1][..., :length])


def diag(x: TensorLike, /, k: int = 0) -> Tensor:
    """The `k`th diagonal of a matrix, or the matrix that has a vector as that diagonal."""
    x = as_tensor(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag needs a vector or a matrix, not shape {x.shape}")
    columns = expand(pad(x, (max(k, 0), max(-k, 0))), (x.size + abs(k),) * 2)
    return where(_diagonal_numbers(columns) == k, columns, zeros_like(columns))


def diagflat(v: TensorLike, k: int = 0) -> Tensor:
    """The matrix that has the elements of `v`, flattened, as its `k`th diagonal."""
    return diag(flatten(v), k)


def rot90(m: TensorLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """A view that is turned `k` quarters, from the first of two axes towards the second."""
    x, quarters = as_tensor(m), operator.index(k) % 4
    plane = as_axes(axes, x.ndim)
    if len(plane) != 2:
        raise ValueError(f"a rotation needs two axes, not {axes}")
    x = flip(x, [(), plane[1:], plane, plane[:1]][quarters])
    return swapaxes(x, *plane) if quarters % 2 else x


def trace(
    x: TensorLike,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The sum of the `diagonal` that `offset`, `axis1` and `axis2` choose, in `dtype` if given."""
    return reduction.sum(diagonal(as_tensor_for(x, dtype), offset, axis1, axis2), -1, dtype)
