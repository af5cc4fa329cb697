"""The templates of routines (`lazyml/ir/routine.py`): a module for each family.

Each is a function of the builder and the ROUTINE node. It reads operands through an `Evaluator`,
and writes the results that the kernel keeps, which may not be all.
"""

from __future__ import annotations

from collections.abc import Callable

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.templates.routines import fourier, sorts, totals
from lazyml.codegen.templates.routines.factors import jacobi, panels, triangles
from lazyml.ir import factors as matrix
from lazyml.ir.fourier import FourierPass
from lazyml.ir.node import Node
from lazyml.ir.routine import Routine
from lazyml.ir.sorts import RadixPass, SortRows
from lazyml.ir.totals import Accumulate, Compact, Tally

_TEMPLATES: dict[type[Routine], Callable[[KernelBuilder, Node], None]] = {
    SortRows: sorts.sort,
    RadixPass: sorts.radix_sort,
    Accumulate: totals.accumulate,
    Compact: totals.compact,
    Tally: totals.tally,
    FourierPass: fourier.fourier_pass,
    matrix.Substitution: triangles.substitution,
    matrix.LuPanel: panels.lu_panel,
    matrix.CholeskyPanel: panels.cholesky_panel,
    matrix.HouseholderPanel: panels.householder_panel,
    matrix.JacobiEigh: jacobi.jacobi_eigh,
    matrix.JacobiSvd: jacobi.jacobi_svd,
}


def routine(builder: KernelBuilder) -> None:
    node = builder.kernel.leader
    assert node is not None
    _TEMPLATES[type(node.arg)](builder, node)
