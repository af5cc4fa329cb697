"""Chooses how a device computes each factorisation: by panels, by Jacobi's method or by LAPACK.

Operands have one working dtype and equal batch axes, and there are no gradients here. Each function
is a composite, so that its many operations are built once for a shape. Its `check` names the user's
call for the error; with None, a failure gives infinities or NaN.
"""

from __future__ import annotations

import math

from lazyml.autograd.composite import composite
from lazyml.ir import factors
from lazyml.linalg import blocked
from lazyml.linalg.parts import (
    adjoint,
    as_column,
    as_row,
    beside,
    columns,
    hermitian,
    identity,
    main_diagonal,
    number,
    per_matrix,
    rows,
)
from lazyml.linalg.running import run
from lazyml.ops import reduction
from lazyml.ops.checks import unless
from lazyml.ops.complex_numbers import real
from lazyml.ops.conversion import cast, expand
from lazyml.ops.creation import iota
from lazyml.ops.data_types import finfo
from lazyml.ops.elementwise import (
    clip,
    exp,
    exp2,
    floor,
    isfinite,
    isnan,
    log,
    log2,
    sign,
    sin,
    where,
)
from lazyml.tensor.tensor import Tensor


def _by_panels(a: Tensor) -> bool:
    return a.device.capabilities.is_gpu and a.size > 0


def _has_zero(x: Tensor) -> Tensor:
    return reduction.any(x == number(0, x), -1)


def _largest(a: Tensor) -> Tensor:
    return reduction.max(abs(a), (-2, -1))


@composite
def solve_triangular(t: Tensor, b: Tensor, lower: bool, unit: bool, check: Tensor | None) -> Tensor:
    x = blocked.substitute(t, b, lower, unit)
    return x if unit else unless(_has_zero(main_diagonal(t)), check, x)


@composite
def solve(a: Tensor, b: Tensor, check: Tensor | None) -> Tensor:
    if _by_panels(a):
        system = blocked.eliminate(a, b)
        return unless(_has_zero(system.pivots), check, system.solution())
    x, is_singular = run(factors.Solve, a, b)
    return unless(is_singular, check, x)


def _determinant(system: blocked.Elimination) -> list[Tensor]:
    pivots = system.pivots
    logarithms = log(abs(pivots))
    phase = reduction.prod(sign(pivots), -1) * system.sign
    logarithm = reduction.sum(logarithms, -1)
    # The product is more exact, but a part of it can leave the range although the whole does not.
    is_safe = reduction.sum(abs(logarithms), -1) < -math.log(finfo(pivots.dtype).smallest_normal)
    value = where(is_safe, reduction.prod(pivots, -1) * system.sign, phase * exp(logarithm))
    return [value, phase, logarithm]


@composite
def determinant(a: Tensor) -> list[Tensor]:
    """The determinant, its sign, and the logarithm of its magnitude."""
    if not a.size:
        one = expand(number(1, a), a.shape[:-2])
        return [one, one, log(real(one))]
    return _determinant(blocked.eliminate(a)) if _by_panels(a) else run(factors.Determinant, a)


@composite
def adjugate(a: Tensor, is_singular: Tensor) -> Tensor:
    """The determinant times the inverse, which a singular matrix has too.

    The errors of the two cancel if they come from one factorisation, however small a pivot is. But
    several small pivots can make the inverse overflow, so a singular matrix gets noise the size of
    its rounding errors. That leaves it only one for each rank that it lacks.
    """
    if not _by_panels(a):
        return run(factors.Adjugate, a)[0]
    limits = finfo(a.dtype)
    small = clip(_largest(a), math.sqrt(limits.smallest_normal)) * limits.eps
    rows, columns = (cast(iota(a.shape[-2:], axis, a.device), small.dtype) for axis in (0, 1))
    noise = sin((rows + 1) * (columns + 2)) * per_matrix(where(is_singular, small, 0))
    system = blocked.eliminate(a + noise, identity(a, *a.shape[-2:])).without_zeros(small)
    return per_matrix(_determinant(system)[0]) * system.solution()


@composite
def cholesky(a: Tensor, check: Tensor) -> Tensor:
    lower = blocked.cholesky(a) if _by_panels(a) else run(factors.Cholesky, a)[0]
    return unless(reduction.any(isnan(real(main_diagonal(lower))), -1), check, lower)


@composite
def qr(a: Tensor, mode: str) -> list[Tensor]:
    found = blocked.qr(a, mode) if _by_panels(a) else run(factors.Qr, a, mode=mode)
    if mode == "complete" and not a.size:
        found[0] = identity(a, *found[0].shape[-2:])
    return found


def _by_jacobi(a: Tensor) -> bool:
    order = min(a.shape[-2:])
    return a.size > 0 and factors.fits_jacobi(a.device.capabilities, a.dtype.itemsize, order)


def _jacobi(kind: type[factors.MatrixRoutine], a: Tensor) -> list[Tensor]:
    """Scales the matrix by a power of two, which is exact, so that no square overflows."""
    largest, reach = _largest(a), -math.log2(finfo(a.dtype).smallest_normal)
    exponent = clip(floor(log2(largest)), -reach, reach)
    values, *vectors = run(kind, a * per_matrix(exp2(-exponent)))
    scale = where(isfinite(largest), exp2(exponent), math.nan)
    return [values * as_column(scale), *vectors]


def _converged(check: Tensor, results: list[Tensor]) -> list[Tensor]:
    failed = reduction.any(isnan(real(results[0])), -1)
    return [unless(failed, check, x) for x in results]


@composite
def eigh(a: Tensor, lower: bool, vectors: bool, check: Tensor) -> list[Tensor]:
    a = hermitian(a, lower)
    if _by_jacobi(a):
        return _converged(check, _jacobi(factors.JacobiEigh, a)[: 1 + vectors])
    return _converged(check, run(factors.HostEigh, a, vectors=vectors))


@composite
def eig(a: Tensor, vectors: bool, check: Tensor) -> list[Tensor]:
    return _converged(check, run(factors.HostEig, a, vectors=vectors))


@composite
def svd(a: Tensor, vectors: bool, full: bool, check: Tensor) -> list[Tensor]:
    """S, and with `vectors` also U and `V^H`."""
    return _converged(check, _svd(a, vectors, full))


def _svd(a: Tensor, vectors: bool, full: bool) -> list[Tensor]:
    height, width = a.shape[-2:]
    if height < width:
        s, *found = _svd(adjoint(a), vectors, full)
        return [s, *map(adjoint, reversed(found))]
    if not a.size and vectors:
        s, u, vh = run(factors.HostSvd, a, vectors=True, full=full)
        return [s, identity(a, *u.shape[-2:]), vh]
    # The device reduces a tall matrix to a triangle, which is all that the host has to see.
    if height > width and _by_panels(a) and (_by_jacobi(a) or height >= 2 * width):
        if not vectors:
            return _svd(blocked.qr(a, "r")[0], False, False)
        q, r = blocked.qr(a, "complete" if full else "reduced")
        s, u, vh = _svd(rows(r, 0, width), True, False)
        return [s, beside(columns(q, 0, width) @ u, columns(q, width)), vh]
    if not _by_jacobi(a):
        return run(factors.HostSvd, a, vectors=vectors, full=full)
    s, v, scaled = _jacobi(factors.JacobiSvd, a)
    if not vectors:
        return [s]
    # Unlike a division by S, this also finds the columns of U whose singular value is 0.
    q, r = blocked.qr(scaled, "reduced")
    is_flipped = as_row(real(main_diagonal(r)) < number(0, s))
    return [s, where(is_flipped, -q, q), adjoint(v)]
