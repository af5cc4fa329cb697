"""Linear systems and inverses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.linalg import LinAlgError

from lazyml.linalg import methods
from lazyml.linalg.operands import result_dtype, squares, working
from lazyml.linalg.parts import adjoint, as_column, identity, triangle
from lazyml.linalg.running import matrix_check
from lazyml.ops.arguments import as_axes, broadcast_shapes
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, cast, expand
from lazyml.ops.custom_gradients import Function
from lazyml.ops.movement import flatten, moveaxis, reshape
from lazyml.tensor.tensor import Tensor


def singular_check(a: Tensor) -> Tensor:
    return matrix_check("Singular matrix", a.device)


class Solve(Function):
    """The backward pass has the same `check`, so that a singular matrix is reported once."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, check: Tensor) -> Tensor:
        x = methods.solve(a, b, check)
        ctx.save_for_backward(a, x)
        ctx.check = check
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, x = ctx.saved_tensors
        of_b = Solve.apply(adjoint(a), gradient, ctx.check)
        return -of_b @ adjoint(x) if ctx.needs_input_grad[0] else None, of_b, None


class SolveTriangular(Function):
    @staticmethod
    def forward(
        ctx: Any, t: Tensor, b: Tensor, lower: bool, unit: bool, check: Tensor | None
    ) -> Tensor:
        x = methods.solve_triangular(t, b, lower, unit, check)
        ctx.save_for_backward(t, x)
        ctx.settings = lower, unit, check
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (t, x), (lower, unit, check) = ctx.saved_tensors, ctx.settings
        of_b = SolveTriangular.apply(adjoint(t), gradient, not lower, unit, check)
        of_t = triangle(-of_b @ adjoint(x), lower, unit) if ctx.needs_input_grad[0] else None
        return of_t, of_b, None, None, None


class Inverse(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, check: Tensor | None) -> Tensor:
        inverse = methods.solve(a, identity(a, *a.shape[-2:]), check)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        turned = adjoint(*ctx.saved_tensors)
        return -turned @ gradient @ turned, None


def _solve(a: Tensor, b: Tensor, solver: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Bring a system to one working dtype and one batch shape, and its solution back."""
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"matrices of shape {a.shape} do not fit right-hand sides of shape {b.shape}. These "
            f"must be one vector, or matrices with {a.shape[-1]} rows"
        )
    if b.ndim == 1:
        return _solve(a, as_column(b), solver)[..., 0]
    if a.ndim == 2 < b.ndim:  # the batch becomes more columns, so the matrix is factored once
        lined = moveaxis(b, -2, 0)
        return moveaxis(reshape(_solve(a, flatten(lined, 1), solver), lined.shape), 0, -2)
    dtype, batch = result_dtype(a, b), broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (expand(working(x, dtype), (*batch, *x.shape[-2:])) for x in (a, b))
    return cast(solver(a, b), dtype)


def solve(a: TensorLike, b: TensorLike, /) -> Tensor:
    """The `x` for which `a @ x == b`, by Gaussian elimination with partial pivoting.

    `a` is (..., N, N). `b` is one vector (N,), or matrices (..., N, K), and the batch axes
    broadcast. A singular `a` raises `LinAlgError` when the result is read.

        >>> lm.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0]).tolist()
        [1.0, 2.0]
    """
    a, b = as_tensors(a, b)
    return _solve(squares(a, "solve"), b, lambda a, b: Solve.apply(a, b, singular_check(a)))


def solve_triangular(
    a: TensorLike,
    b: TensorLike,
    /,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
) -> Tensor:
    """Like `solve`, but reads only the upper or the `lower` triangle of `a`, as SciPy's does.

    A `trans` of 1 or "T" solves with the transpose, and 2 or "C" with the conjugate transpose.
    `unit_diagonal` takes the diagonal for ones.

        >>> lm.linalg.solve_triangular([[2.0, 9.0], [1.0, 1.0]], [4.0, 3.0], lower=True).tolist()
        [2.0, 1.0]
    """
    a, b = as_tensors(a, b)
    a = squares(a, "solve_triangular")
    if trans in (1, "T", 2, "C"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    elif trans not in (0, "N"):
        raise ValueError(f"trans must be 0, 1 or 2, or 'N', 'T' or 'C', not {trans!r}")
    settings = bool(lower), bool(unit_diagonal), singular_check(a)
    return _solve(a, b, lambda a, b: SolveTriangular.apply(a, b, *settings))


def inv(a: TensorLike, /) -> Tensor:
    """The inverse of each matrix. A singular one raises `LinAlgError` when the result is read.

    >>> lm.linalg.inv([[2.0, 1.0], [2.0, 2.0]]).tolist()
    [[1.0, -0.5], [-1.0, 1.0]]
    """
    a = squares(a, "inv")
    dtype = result_dtype(a)
    return cast(Inverse.apply(working(a, dtype), singular_check(a)), dtype)


def tensorsolve(a: TensorLike, b: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """The `x` for which `tensordot(a, x, x.ndim) == b`. `axes` of `a` are first moved last."""
    a, b = as_tensors(a, b)
    if axes is not None:
        moved = as_axes(tuple(axes), a.ndim)
        a = moveaxis(a, moved, tuple(range(-len(moved), 0)))
    shape = a.shape[b.ndim :]
    if a.size != (order := math.prod(shape)) ** 2:
        raise LinAlgError(f"shape {a.shape} is no square matrix when cut after {b.ndim} axes")
    return reshape(solve(reshape(a, (order, order)), flatten(b)), shape)


def tensorinv(a: TensorLike, /, ind: int = 2) -> Tensor:
    """The inverse of `a` as a matrix whose rows are its first `ind` axes, which come last here."""
    a = as_tensor(a)
    if ind <= 0:
        raise ValueError(f"ind must be positive, not {ind}")
    first, second = a.shape[:ind], a.shape[ind:]
    return reshape(inv(reshape(a, (math.prod(first), math.prod(second)))), second + first)
