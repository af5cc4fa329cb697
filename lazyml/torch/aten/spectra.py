"""Eigenvalues, singular values, least squares and the matrix exponential.

Where `lm.linalg` would hand a GPU's matrix to LAPACK on the host, these raise.
"""

from __future__ import annotations

import functools
import math

import torch

from lazyml import ops
from lazyml.ir import dtypes, factors
from lazyml.linalg import blocked, methods
from lazyml.linalg.parts import adjoint, as_column, identity, main_diagonal, per_matrix
from lazyml.ops.checks import unless
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.linalg import Results, matrices, nothing, system
from lazyml.torch.lowering import assign_out
from lazyml.torch.table import kernel, lowers

_NO_CONVERGENCE = "The algorithm failed to converge, as happens with infinities or NaN"


def _check(a: Tensor, problem: str = _NO_CONVERGENCE) -> Tensor:
    error = torch.linalg.LinAlgError  # type: ignore[attr-defined]
    return new_value_check(problem, error, a.device)


def _require_jacobi(a: Tensor, name: str, advice: str = "") -> None:
    limits, order = a.device.capabilities, min(a.shape[-2:])
    if limits.is_gpu and a.size and not factors.fits_jacobi(limits, a.dtype.itemsize, order):
        largest = max(n for n in range(order) if factors.fits_jacobi(limits, a.dtype.itemsize, n))
        raise NotImplementedError(
            f"On this GPU, {name} takes matrices with at most {largest} rows or columns, and these "
            f"are {a.shape[-2]} by {a.shape[-1]}.{advice} To run it on the CPU, move them there."
        )


@lowers("_linalg_eigh")
def eigh(a: Tensor, triangle: str, vectors: bool) -> Results:
    a = matrices(a)
    _require_jacobi(a, "linalg.eigh")
    found = methods.eigh(a, triangle in "Ll", vectors, _check(a))
    return tuple(found) if vectors else (found[0], nothing(a))


@lowers("_linalg_svd")
def svd(a: Tensor, full: bool, vectors: bool, *, driver: str | None) -> Results:
    a = matrices(a)
    _require_jacobi(a, "linalg.svd")
    s, *found = methods.svd(a, vectors, full and vectors, _check(a))
    u, vh = found or (nothing(a), nothing(a))
    return u, s, vh


def _eig(a: Tensor, vectors: bool) -> list[Tensor]:
    if a.device.capabilities.is_gpu:
        raise NotImplementedError(
            "linalg.eig is not implemented for the lazyml device on a GPU. "
            "To run it on the CPU, move its operand there."
        )
    return methods.eig(matrices(a), vectors, _check(a))


@lowers("linalg_eig")
def eig(a: Tensor) -> Results:
    return tuple(_eig(a, vectors=True))


@lowers("_linalg_eigvals")
def eigvals(a: Tensor) -> Tensor:
    return _eig(a, vectors=False)[0]


@kernel("linalg_eigvals.out")
def eigvals_into(a: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    return assign_out(out, torch.linalg.eigvals(a))


@lowers("linalg_lstsq", meta=False)
def lstsq(a: Tensor, b: Tensor, rcond: float | None, *, driver: str | None) -> Results:
    """The driver "gels" takes a QR, and the others an SVD. Each gives the results of LAPACK's."""
    driver, dtype = (driver or "gelsy").lower(), a.dtype
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError("torch.linalg.lstsq: `driver` is one of (gels, gelsy, gelsd, gelss)")
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    a, b = system(a, as_column(b) if is_vector else b)
    height, width = a.shape[-2:]
    if b.shape[-2] != height:
        raise RuntimeError("torch.linalg.lstsq: input.size(-2) should match other.size(-2)")
    rank, s = ops.zeros(0, dtypes.int64), ops.zeros(0, dtype.real)
    residuals = s
    if driver == "gels":
        x = _by_qr(a, b)
    else:
        x, rank, values = _by_svd(a, b, rcond)
        s = s if driver == "gelsy" else values
    # The shape of the residuals depends on the rank, so that is read.
    if height > width and driver != "gelsy" and (driver == "gels" or ops.all(rank == width)):
        residuals = ops.sum(abs(b - a @ x) ** 2, -2)
    x = x[..., 0] if is_vector else x
    return x.astype(dtype), residuals.astype(dtype.real), rank, s.astype(dtype.real)


def _by_qr(a: Tensor, b: Tensor) -> Tensor:
    if not a.size:
        return adjoint(a) @ b
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = methods.qr(a if is_tall else adjoint(a), "reduced")
    if is_tall:
        x = blocked.substitute(r, adjoint(q) @ b, lower=False)
    else:
        x = q @ blocked.substitute(adjoint(r), b, lower=True)
    return unless(ops.any(main_diagonal(r) == 0, -1), _check(a, "The rank is not full"), x)


def _by_svd(a: Tensor, b: Tensor, rcond: float | None) -> Results:
    """The shortest solution, the rank and the singular values."""
    _require_jacobi(a, "linalg.lstsq", ' If their rank is full, pass driver="gels".')
    if rcond is None or rcond < 0:
        rcond = float(ops.finfo(a.dtype).eps) * (max(a.shape[-2:]) if rcond is None else 1)
    s, u, vh = methods.svd(a, True, False, _check(a))
    counts = s > rcond * s[..., :1]
    x = adjoint(vh) @ (as_column(ops.where(counts, 1 / s, 0)) * (adjoint(u) @ b))
    return x, ops.sum(counts, -1, dtypes.int64), s


@lowers("linalg_matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """Taylor's series of `a / 2**n`, squared `n` times. As on CUDA, the largest `n` is read."""
    a = matrices(a)
    if not a.size or a.shape[-1] == 1:
        return ops.exp(a)
    norm = ops.max(ops.sum(abs(a), -2), -1)
    halvings = ops.where(ops.isfinite(norm), ops.maximum(ops.ceil(ops.log2(norm)) - 1, 0), 0)
    a = a * per_matrix(ops.where(ops.isfinite(norm), ops.exp2(-halvings), math.nan))
    # The norm is now at most 2. Horner's rule in the fourth power takes the fewest products.
    terms = 28 if a.dtype.real is dtypes.float64 else 16
    powers = [identity(a, *a.shape[-2:]), a, a @ a]
    powers.append(powers[2] @ a)
    total, *parts = (
        functools.reduce(
            ops.add, [x * (1 / math.factorial(first + at)) for at, x in enumerate(powers)]
        )
        for first in reversed(range(0, terms, 4))
    )
    fourth = powers[2] @ powers[2]
    for part in parts:
        total = part + total @ fourth
    for done in range(int(ops.max(halvings))):
        total = ops.where(per_matrix(halvings > done), total @ total, total)
    return total
