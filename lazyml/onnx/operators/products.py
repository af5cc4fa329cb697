"""Matrix products, and determinants."""

from __future__ import annotations

from lazyml import linalg, ops
from lazyml.nn.functional.operands import widened
from lazyml.onnx.operators.table import operator
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    product = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
    result = product if alpha == 1 else product * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return cast(result, product.dtype)


@operator("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *xs)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return cast(linalg.det(widened(x)[0]), x.dtype)
