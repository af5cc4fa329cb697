"""Matrix products."""

from __future__ import annotations

import math

from lazyml.ir import dtypes, views
from lazyml.ir.node import Op
from lazyml.ir.views import Shape
from lazyml.ops.arguments import broadcast_shapes
from lazyml.ops.autocasting import for_product
from lazyml.ops.creation import TensorLike, as_tensors, cast, expand
from lazyml.ops.elementwise import multiply, prepare
from lazyml.ops.movement import moveaxis
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else view_of(x, views.reshape(x.shape, shape))


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NumPy's matrix product. Half precision accumulates in float32."""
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
        operands = (_shaped(left, (rows, depth)), _shaped(right, (depth, *(columns or (1,)))))
        product = apply(Op.MATMUL, operands, (rows, *(columns or (1,))), dtype)
        return _shaped(product, (*first[:-1], *columns))
    try:
        batch = broadcast_shapes(first[:-2], second[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of shapes {first} and {second} do not broadcast"
        ) from None
    rows = first[-2] if len(first) > 1 else 1
    operands = (expand(left, (*batch, rows, depth)), expand(right, (*batch, depth, *columns)))
    product = apply(Op.MATMUL, operands, (*batch, rows, *columns), dtype)
    return _shaped(product, (*batch, *first[-2:-1], *columns))


def dot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NumPy's dot: sums over the last axis of `x1` and the last but one of `x2`."""
    left, right = prepare((x1, x2))
    if not (getattr(left, "ndim", 0) and getattr(right, "ndim", 0)):
        return multiply(left, right)
    if right.ndim <= 2:
        return matmul(left, right)
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"shapes {left.shape} and {right.shape} have no dot product")
    rest = (*right.shape[:-2], right.shape[-1])
    right = _shaped(moveaxis(right, -2, 0), (right.shape[-2], math.prod(rest)))
    return _shaped(matmul(left, right), (*left.shape[:-1], *rest))
