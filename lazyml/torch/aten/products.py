"""Products of matrices and vectors.

These check their own arguments: the meta kernels accept mixed dtypes and a bias that is too large,
and do not use the words that people know from the CPU and CUDA.
"""

from __future__ import annotations

import string
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Op
from lazyml.nn import functional
from lazyml.ops.conversion import cast
from lazyml.ops.grouped import grouped_gradient, grouped_product
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import scaled, wide
from lazyml.torch.dtypes import theirs
from lazyml.torch.table import lowers


def _require_dtypes(a: Tensor, b: Tensor, names: str = "mat1 and mat2") -> None:
    if a.dtype is not b.dtype:
        raise RuntimeError(
            f"{names} must have the same dtype, but got {theirs(a.dtype)} and {theirs(b.dtype)}"
        )


def _require_factors(a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    if (a.ndim, b.ndim) != ranks:
        raise RuntimeError(
            f"Expected a {ranks[0]}D and a {ranks[1]}D tensor, but got {a.ndim}D and {b.ndim}D"
        )
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        first, second = ("x".join(map(str, x.shape)) for x in (a, b))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({first} and {second})")
    _require_dtypes(a, b)


def _result_dtype(a: Tensor, asked: DType | None) -> DType:
    if asked not in (None, a.dtype, dtypes.accumulator(a.dtype)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return asked or a.dtype


def _product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """`a @ b`. Halves may give their float32 sums as they are, and still use the matrix units."""
    if dtype is a.dtype:
        return a @ b
    if b.ndim == 1:
        return _product(a, b[:, None], dtype)[..., 0]
    return apply(Op.MATMUL, (a, b), (*a.shape[:-1], b.shape[-1]), dtype)


def _plus(bias: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta * bias + alpha * product`. With a `beta` of 0, even NaN in the bias is ignored."""
    pairs = zip(reversed(bias.shape), reversed(product.shape), strict=False)
    if bias.ndim > product.ndim or any(own not in (1, full) for own, full in pairs):
        raise RuntimeError(
            f"The input of shape {list(bias.shape)} cannot be expanded to that of the product, "
            f"{list(product.shape)}"
        )
    product = scaled(product, alpha)
    return product if beta == 0 else product + scaled(cast(bias, product.dtype), beta)


def _affine(
    bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any, asked: DType | None = None
) -> Tensor:
    dtype = _result_dtype(a, asked)
    if bias.dtype is not dtype:
        _require_dtypes(bias, b, "self and mat2")
    # A product of halves may overflow where its scaled value does not, as attention's scores do.
    is_plain = alpha == 1 and beta in (0, 1)
    product = _product(a, b, dtype if is_plain else dtypes.accumulator(dtype))
    return cast(_plus(bias, product, beta, alpha), dtype)


@lowers("mm mm.dtype", meta=False)
def mm(a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    _require_factors(a, b, (2, 2))
    return _product(a, b, _result_dtype(a, dtype))


@lowers("bmm bmm.dtype", meta=False)
def bmm(a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    _require_factors(a, b, (3, 3))
    return _product(a, b, _result_dtype(a, dtype))


@lowers("mv", meta=False)
def mv(matrix: Tensor, vector: Tensor) -> Tensor:
    _require_factors(matrix, vector, (2, 1))
    return matrix @ vector


@lowers("_int_mm")
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    return cast(a, dtypes.int32) @ cast(b, dtypes.int32)


@lowers("addmm addmm.dtype", meta=False)
def addmm(
    bias: Tensor, a: Tensor, b: Tensor, dtype: DType | None = None, *, beta: Any, alpha: Any
) -> Tensor:
    _require_factors(a, b, (2, 2))
    return _affine(bias, a, b, beta, alpha, dtype)


@lowers("_addmm_activation", meta=False)
def addmm_activation(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, use_gelu: bool
) -> Tensor:
    result = addmm(bias, a, b, beta=beta, alpha=alpha)
    return functional.gelu(result) if use_gelu else functional.relu(result)


@lowers("baddbmm baddbmm.dtype", meta=False)
def baddbmm(
    bias: Tensor, a: Tensor, b: Tensor, dtype: DType | None = None, *, beta: Any, alpha: Any
) -> Tensor:
    _require_factors(a, b, (3, 3))
    return _affine(bias, a, b, beta, alpha, dtype)


@lowers("addbmm", meta=False)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    _require_factors(a, b, (3, 3))
    count, rows, depth = a.shape
    side_by_side = ops.reshape(ops.moveaxis(a, 0, 1), (rows, count * depth))
    return _affine(bias, side_by_side, ops.reshape(b, (count * depth, b.shape[2])), beta, alpha)


@lowers("addmv", meta=False)
def addmv(bias: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    _require_factors(matrix, vector, (2, 1))
    return _affine(bias, matrix, vector, beta, alpha)


@lowers("addr")
def addr(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, result: Any) -> Tensor:
    a, b = (wide(cast(x, result.dtype)) for x in (a, b))
    return _plus(bias, ops.outer(a, b), beta, alpha)


@lowers("dot", meta=False)
def dot(a: Tensor, b: Tensor) -> Tensor:
    return vdot(ops.conj(a), b)


@lowers("vdot", meta=False)
def vdot(a: Tensor, b: Tensor) -> Tensor:
    _require_factors(a, b, (1, 1))
    return ops.vecdot(a, b)


@lowers("linalg_cross")
def cross(a: Tensor, b: Tensor, *, dim: int) -> Tensor:
    _require_dtypes(a, b, "input and other")
    return ops.cross(wide(a), wide(b), axis=dim)


@lowers("_trilinear", meta=False)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """The sum of a product of three, each of which lacks some axes. PyTorch's loops over one."""
    _require_dtypes(a, b)
    _require_dtypes(b, c)
    rank = a.ndim + len(axes[0])
    *operands, kept = (
        "".join(
            string.ascii_letters[at] for at in range(rank) if at not in [x % rank for x in some]
        )
        for some in axes[:4]
    )
    return ops.einsum(f"{','.join(operands)}->{kept}", a, b, c)


@lowers("_grouped_mm", meta=False)
def grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: DType | None
) -> Tensor:
    """`ends` cuts an axis of each operand that is only a matrix into groups.

    What lies beyond the last group gives zeros, where PyTorch leaves memory as it finds it.
    """
    _require_dtypes(a, b)
    if bias is not None or dtype not in (None, a.dtype):
        raise RuntimeError("_grouped_mm takes no bias, and no out_dtype but that of its operands")
    if ends is None:
        return bmm(a, b)
    ranks = a.ndim, b.ndim
    if (
        ranks not in ((2, 2), (2, 3), (3, 2))
        or a.shape[-1] != b.shape[-2]
        or ends.ndim != 1
        or any(x.ndim == 3 and len(x) != len(ends) for x in (a, b))
    ):
        raise RuntimeError(
            f"_grouped_mm cannot multiply {a.shape} and {b.shape} with offsets of {ends.shape}"
        )
    if ends.dtype is not dtypes.int32:
        raise RuntimeError(f"Offsets have to be int32, but got {theirs(ends.dtype)}")
    if ranks == (3, 2):
        return grouped_mm(b.mT, a.mT, ends, None, None).mT
    count = len(ends)
    places = ops.arange(len(a) if b.ndim == 3 else len(b), dtype=dtypes.int32)
    groups = ops.sum(cast(ends <= places[:, None], dtypes.int32), 1, dtypes.int32)
    is_inside, groups = (groups < count)[:, None], ops.minimum(groups, count - 1)
    if not (count and a.size and b.size):
        shape = (len(a), b.shape[2]) if b.ndim == 3 else (count, len(a), b.shape[1])
        return ops.zeros(shape, a.dtype)
    if b.ndim == 3:
        return ops.where(is_inside, grouped_product(a, b, groups), 0)
    left, right = (ops.where(is_inside, x, 0) for x in (a.mT, b))
    return grouped_gradient(left, right, groups, count)
