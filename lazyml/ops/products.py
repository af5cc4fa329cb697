"""Products of matrices and vectors: `matmul`, and those that are written with it or with sums."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from lazyml.ir import dtypes
from lazyml.ir.node import Op
from lazyml.ops import reduction
from lazyml.ops.arguments import Axes, as_axes, axis_numbers, broadcast_shapes
from lazyml.ops.autocasting import for_product
from lazyml.ops.complex_numbers import conj
from lazyml.ops.conversion import (
    TensorLike,
    as_tensors,
    cast,
    expand,
)
from lazyml.ops.elementwise import multiply
from lazyml.ops.joining import stack, unstack
from lazyml.ops.movement import flatten, moveaxis, permute_dims, reshape
from lazyml.ops.promotion import prepare, promoted_dtype
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product `x1 @ x2`: (..., M, K) and (..., K, N) give (..., M, N).

    The leading axes broadcast. A vector counts as one row on the left and one column on the right,
    and that axis is left out of the result. Half precision accumulates in float32.

        >>> lm.matmul(lm.ones((5, 2, 3)), lm.ones((3, 4))).shape
        (5, 2, 4)
    """
    if not (isinstance(x1, Tensor) and isinstance(x2, Tensor)):
        x1, x2 = as_tensors(x1, x2)
    left, right = for_product(x1), for_product(x2)
    first, second = left.shape, right.shape
    if not first or not second or first[-1] != second[-2 if len(second) > 1 else 0]:
        raise ValueError(f"shapes {first} and {second} cannot be multiplied as matrices")
    dtype = dtypes.promote(left.dtype, right.dtype)
    if dtype is dtypes.bool:
        return cast(matmul(cast(left, dtypes.int32), cast(right, dtypes.int32)), dtype)
    left, right = cast(left, dtype), cast(right, dtype)
    depth, columns = first[-1], second[-1:] if len(second) > 1 else ()

    if len(second) <= 2:
        # One right operand for all: the batch becomes more rows, and so does its gradient's sum.
        rows = math.prod(first[:-1])
        operands = (reshaped(left, (rows, depth)), reshaped(right, (depth, *(columns or (1,)))))
        product = apply(Op.MATMUL, operands, (rows, *(columns or (1,))), dtype)
        return reshaped(product, (*first[:-1], *columns))
    try:
        batch = broadcast_shapes(first[:-2], second[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of shapes {first} and {second} do not broadcast"
        ) from None
    rows = first[-2] if len(first) > 1 else 1
    operands = (expand(left, (*batch, rows, depth)), expand(right, (*batch, depth, *columns)))
    product = apply(Op.MATMUL, operands, (*batch, rows, *columns), dtype)
    return reshaped(product, (*batch, *first[-2:-1], *columns))


def dot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Sum products over the last axis of `x1` and the last but one, or only, axis of `x2`.

    For vectors and matrices that is `matmul`. Further axes do not broadcast: the result has those
    of `x1` and then those of `x2`. A scalar just multiplies.
    """
    left, right = prepare((x1, x2))
    if not (getattr(left, "ndim", 0) and getattr(right, "ndim", 0)):
        return multiply(left, right)
    if right.ndim <= 2:
        return matmul(left, right)
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"shapes {left.shape} and {right.shape} have no dot product")
    rest = (*right.shape[:-2], right.shape[-1])
    right = reshaped(moveaxis(right, -2, 0), (right.shape[-2], math.prod(rest)))
    return reshaped(matmul(left, right), (*left.shape[:-1], *rest))


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix of all products `x1[i] * x2[j]`. Both are flattened first."""
    left, right = as_tensors(x1, x2)
    return reshape(left, (left.size, 1)) * flatten(right)


def kron(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The Kronecker product: a block for each element of `x1`, which holds `x2` times it."""
    left, right = as_tensors(x1, x2)
    rank = max(left.ndim, right.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (left, right))
    blocks = reshape(left, [n for extent in first for n in (extent, 1)])
    product = blocks * reshape(right, [n for extent in second for n in (1, extent)])
    return reshape(product, list(map(operator.mul, first, second)))


def tensordot(x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[Axes] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `x1` and as many first ones of `x2`.

    `axes` may also be a pair of lists, which name them for each operand. The result has the other
    axes of `x1`, and then those of `x2`.
    """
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
    """Sum products over both last axes: (..., K) and (..., K) give the other axes of both."""
    left, right = as_tensors(x1, x2)
    return tensordot(left, right, (-1, -1)) if left.ndim and right.ndim else left * right


def _vectors(x1: TensorLike, x2: TensorLike, axis: int) -> tuple[Tensor, Tensor]:
    left, right = (moveaxis(x, axis, -1) for x in as_tensors(x1, x2))
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"vectors of lengths {left.shape[-1]} and {right.shape[-1]} do not pair")
    return left, right


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, with `x1` conjugated. Other axes broadcast."""
    left, right = _vectors(x1, x2, axis)
    dtype = promoted_dtype(left, right)
    wide = dtypes.int32 if dtype is dtypes.bool else dtypes.accumulator(dtype)
    return cast(reduction.sum(cast(conj(left), wide) * cast(right, wide), -1, wide), dtype)


def vdot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The dot product of two tensors of one size, both flattened first and `x1` conjugated."""
    return vecdot(*map(flatten, as_tensors(x1, x2)))


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of length 3 along `axis`. The other axes broadcast."""
    left, right = _vectors(x1, x2, axis)
    if left.shape[-1] != 3:
        raise ValueError(f"a cross product needs vectors of length 3, not {left.shape[-1]}")
    a, b = unstack(left, axis=-1), unstack(right, axis=-1)
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)
