"""What the routines on panels and on small matrices mean (`lazyml/ir/factors.py`)."""

from __future__ import annotations

import numpy as np

from lazyml.ir import factors
from lazyml.runtime.numpy.conversion import Array
from lazyml.runtime.numpy.routines.lapack import adjoint, each_matrix, on_matrices


@on_matrices
def substitution(routine: factors.Substitution, t: Array, b: Array) -> list[Array]:
    x, order = np.empty(b.shape, b.dtype), t.shape[-1]
    for row in range(order) if routine.lower else reversed(range(order)):
        known = slice(row) if routine.lower else slice(row + 1, order)
        rest = b[:, row] - (t[:, row, None, known] @ x[:, known])[:, 0]
        x[:, row] = rest if routine.unit else rest / t[:, row, row, None]
    return [x]


@on_matrices
def lu_panel(routine: factors.LuPanel, a: Array) -> list[Array]:
    (count, rows, columns), a = a.shape, a.copy()
    each, order, sign = np.arange(count), np.tile(np.arange(rows), (count, 1)), np.ones(count)
    for step in range(columns):
        column = a[:, step:, step]
        size = abs(column.real) + abs(column.imag)
        dropped = 8 * size.itemsize - 32 + factors.position_bits(rows)
        chosen = step + np.argmax(size.view(f"u{size.itemsize}") >> np.uint8(dropped), -1)
        sign[chosen != step] *= -1
        for array in (a, order):
            array[each, chosen], array[:, step] = array[:, step].copy(), array[each, chosen]
        pivot, rest = a[:, step, step, None], slice(step + 1, None)
        a[:, rest, step] /= np.where(pivot == 0, 1, pivot)
        a[:, rest, rest] -= a[:, rest, step, None] * a[:, None, step, rest]
    return [a, order, sign]


@on_matrices
def cholesky_panel(routine: factors.CholeskyPanel, a: Array) -> list[Array]:
    lower = np.zeros(a.shape, a.dtype)
    for step in range(a.shape[-1]):
        column = a[:, step:, step] - (lower[:, step:] @ adjoint(lower[:, step, None]))[..., 0]
        root = np.sqrt(np.where(column[:, 0].real > 0, column[:, 0].real, np.nan))
        lower[:, step:, step] = column / root[:, None]
        lower[:, step, step] = root
    return [lower]


@on_matrices
def householder_panel(routine: factors.HouseholderPanel, a: Array) -> list[Array]:
    packed, tau = np.linalg.qr(a, "raw")
    packed, (rows, columns) = packed.swapaxes(-1, -2), a.shape[1:]
    vectors = np.tril(packed, -1) + np.eye(rows, columns)
    couplings = np.tril(adjoint(vectors) @ vectors, -1) + tau[..., None] * np.eye(columns)
    return [vectors, np.triu(packed[:, :columns]), couplings]


@on_matrices
def jacobi_eigh(routine: factors.JacobiEigh, a: Array) -> list[Array]:
    return each_matrix(np.linalg.eigh, routine, a, finite=True)


@on_matrices
def jacobi_svd(routine: factors.JacobiSvd, a: Array) -> list[Array]:
    def decompose(a: Array) -> list[Array]:
        u, s, vh = np.linalg.svd(a)
        return [s, adjoint(vh), u * s[:, None]]

    return each_matrix(decompose, routine, a, finite=True)
