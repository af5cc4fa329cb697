"""What each routine (`lazyml/ir/routine.py`) means, in NumPy: a module for each family.

Each is a function of the routine and its operands, and returns a list of arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazyml.ir import factors as matrix
from lazyml.ir.fourier import Fourier, FourierPass
from lazyml.ir.routine import Routine
from lazyml.ir.sorts import RadixPass, SortRows
from lazyml.ir.totals import Accumulate, Compact, Tally
from lazyml.runtime.numpy.routines import factors, fourier, lapack, sorts, totals

_MEANINGS: dict[type[Routine], Callable[..., Any]] = {
    SortRows: sorts.sort,
    RadixPass: sorts.radix_sort,
    Accumulate: totals.accumulate,
    Compact: totals.compact,
    Tally: totals.tally,
    Fourier: fourier.fourier,
    FourierPass: fourier.fourier_pass,
    matrix.Substitution: factors.substitution,
    matrix.LuPanel: factors.lu_panel,
    matrix.CholeskyPanel: factors.cholesky_panel,
    matrix.HouseholderPanel: factors.householder_panel,
    matrix.JacobiEigh: factors.jacobi_eigh,
    matrix.JacobiSvd: factors.jacobi_svd,
    matrix.Solve: lapack.solve,
    matrix.Determinant: lapack.determinant,
    matrix.Adjugate: lapack.adjugate,
    matrix.Cholesky: lapack.cholesky,
    matrix.Qr: lapack.qr,
    matrix.HostEigh: lapack.host_eigh,
    matrix.HostEig: lapack.host_eig,
    matrix.HostSvd: lapack.host_svd,
}


def run_routine(routine: Routine, operands: Sequence[Any]) -> Any:
    return _MEANINGS[type(routine)](routine, *operands)
