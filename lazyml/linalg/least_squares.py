"""Ranks, pseudo-inverses and least squares: an SVD in which the smallest values count as zero."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numpy.linalg import LinAlgError

from lazyml.ambient import no_grad, regions, without_autocast
from lazyml.ir import dtypes
from lazyml.linalg.operands import matrices, result_dtype, squares, widest
from lazyml.linalg.parts import adjoint, as_column, as_row
from lazyml.linalg.parts import hermitian as mirrored
from lazyml.linalg.spectra import Svd, svdvals
from lazyml.ops import reduction
from lazyml.ops.arguments import broadcast_shapes
from lazyml.ops.complex_numbers import conj, real
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, asarray, cast, expand
from lazyml.ops.creation import zeros
from lazyml.ops.custom_gradients import Function
from lazyml.ops.data_types import finfo
from lazyml.ops.elementwise import where
from lazyml.tensor.tensor import Tensor

#: Stands for an `rtol` that was not given, since None has a meaning.
_NOT_GIVEN: Any = ...


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _tolerance(given: TensorLike, like: Tensor) -> Tensor:
    """One tolerance for all matrices or for each, in a shape that broadcasts against values."""
    return as_column(asarray(given, like.dtype.real, device=like.device).detach())


def _noise(a: Tensor) -> float:
    """What an SVD of `a` may leave of a singular value that is 0, over the largest.

    In double precision this is NumPy's bound. In single precision that would reach 0.1 for a
    million rows, so it is the size that rounding errors have in practice.
    """
    size = max(*a.shape[-2:], 4)
    return float(finfo(a.dtype).eps) * (size if a.dtype.real.bits == 64 else 2 * math.sqrt(size))


def _inverted(a: Tensor, cutoff: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two factors of the pseudo-inverse, the singular values, and which of those count."""
    s, u, vh = Svd.apply(a, True, False)
    counts = s > cutoff * s[..., :1]
    return adjoint(vh) * as_row(where(counts, 1 / s, 0)), adjoint(u), s, counts


def _through_pinv(a: Tensor, inverse: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of `a` from that of its pseudo-inverse, while the rank stays as it is."""
    if a.shape[-2] < a.shape[-1]:  # so that no square of the longer side is made
        return adjoint(_through_pinv(adjoint(a), adjoint(inverse), adjoint(gradient)))
    turned = adjoint(inverse)
    left = adjoint(gradient) @ (inverse @ turned)
    right = turned @ (inverse @ adjoint(gradient))
    outside = left - a @ (inverse @ left) + right - right @ (inverse @ a)
    return outside - turned @ (gradient @ turned)


class _PseudoInverse(Function):
    @staticmethod
    @without_autocast()
    def forward(ctx: Any, a: Tensor, cutoff: Tensor) -> Tensor:
        left, right, _, _ = _inverted(a, cutoff)
        inverse = left @ right
        ctx.save_for_backward(a, inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, inverse = ctx.saved_tensors
        return _through_pinv(a, inverse, gradient), None


class _LeastSquares(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, cutoff: Tensor) -> tuple[Tensor, ...]:
        left, right, s, counts = _inverted(a, cutoff)
        ctx.save_for_backward(a, b, cutoff)
        return left @ (right @ b), s, counts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
        a, b, cutoff = ctx.saved_tensors
        inverse = _PseudoInverse.apply(a, cutoff)
        of_a = _through_pinv(a, inverse, gradient @ adjoint(b)) if ctx.needs_input_grad[0] else None
        return of_a, adjoint(inverse) @ gradient, None


def _may_hold(condition: Tensor) -> bool:
    """Read a condition. One that differs by sample under `vmap` cannot be read, and may hold."""
    return any(region.withholds(condition.node) for region in regions.get()) or bool(condition)


def pinv(
    a: TensorLike,
    /,
    rcond: TensorLike | None = None,
    hermitian: bool = False,
    *,
    rtol: TensorLike | None = _NOT_GIVEN,
) -> Tensor:
    """The Moore-Penrose pseudo-inverse of each matrix: (..., M, N) gives (..., N, M).

    Singular values up to `rcond`, or `rtol`, times the largest count as zero. By default only those
    do that rounding in the SVD could have made. `rtol=None` means `max(M, N)` times the epsilon of
    the dtype, as in NumPy. `hermitian` reads only the lower triangle.

        >>> lm.linalg.pinv([[2.0, 0.0], [0.0, 0.0]]).tolist()
        [[0.5, 0.0], [0.0, 0.0]]
    """
    a = mirrored(squares(a, "pinv"), lower=True) if hermitian else matrices(a, "pinv")
    dtype = result_dtype(a)
    a = widest(a, dtype)
    if rtol is _NOT_GIVEN:
        rtol = _noise(a) if rcond is None else rcond
    elif rcond is not None:
        raise ValueError("rcond and rtol mean the same, so give only one")
    cutoff = _tolerance(max(a.shape[-2:]) * finfo(dtype).eps if rtol is None else rtol, a)
    batch = broadcast_shapes(a.shape[:-2], cutoff.shape[:-1])
    return cast(_PseudoInverse.apply(expand(a, (*batch, *a.shape[-2:])), cutoff), dtype)


@without_autocast()
def lstsq(a: TensorLike, b: TensorLike, /, rcond: float | None = None) -> LstsqResult:
    """The shortest `x` among those that bring `a @ x` nearest to `b`.

    `a` is (..., M, N), and `b` is (M,) or (..., M, K). The result has the `solution`, the squared
    `residuals` of its columns, the `rank`, and the `singular_values`. `rcond` is as in `pinv`.

    As in NumPy, `residuals` is empty unless `M > N` and the rank is full. So for a tall matrix this
    waits for the device, which `pinv(a) @ b` does not. Under `vmap` any rank gives residuals.

        >>> lm.linalg.lstsq([[1.0], [1.0]], [1.0, 3.0]).solution.tolist()
        [2.0]
    """
    a, b = as_tensors(a, b)
    (height, width), is_vector = matrices(a, "lstsq").shape[-2:], b.ndim == 1
    if not b.ndim or b.shape[-min(b.ndim, 2)] != height:
        raise LinAlgError(f"matrices of shape {a.shape} do not fit targets of shape {b.shape}")
    dtype, b = result_dtype(a, b), as_column(b) if is_vector else b
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (expand(widest(x, dtype), (*batch, *x.shape[-2:])) for x in (a, b))
    if rcond is None or rcond < 0:
        rcond = _noise(a) if rcond is None else finfo(a.dtype).eps
    x, s, counts = _LeastSquares.apply(a, b, _tolerance(rcond, a))
    rank = reduction.sum(counts, -1, dtypes.int32)
    if height > width and _may_hold(reduction.all(rank == width)):
        error = b - a @ x
        residuals = cast(reduction.sum(real(error * conj(error)), -2), dtype.real)
    else:
        residuals = zeros(0, dtype.real, device=a.device)
    x = cast(x[..., 0] if is_vector else x, dtype)
    return LstsqResult(x, residuals, rank, cast(s.detach(), dtype.real))


@no_grad
def matrix_rank(
    a: TensorLike,
    /,
    tol: TensorLike | None = None,
    hermitian: bool = False,
    *,
    rtol: TensorLike | None = None,
) -> Tensor:
    """How many singular values of each matrix exceed `tol`, or `rtol` times the largest.

    By default `rtol` is `max(M, N)` times the epsilon of the dtype. `hermitian` reads only the
    lower triangle.

        >>> lm.linalg.matrix_rank(lm.ones((3, 3))).item()
        1
    """
    a = as_tensor(a)
    if tol is not None and rtol is not None:
        raise ValueError("give only one of tol and rtol")
    if a.ndim < 2:
        return cast(reduction.any(a != 0), dtypes.int64)
    a = mirrored(squares(a, "matrix_rank"), lower=True) if hermitian else a
    s = svdvals(widest(a, result_dtype(a)))
    if tol is not None:
        return reduction.sum(s > _tolerance(tol, s), -1)
    if rtol is None:  # integers are exact, so only the work has rounded
        rtol = max(a.shape[-2:]) * finfo(a.dtype if a.dtype.is_inexact else s.dtype).eps
    return reduction.sum(s > _tolerance(rtol, s) * s[..., :1], -1)
