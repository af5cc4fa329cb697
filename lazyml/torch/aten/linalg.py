"""Linear systems, and the LU, Cholesky and QR factorisations.

As on CUDA, the `_ex` forms report a failure in `info` and read nothing. PyTorch reads it for the
plain forms, and raises its `LinAlgError` at the call.
"""

from __future__ import annotations

from typing import Any

import torch

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.linalg import blocked, methods
from lazyml.linalg.operands import working
from lazyml.linalg.parts import (
    adjoint,
    as_column,
    columns,
    hermitian,
    identity,
    main_diagonal,
    on_diagonal,
    rows,
    take_rows,
    triangle,
)
from lazyml.linalg.swaps import order_of, swaps_of
from lazyml.ops.arguments import broadcast_shapes
from lazyml.ops.checks import required
from lazyml.ops.conversion import cast, expand
from lazyml.tensor.tensor import Tensor
from lazyml.torch.dtypes import theirs
from lazyml.torch.table import lowers, spells

Results = tuple[Tensor, ...]


def matrices(a: Tensor) -> Tensor:
    """`a` in at least single precision."""
    if not a.dtype.is_inexact or a.ndim < 2:
        raise RuntimeError(
            "Expected a floating point or complex tensor with at least 2 dimensions, but got "
            f"{theirs(a.dtype)} with shape {list(a.shape)}"
        )
    return working(a, a.dtype)


def system(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices and right-hand sides with the same batch axes."""
    if a.dtype is not b.dtype:
        raise RuntimeError(
            f"Expected A and B to have the same dtype, but found {theirs(a.dtype)} and "
            f"{theirs(b.dtype)}"
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (expand(matrices(x), (*batch, *x.shape[-2:])) for x in (a, b))
    return a, b


def nothing(like: Tensor) -> Tensor:
    """PyTorch's stand-in for a result that was not asked for."""
    return ops.zeros(0, like.dtype)


def _zeros(result: Any) -> Results:
    return tuple(ops.zeros(x.shape, x.dtype) for x in result)


def _info(failed: Tensor, name: str, check_errors: bool) -> Tensor:
    """The number from 1 of the first pivot that failed, or 0."""
    info = ops.where(ops.any(failed, -1), cast(ops.argmax(failed, -1), dtypes.int32) + 1, 0)
    if check_errors:
        torch.ops.aten._linalg_check_errors(
            torch.from_numpy(info.numpy()), name, is_matrix=not info.ndim
        )
    return info


# Triangles


@lowers("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    a, b = system(a, b)
    if not b.size:
        return b
    if left:
        return blocked.substitute(a, b, not upper, unitriangular)
    return blocked.substitute(a.mT, b.mT, upper, unitriangular).mT


@lowers("triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Results:
    a, b = system(a, b)
    used = a.mT if transpose else a
    return solve_triangular(used, b, upper=upper != transpose, left=True, unitriangular=unit), a


# Cholesky


def _cholesky(a: Tensor, upper: bool, name: str, check_errors: bool) -> Results:
    if not a.size:
        return a, ops.zeros(a.shape[:-2], dtypes.int32)
    lower = blocked.cholesky(adjoint(matrices(a)) if upper else matrices(a))
    info = _info(ops.isnan(ops.real(main_diagonal(lower))), name, check_errors)
    return adjoint(lower) if upper else lower, info


@lowers("linalg_cholesky_ex")
def cholesky_ex(a: Tensor, *, upper: bool, check_errors: bool) -> Results:
    return _cholesky(a, upper, "linalg.cholesky_ex", check_errors)


@lowers("cholesky")
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return _cholesky(a, upper, "cholesky", check_errors=True)[0]


@lowers("_cholesky_solve_helper")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower, b = system(adjoint(factor) if upper else factor, b)
    if not b.size:
        return b
    return blocked.substitute(adjoint(lower), blocked.substitute(lower, b, True), False)


@lowers("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    if not factor.size:
        return factor
    inverse = cholesky_solve(identity(factor, *factor.shape[-2:]), factor, upper)
    is_regular = ops.all(main_diagonal(factor) != 0, -1)
    return required(hermitian(inverse, lower=True), is_regular, "A diagonal element is zero")


# LU


def _inverse_order(order: Tensor) -> Tensor:
    return cast(ops.argsort(order), dtypes.int32)


def _recorded(packed: Tensor, order: Tensor) -> Results:
    """PyTorch's `LU` and `pivots`."""
    height, width = packed.shape[-2:]
    swaps = swaps_of(order, min(height, width))
    if height > width:  # the swaps also decide where the rows go that were never pivots
        places = take_rows(as_column(_inverse_order(order)), order_of(swaps, height))
        packed = take_rows(packed, places[..., 0])
    return packed, swaps + 1


def _order(pivots: Tensor, height: int) -> Tensor:
    is_valid = (pivots >= 1) & (pivots <= height)
    return order_of(required(pivots - 1, is_valid, f"Pivots must be from 1 to {height}"), height)


def _singular(packed: Tensor, name: str, check_errors: bool) -> Tensor:
    return _info(main_diagonal(packed) == 0, name, check_errors)


def _lu(a: Tensor, pivot: bool) -> tuple[Tensor, Tensor]:
    if not pivot:
        raise NotImplementedError("LU without pivoting is not implemented for the lazyml device")
    return blocked.lu(matrices(a))


@lowers("linalg_lu_factor_ex")
def lu_factor(a: Tensor, *, pivot: bool, check_errors: bool, result: Any) -> Results:
    if not a.size:
        return _zeros(result)
    packed, order = _lu(a, pivot)
    return *_recorded(packed, order), _singular(packed, "torch.linalg.lu_factor_ex", check_errors)


def _triangles(packed: Tensor) -> Results:
    count = min(packed.shape[-2:])
    lower = columns(packed, 0, count)
    lower = ops.where(on_diagonal(lower), 1, triangle(lower, lower=True))
    return lower, triangle(rows(packed, 0, count), lower=False)


def _permutation(order: Tensor, like: Tensor) -> Tensor:
    numbers = ops.arange(order.shape[-1], dtype=dtypes.int32)
    return cast(as_column(numbers) == order[..., None, :], like.dtype)


@lowers("linalg_lu")
def lu(a: Tensor, *, pivot: bool) -> Results:
    if not a.size:
        height = a.shape[-2]
        return identity(a, height, height) if pivot else nothing(a), *_triangles(a)
    packed, order = _lu(a, pivot)
    return _permutation(order, a), *_triangles(packed)


@lowers("lu_unpack")
def lu_unpack(packed: Tensor, pivots: Tensor, data: bool, order: bool) -> Results:
    none = nothing(packed)
    permutation = _permutation(_order(pivots, packed.shape[-2]), packed) if order else none
    return permutation, *(_triangles(packed) if data else (none, none))


def _solved(packed: Tensor, order: Tensor, b: Tensor, with_adjoint: bool = False) -> Tensor:
    """The solution for a matrix that is given as its LU, or for the adjoint of that."""
    packed, b = system(packed, b)
    if not b.size:
        return b
    order = expand(order, packed.shape[:-1])
    if with_adjoint:
        x = blocked.substitute(adjoint(packed), b, lower=True)
        x = blocked.substitute(adjoint(packed), x, lower=False, unit=True)
        return take_rows(x, _inverse_order(order))
    x = blocked.substitute(packed, take_rows(b, order), lower=True, unit=True)
    return blocked.substitute(packed, x, lower=False)


@lowers("linalg_lu_solve")
def lu_solve(packed: Tensor, pivots: Tensor, b: Tensor, *, left: bool, **how: bool) -> Tensor:
    order = _order(pivots, packed.shape[-2])
    if left:
        return _solved(packed, order, b, how["adjoint"])
    return adjoint(_solved(packed, order, adjoint(b), not how["adjoint"]))


@lowers("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool, result: Any) -> Results:
    if not a.size:
        return _zeros(result)
    packed, order = _lu(a, pivot=True)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = _solved(packed, order, as_column(working(b, b.dtype)))[..., 0]
    elif left:
        x = _solved(packed, order, matrices(b))
    else:
        x = adjoint(_solved(packed, order, adjoint(matrices(b)), with_adjoint=True))
    return x, *_recorded(packed, order), _singular(packed, "torch.linalg.solve_ex", check_errors)


@lowers("linalg_inv_ex")
def inv(a: Tensor, *, check_errors: bool, result: Any) -> Results:
    if not a.size:
        return _zeros(result)
    packed, order = _lu(a, pivot=True)
    inverse = _solved(packed, order, identity(packed, *a.shape[-2:]))
    return inverse, _singular(packed, "linalg.inv_ex", check_errors)


def _determinant(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The factors of the determinant, then the `LU` and `pivots` that its gradient needs."""
    if a.dim() < 2 or a.shape[-1] != a.shape[-2]:
        raise RuntimeError(f"A must be batches of square matrices, but has shape {list(a.shape)}")
    # PyTorch's gradient takes it for granted that the transpose was factored in this case.
    is_turned = a.is_contiguous() and not a.is_complex()
    packed, pivots, _ = torch.linalg.lu_factor_ex(a.mT if is_turned else a)
    diagonal = packed.diagonal(0, -2, -1)
    stayed = pivots == torch.arange(1, a.shape[-1] + 1, dtype=pivots.dtype, device=a.device)
    return torch.where(stayed, diagonal, -diagonal), packed, pivots


@spells("_linalg_det")
def det(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    factors, *rest = _determinant(a)
    return factors.prod(-1), *rest


@spells("_linalg_slogdet")
def slogdet(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    factors, *rest = _determinant(a)
    return factors.sgn().prod(-1), factors.abs().log().sum(-1), *rest


# QR


@lowers("linalg_qr")
def qr(a: Tensor, mode: str) -> Results:
    found = methods.qr(matrices(a), mode)
    return (nothing(a), *found) if mode == "r" else tuple(found)


@lowers("geqrf", meta=False)
def geqrf(a: Tensor) -> Results:
    packed, tau = methods.qr(matrices(a), "raw")
    return cast(packed.mT, a.dtype), cast(tau, a.dtype)


def _reflected(packed: Tensor, tau: Tensor, x: Tensor, inverse: bool = False) -> Tensor:
    """`x` times the product of the reflections that `geqrf` gives, or times its adjoint."""
    if not (tau.size and x.size):
        return x
    vectors = _triangles(matrices(columns(packed, 0, tau.shape[-1])))[0]
    products = triangle(adjoint(vectors) @ vectors, lower=True)
    couplings = ops.where(on_diagonal(products), as_column(tau), products)
    return blocked.Reflections(vectors, couplings).apply(matrices(x), inverse)


@lowers("linalg_householder_product")
def householder_product(packed: Tensor, tau: Tensor) -> Tensor:
    return _reflected(packed, tau, identity(packed, *packed.shape[-2:]))


@lowers("ormqr")
def ormqr(packed: Tensor, tau: Tensor, x: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return _reflected(packed, tau, x, transpose)
    return adjoint(_reflected(packed, tau, adjoint(x), not transpose))
