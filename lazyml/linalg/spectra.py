"""Eigenvalues and singular values, with their vectors."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

from lazyml.ambient import grad_enabled
from lazyml.linalg import methods
from lazyml.linalg.operands import matrices, result_dtype, squares, working
from lazyml.linalg.parts import (
    adjoint,
    as_column,
    as_row,
    columns,
    main_diagonal,
    on_diagonal,
    rows,
)
from lazyml.linalg.parts import hermitian as mirrored
from lazyml.linalg.running import matrix_check, together
from lazyml.linalg.solving import Solve, singular_check
from lazyml.ops.complex_numbers import conj, real
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.custom_gradients import Function
from lazyml.ops.elementwise import where
from lazyml.tensor.tensor import Tensor

_NO_EIGENVALUES = "Eigenvalues did not converge, as happens with infinities or NaN"
_NO_SVD = "SVD did not converge, as happens with infinities or NaN"


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _needs_gradient(a: Tensor) -> bool:
    """The gradient of values needs their vectors."""
    return a.requires_grad and grad_enabled.get()


def _over(x: Tensor, gaps: Tensor) -> Tensor:
    """`x / gaps`, with 0 for `0 / 0`: equal values do no harm unless their vectors are used."""
    is_idle = (gaps == 0) & (x == 0)
    return where(is_idle, 0, x / where(is_idle, 1, gaps))


def _with_diagonal(diagonal: Tensor, x: Tensor, values: Tensor) -> Tensor:
    """Each `x[i, j]` over `values[j] - values[i]`, with another diagonal."""
    is_own = on_diagonal(x)
    gaps = where(is_own, 1, as_row(values) - as_column(values))
    return where(is_own, as_row(diagonal), _over(x, gaps))


def _skew(x: Tensor) -> Tensor:
    return (x - adjoint(x)) * 0.5


class _Eigh(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, lower: bool, vectors: bool) -> tuple[Tensor, ...]:
        check = matrix_check(_NO_EIGENVALUES, a.device)
        found = together(methods.eigh(a, lower, vectors, check))
        ctx.save_for_backward(*found)
        return found

    @staticmethod
    def backward(ctx: Any, of_values: Tensor, of_vectors: Tensor) -> Any:
        values, v = ctx.saved_tensors
        inner = _with_diagonal(of_values, _skew(adjoint(v) @ of_vectors), values)
        return v @ inner @ adjoint(v), None, None


def _eigh(a: Tensor, triangle: str, vectors: bool) -> list[Tensor]:
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {triangle!r}")
    dtype = result_dtype(a)
    found = _Eigh.apply(working(a, dtype), triangle in "Ll", vectors or _needs_gradient(a))
    return list(map(cast, found, (dtype.real, dtype)))


def eigh(a: TensorLike, /, UPLO: str = "L") -> EighResult:  # noqa: N803
    """The rising `eigenvalues` of symmetric or Hermitian matrices, and `eigenvectors` as columns.

    It reads the lower triangle, or with `UPLO="U"` the upper. A vector's sign or phase is
    arbitrary. Large matrices go to LAPACK on the host.

        >>> lm.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues.tolist()
        [1.0, 3.0]
    """
    return EighResult(*_eigh(squares(a, "eigh"), UPLO, True))


def eigvalsh(a: TensorLike, /, UPLO: str = "L") -> Tensor:  # noqa: N803
    """The eigenvalues of `eigh` alone, which take less work."""
    return _eigh(squares(a, "eigvalsh"), UPLO, False)[0]


class _Eig(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, vectors: bool) -> tuple[Tensor, ...]:
        found = together(methods.eig(a, vectors, matrix_check(_NO_EIGENVALUES, a.device)))
        ctx.save_for_backward(*found)
        ctx.is_complex = a.dtype.is_complex
        return found

    @staticmethod
    def backward(ctx: Any, of_values: Tensor, of_vectors: Tensor) -> Any:
        values, v = ctx.saved_tensors
        turn = adjoint(v) @ of_vectors
        turn = turn - adjoint(v) @ (v * as_row(real(main_diagonal(turn))))  # lengths stay 1
        inner = _with_diagonal(of_values, turn, conj(values))
        share = Solve.apply(adjoint(v), inner @ adjoint(v), singular_check(v))
        return share if ctx.is_complex else real(share), None


def eig(a: TensorLike, /) -> EigResult:
    """The `eigenvalues` of any square matrices, and `eigenvectors` as columns of length 1.

    Both are always complex, so that the dtype needs no look at the values. LAPACK computes them on
    the host.
    """
    a = squares(a, "eig")
    return EigResult(*_Eig.apply(working(a, result_dtype(a)), True))


def eigvals(a: TensorLike, /) -> Tensor:
    """The eigenvalues of `eig` alone, which take less work."""
    a = squares(a, "eigvals")
    values: Tensor = _Eig.apply(working(a, result_dtype(a)), _needs_gradient(a))[0]
    return values


class Svd(Function):
    """S, and with `vectors` also U and `V^H`."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, vectors: bool, full: bool) -> tuple[Tensor, ...]:
        found = together(methods.svd(a, vectors, full, matrix_check(_NO_SVD, a.device)))
        ctx.save_for_backward(*found)
        return found

    @staticmethod
    def backward(ctx: Any, of_s: Tensor, of_u: Tensor, of_vh: Tensor) -> Any:
        s, u, vh = ctx.saved_tensors
        count = s.shape[-1]  # further vectors are arbitrary, and pass on no gradient
        u, of_u = columns(u, 0, count), columns(of_u, 0, count)
        v, of_v = adjoint(rows(vh, 0, count)), adjoint(rows(of_vh, 0, count))
        left, right = adjoint(u) @ of_u, adjoint(v) @ of_v
        inner = _with_diagonal(of_s, _skew(left + right), s)
        share = u @ (inner + _over(_skew(left - right), as_row(s) + as_column(s)))
        if u.shape[-2] > count:
            share = share + _over(of_u - u @ left, as_row(s))
        share = share @ adjoint(v)
        if v.shape[-2] > count:
            share = share + u @ adjoint(_over(of_v - v @ right, as_row(s)))
        return share, None, None


@overload
def svd(
    a: TensorLike,
    /,
    full_matrices: bool = ...,
    compute_uv: Literal[True] = ...,
    hermitian: bool = ...,
) -> SVDResult: ...
@overload
def svd(
    a: TensorLike,
    /,
    full_matrices: bool = ...,
    *,
    compute_uv: Literal[False],
    hermitian: bool = ...,
) -> Tensor: ...
def svd(
    a: TensorLike, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Tensor:
    """`U`, the falling singular values `S`, and `Vh`, such that `a == (U * S) @ Vh`.

    For (..., M, N), `U` and `Vh` are square. Without `full_matrices` they have only the `min(M, N)`
    vectors that the product needs. `compute_uv=False` gives `S` alone, and `hermitian` reads only
    the lower triangle. Signs or phases are arbitrary. Large matrices go to LAPACK on the host.

        >>> lm.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S.tolist()
        [3.0, 2.0]
    """
    a = mirrored(squares(a, "svd"), lower=True) if hermitian else matrices(a, "svd")
    dtype, vectors = result_dtype(a), bool(compute_uv) or _needs_gradient(a)
    s, *found = Svd.apply(working(a, dtype), vectors, bool(full_matrices and compute_uv))
    s = cast(s, dtype.real)
    return SVDResult(cast(found[0], dtype), s, cast(found[1], dtype)) if compute_uv else s


def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values of `svd` alone, which take less work."""
    return svd(matrices(x, "svdvals"), compute_uv=False)
