"""The Cholesky and QR factorisations."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

from lazyml.linalg import methods
from lazyml.linalg.operands import matrices, result_dtype, squares, working
from lazyml.linalg.parts import adjoint, columns, on_diagonal, padded, triangle
from lazyml.linalg.running import matrix_check, together
from lazyml.linalg.solving import SolveTriangular
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.custom_gradients import Function
from lazyml.ops.elementwise import where
from lazyml.tensor.tensor import Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class _Cholesky(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, upper: bool) -> Tensor:
        ctx.check = matrix_check("Matrix is not positive definite", a.device)
        lower = methods.cholesky(adjoint(a) if upper else a, ctx.check)
        ctx.save_for_backward(lower)
        return lower

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        upper = adjoint(*ctx.saved_tensors)
        inner = triangle(upper @ triangle(gradient, lower=True), lower=True)
        share = (inner + adjoint(triangle(inner, lower=True, strict=True))) * 0.5
        for _ in ("left", "right"):
            share = adjoint(SolveTriangular.apply(upper, share, False, False, ctx.check))
        return share, None


def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L^H == a`, or with `upper` its conjugate transpose.

    It reads only that triangle of `a`. A matrix that is not positive definite raises `LinAlgError`
    when the result is read.

        >>> lm.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    a = squares(a, "cholesky")
    dtype = result_dtype(a)
    lower = _Cholesky.apply(working(a, dtype), upper)
    return cast(adjoint(lower) if upper else lower, dtype)


class _Qr(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, mode: str) -> tuple[Tensor, ...]:
        found = together(methods.qr(a, mode))
        ctx.save_for_backward(*found)
        ctx.is_unique = mode == "reduced" or (mode == "complete" and a.shape[-2] <= a.shape[-1])
        return found

    @staticmethod
    def backward(ctx: Any, of_q: Tensor, of_r: Tensor) -> Any:
        if not ctx.is_unique:
            raise RuntimeError(
                "qr has no gradient in mode 'raw', nor in mode 'complete' for a tall matrix; "
                "use mode 'reduced'"
            )
        q, r = ctx.saved_tensors
        count, length = r.shape[-2:]
        turn = adjoint(q) @ of_q
        mixed = turn - of_r @ adjoint(r)
        skew = triangle(mixed - adjoint(mixed), lower=True)
        share = q @ (where(on_diagonal(skew), skew * 0.5, skew) - turn) + of_q
        share = SolveTriangular.apply(columns(r, 0, count), adjoint(share), False, False, None)
        return padded(adjoint(share), right=length - count) + q @ of_r, None


@overload
def qr(a: TensorLike, /, mode: Literal["reduced", "complete"] = ...) -> QRResult: ...
@overload
def qr(a: TensorLike, /, mode: Literal["r"]) -> Tensor: ...
@overload
def qr(a: TensorLike, /, mode: Literal["raw"]) -> tuple[Tensor, Tensor]: ...
def qr(a: TensorLike, /, mode: str = "reduced") -> Tensor | tuple[Tensor, Tensor]:
    """`Q` with orthonormal columns and an upper triangular `R`, whose product is `a`.

    For (..., M, N) and `K = min(M, N)`, they are (..., M, K) and (..., K, N). The `mode` "complete"
    gives a square `Q`, "r" gives `R` alone, and "raw" gives LAPACK's reflections and their factors.

        >>> q, r = lm.linalg.qr(lm.ones((5, 2)))
        >>> q.shape, r.shape
        ((5, 2), (2, 2))
    """
    if mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f"qr has no mode {mode!r}: use reduced, complete, r or raw")
    a = matrices(a, "qr")
    dtype = result_dtype(a)
    a = working(a, dtype)
    how = "reduced" if mode == "r" and a.requires_grad else mode  # the gradient needs Q
    found = [cast(x, dtype) for x in _Qr.apply(a, how)]
    return found[-1] if mode == "r" else (found[0], found[1]) if mode == "raw" else QRResult(*found)
