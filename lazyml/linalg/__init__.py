"""Linear algebra, as in NumPy and the Array API, on real or complex matrices with any batch axes.

A singular matrix raises `LinAlgError` when a result is read. `eig`, and `svd` and `eigh` of large
matrices, call LAPACK on the host.
"""

from numpy.linalg import LinAlgError

from lazyml.linalg.determinants import det, slogdet
from lazyml.linalg.factorizations import cholesky, qr
from lazyml.linalg.least_squares import lstsq, matrix_rank, pinv
from lazyml.linalg.norms import cond, matrix_norm, norm
from lazyml.linalg.products import diagonal, matrix_power, multi_dot, trace
from lazyml.linalg.solving import inv, solve, solve_triangular, tensorinv, tensorsolve
from lazyml.linalg.spectra import eig, eigh, eigvals, eigvalsh, svd, svdvals
from lazyml.ops.matrices import matrix_transpose
from lazyml.ops.norms import vector_norm
from lazyml.ops.products import cross, matmul, outer, tensordot, vecdot

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
