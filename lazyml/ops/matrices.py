"""Parts of matrices, and the products and norms that are built on `matmul` and sums."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.ops import reduction
from lazyml.ops.arguments import Axes, as_axes, axis_numbers
from lazyml.ops.creation import (
    TensorLike,
    as_tensor,
    as_tensor_for,
    as_tensors,
    cast,
    copy,
    expand,
    eye,
    iota,
    ones,
    zeros_like,
)
from lazyml.ops.elementwise import promoted_dtype, where
from lazyml.ops.joining import stack, unstack
from lazyml.ops.linalg import matmul
from lazyml.ops.movement import flatten, moveaxis, pad, permute_dims, reshape, swapaxes
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.tensor import Tensor


def _matrices(x: TensorLike, action: str) -> Tensor:
    tensor = as_tensor(x)
    if tensor.ndim < 2:
        raise ValueError(f"{action} needs at least two axes, not shape {tensor.shape}")
    return tensor


def matrix_transpose(x: TensorLike, /) -> Tensor:
    return swapaxes(_matrices(x, "matrix_transpose"), -1, -2)


def _diagonal_numbers(x: Tensor) -> Tensor:
    return iota(x.shape[-2:], 1, x.device) - iota(x.shape[-2:], 0, x.device)


def _diagonal(k: int | Tensor) -> int | Tensor:
    """An integer tensor of one number stays on the device."""
    return k if isinstance(k, Tensor) and k.dtype.is_integer and not k.ndim else operator.index(k)


def tril(x: TensorLike, /, k: int | Tensor = 0) -> Tensor:
    """Zero what lies above the `k`th diagonal."""
    x = _matrices(x, "tril")
    return where(_diagonal_numbers(x) <= _diagonal(k), x, zeros_like(x))


def triu(x: TensorLike, /, k: int | Tensor = 0) -> Tensor:
    """Zero what lies below the `k`th diagonal."""
    x = _matrices(x, "triu")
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
    """Ones at and below the `k`th diagonal."""
    return tril(ones((n_rows, n_rows if n_cols is None else n_cols), dtype, device=device), k)


def identity(n: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    return eye(n, dtype=dtype, device=device)


def diagonal(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A copy of a diagonal of two axes, as a new last axis."""
    x = moveaxis(_matrices(x, "diagonal"), (axis1, axis2), (-2, -1))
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


def trace(
    x: TensorLike,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    return reduction.sum(diagonal(as_tensor_for(x, dtype), offset, axis1, axis2), -1, dtype)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    left, right = as_tensors(x1, x2)
    return reshape(left, (left.size, 1)) * flatten(right)


def kron(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    left, right = as_tensors(x1, x2)
    rank = max(left.ndim, right.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (left, right))
    blocks = reshape(left, [n for extent in first for n in (extent, 1)])
    product = blocks * reshape(right, [n for extent in second for n in (1, extent)])
    return reshape(product, list(map(operator.mul, first, second)))


def tensordot(x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[Axes] = 2) -> Tensor:
    """Sum products over the last `axes` of `x1` and the first of `x2`, or over two given lists."""
    left, right = as_tensors(x1, x2)
    if not isinstance(axes, Sequence):
        (count,) = axis_numbers(axes)
        if count < 0:
            raise ValueError(f"cannot sum over {axes} axes")
        axes = (range(-count, 0), range(count))
    first, second = (as_axes(some, x.ndim) for some, x in zip(axes, (left, right), strict=True))
    shared = [left.shape[at] for at in first]
    if shared != [right.shape[at] for at in second]:
        raise ValueError(f"axes {first} of {left.shape} and {second} of {right.shape} differ")
    left = permute_dims(left, [*(at for at in range(left.ndim) if at not in first), *first])
    right = permute_dims(right, [*second, *(at for at in range(right.ndim) if at not in second)])
    rows, columns = left.shape[: left.ndim - len(first)], right.shape[len(first) :]
    product = matmul(
        reshape(left, (math.prod(rows), math.prod(shared))),
        reshape(right, (math.prod(shared), math.prod(columns))),
    )
    return reshape(product, rows + columns)


def inner(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    left, right = as_tensors(x1, x2)
    return tensordot(left, right, (-1, -1)) if left.ndim and right.ndim else left * right


def _vectors(x1: TensorLike, x2: TensorLike, axis: int) -> tuple[Tensor, Tensor]:
    left, right = (moveaxis(x, axis, -1) for x in as_tensors(x1, x2))
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"vectors of lengths {left.shape[-1]} and {right.shape[-1]} do not pair")
    return left, right


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Dot products along an axis; the other axes broadcast."""
    left, right = _vectors(x1, x2, axis)
    dtype = promoted_dtype(left, right)
    wide = dtypes.int32 if dtype is dtypes.bool else dtypes.accumulator(dtype)
    return cast(reduction.sum(cast(left, wide) * cast(right, wide), -1, wide), dtype)


def vdot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return vecdot(*map(flatten, as_tensors(x1, x2)))


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    left, right = _vectors(x1, x2, axis)
    if left.shape[-1] != 3:
        raise ValueError(f"a cross product needs vectors of length 3, not {left.shape[-1]}")
    a, b = unstack(left, axis=-1), unstack(right, axis=-1)
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    x, n = _matrices(x, "matrix_power"), operator.index(n)
    if x.shape[-1] != x.shape[-2]:
        raise ValueError(f"matrix_power needs square matrices, not shape {x.shape}")
    if n < 0:
        raise NotImplementedError("a negative power needs an inverse, which lazyml does not have")
    if n == 0:
        return expand(eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape)
    result = x
    for digit in f"{n:b}"[1:]:
        result = result @ result @ x if digit == "1" else result @ result
    return copy(result)


def _largest(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """The maximum of magnitudes, which is 0 where there are none."""
    if any(x.shape[at] == 0 for at in axes):
        return reduction.sum(x, axes, keepdims=keepdims)
    return reduction.max(x, axes, keepdims=keepdims)


def vector_norm(
    x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The `ord`-norm over some axes. Where it is 0, so is its gradient."""
    x = as_tensor(x)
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


def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The Frobenius norm, or that of order ±1 or ±inf, over the last two axes."""
    x = _matrices(x, "matrix_norm")
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise NotImplementedError(f"the {ord!r} norm needs an SVD, which lazyml does not have")
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ValueError(f"{ord!r} is no order of a matrix norm")
    sums = vector_norm(x, axis=-2 if abs(ord) == 1 else -1, keepdims=True, ord=1)
    return vector_norm(sums, axis=(-2, -1), keepdims=keepdims, ord=math.copysign(math.inf, ord))


def norm(
    x: TensorLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """NumPy's norm: of vectors over one axis, and of matrices over two."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else float(ord))
    if len(axes) != 2:
        raise ValueError(f"a norm of order {ord!r} cannot run over axes {axes} of {x.shape}")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(result, (-2, -1), axes) if keepdims else result
