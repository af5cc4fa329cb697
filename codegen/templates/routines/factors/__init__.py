"""The templates of the routines in `lazyml/ir/factors.py`, for real and complex matrices."""

from lazyml.codegen.templates.routines.factors.jacobi import jacobi_eigh, jacobi_svd
from lazyml.codegen.templates.routines.factors.panels import (
    cholesky_panel,
    householder_panel,
    lu_panel,
)
from lazyml.codegen.templates.routines.factors.triangles import substitution

__all__ = [
    "cholesky_panel",
    "householder_panel",
    "jacobi_eigh",
    "jacobi_svd",
    "lu_panel",
    "substitution",
]
