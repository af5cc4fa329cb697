"""The routines that give whole matrices to LAPACK, through NumPy (`lazyml/ir/factors.py`)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml.ir import factors
from lazyml.runtime.numpy.conversion import Array

Meaning = Callable[..., list[Array]]


def on_matrices(meaning: Meaning) -> Meaning:
    """Let `meaning` work with one batch axis, and with complex numbers in place of pairs."""

    @functools.wraps(meaning)
    def run(routine: factors.MatrixRoutine, *operands: Array) -> list[Array]:
        real = operands[0].dtype
        paired = np.result_type(real, np.complex64)
        if routine.is_complex:
            operands = tuple(np.ascontiguousarray(x).view(paired)[..., 0] for x in operands)
        *batch, rows, columns = operands[-1].shape
        found = meaning(routine, *(x.reshape(-1, *x.shape[-2:]) for x in operands))
        results = []
        for result, (shape, entry) in zip(found, routine.layout(rows, columns), strict=True):
            if routine.in_pairs(entry):
                results.append(result.astype(paired, "C").view(real).reshape(*batch, *shape, 2))
            else:
                dtype = np.int32 if entry is factors.INTEGER else real
                results.append(result.astype(dtype, copy=False).reshape((*batch, *shape)))
        return results

    return run


def adjoint(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def each_matrix(
    function: Callable[..., Sequence[Any]],
    routine: factors.MatrixRoutine,
    *operands: Array,
    finite: bool = False,
) -> list[Array]:
    """Call NumPy. Where it refuses a matrix, the results are NaN, or 1 if they are integers.

    With `finite`, a matrix that holds an infinity is refused too, since LAPACK may never return.
    """
    try:
        if not finite or np.isfinite(operands[0]).all():
            return list(function(*operands))
    except np.linalg.LinAlgError:
        pass
    if len(operands[0]) == 1:
        layout = routine.layout(*operands[-1].shape[1:])
        return [np.full((1, *s), 1 if entry is factors.INTEGER else np.nan) for s, entry in layout]
    halves = zip(*(np.array_split(x, 2) for x in operands), strict=True)
    found = [each_matrix(function, routine, *half, finite=finite) for half in halves]
    return [np.concatenate(pieces) for pieces in zip(*found, strict=True)]


def _in_double(a: Array) -> Array:
    return a.astype(np.result_type(a, np.float64), copy=False)


@on_matrices
def solve(routine: factors.Solve, a: Array, b: Array) -> list[Array]:
    return each_matrix(lambda a, b: [np.linalg.solve(a, b), np.zeros(len(a))], routine, a, b)


@on_matrices
def determinant(routine: factors.Determinant, a: Array) -> list[Array]:
    sign, logarithm = np.linalg.slogdet(_in_double(a))
    return [sign * np.exp(logarithm), sign, logarithm]


@on_matrices
def adjugate(routine: factors.Adjugate, a: Array) -> list[Array]:
    """The determinant times the inverse. A singular matrix takes an SVD."""

    def through_svd(a: Array) -> list[Array]:
        u, s, vh = np.linalg.svd(a)
        others = np.where(np.eye(a.shape[-1]), 1, s[:, None]).prod(-1)
        return [np.linalg.det(u @ vh)[:, None, None] * adjoint(u * others[:, None] @ vh)]

    a = _in_double(a)
    (result,) = each_matrix(lambda a: [np.linalg.inv(a)], routine, a)
    result = result * np.linalg.det(a)[:, None, None]
    if (failed := ~np.isfinite(result).all((1, 2))).any():
        (result[failed],) = each_matrix(through_svd, routine, a[failed], finite=True)
    return [result]


@on_matrices
def cholesky(routine: factors.Cholesky, a: Array) -> list[Array]:
    return each_matrix(lambda a: [np.linalg.cholesky(a)], routine, a)


@on_matrices
def qr(routine: factors.Qr, a: Array) -> list[Array]:
    mode: Any = routine.mode
    found: Any = np.linalg.qr(a, mode)
    return [found] if mode == "r" else list(found)


@on_matrices
def host_eigh(routine: factors.HostEigh, a: Array) -> list[Array]:
    function = np.linalg.eigh if routine.vectors else lambda a: [np.linalg.eigvalsh(a)]
    return each_matrix(function, routine, a, finite=True)


@on_matrices
def host_eig(routine: factors.HostEig, a: Array) -> list[Array]:
    function = np.linalg.eig if routine.vectors else lambda a: [np.linalg.eigvals(a)]
    return each_matrix(function, routine, a, finite=True)


@on_matrices
def host_svd(routine: factors.HostSvd, a: Array) -> list[Array]:
    def decompose(a: Array) -> list[Array]:
        if not routine.vectors:
            return [np.linalg.svd(a, compute_uv=False)]
        u, s, vh = np.linalg.svd(a, routine.full)
        return [s, u, vh]

    return each_matrix(decompose, routine, a, finite=True)
