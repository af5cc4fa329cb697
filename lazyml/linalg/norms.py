"""Norms of matrices, and condition numbers."""

from __future__ import annotations

import math

from numpy.linalg import LinAlgError

from lazyml.linalg.operands import matrices, result_dtype, squares, widest
from lazyml.linalg.parts import per_matrix
from lazyml.linalg.solving import Inverse
from lazyml.linalg.spectra import svdvals
from lazyml.ops import reduction
from lazyml.ops.arguments import Axes, as_axes
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.ops.elementwise import isnan, where
from lazyml.ops.matrices import as_matrices
from lazyml.ops.movement import moveaxis
from lazyml.ops.norms import vector_norm
from lazyml.tensor.tensor import Tensor


def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """A norm of each matrix in the last two axes.

    `ord` is "fro" for the root of the sum of squares, "nuc" for the sum of the singular values, 2
    for the largest of those, 1 for the largest sum of magnitudes in a column, or `inf` for that in
    a row. -2, -1 and `-inf` give the smallest.
    """
    x = as_matrices(x, "matrix_norm")
    if ord in ("fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        result = vector_norm(svdvals(x), axis=-1, ord=1 if ord == "nuc" else float(ord) * math.inf)
        return per_matrix(result) if keepdims else result
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ValueError(f"{ord!r} is no order of a matrix norm")
    sums = vector_norm(x, axis=-2 if abs(ord) == 1 else -1, keepdims=True, ord=1)
    return vector_norm(sums, axis=(-2, -1), keepdims=keepdims, ord=math.copysign(math.inf, ord))


def norm(
    x: TensorLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """`vector_norm` if `axis` is one axis, and `matrix_norm` if it is two. None means all.

    Without an `ord`, it is the root of the sum of squares over any number of axes.
    """
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else float(ord))
    if len(axes) != 2:
        raise ValueError(f"a norm of order {ord!r} cannot run over axes {axes} of {x.shape}")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(result, (-2, -1), axes) if keepdims else result


def cond(x: TensorLike, /, p: float | str | None = None) -> Tensor:
    """The condition number of each matrix: its norm times that of its inverse.

    `p` is an order of `matrix_norm`. The default, 2, gives the largest singular value over the
    smallest, and serves any shape. A singular matrix gives `inf`, or a number near `1 / eps`.

        >>> lm.linalg.cond([[4.0, 0.0], [0.0, 0.5]]).item()
        8.0
    """
    x = matrices(x, "cond")
    if 0 in x.shape[-2:]:
        raise LinAlgError(f"an empty matrix, as in shape {x.shape}, has no condition number")
    dtype = result_dtype(x)
    x = widest(x, dtype)
    if p is None or p in (2, -2):
        s = svdvals(x)
        result = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    elif p == "nuc":
        s = svdvals(squares(x, "cond"))
        result = reduction.sum(s, -1) * reduction.sum(1 / s, -1)
    else:
        inverse = Inverse.apply(squares(x, "cond"), None)
        result = matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p)
    is_singular = isnan(result) & ~reduction.any(isnan(x), (-2, -1))
    return cast(where(is_singular, math.inf, result), dtype.real)
