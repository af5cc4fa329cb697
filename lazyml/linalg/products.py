"""Powers and chains of matrices, and their diagonals."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from numpy.linalg import LinAlgError

from lazyml.ir.dtypes import DTypeLike
from lazyml.linalg.operands import squares
from lazyml.linalg.parts import identity
from lazyml.linalg.solving import inv
from lazyml.ops import matrices
from lazyml.ops.conversion import TensorLike, as_tensors, copy
from lazyml.ops.products import dot
from lazyml.tensor.tensor import Tensor


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes. `lm.diagonal` takes the first two, as NumPy's does."""
    return matrices.diagonal(x, offset, -2, -1)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of a diagonal of the last two axes."""
    return matrices.trace(x, offset, -2, -1, dtype)


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """The product of `n` copies of each square matrix, or of `-n` copies of its inverse.

    `n=0` gives the identity.
    """
    x, n = squares(x, "matrix_power"), operator.index(n)
    if n == 0:
        return identity(x, *x.shape[-2:])
    result = x = inv(x) if n < 0 else x
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if digit == "1" else result @ result
    return copy(result)


def multi_dot(arrays: Sequence[TensorLike], /) -> Tensor:
    """The product of two or more matrices, in the order that takes the fewest operations.

    The first and the last may be vectors.

        >>> lm.linalg.multi_dot([lm.ones((9, 2)), lm.ones((2, 9)), lm.ones(9)]).shape
        (9,)
    """
    if len(arrays) < 2:
        raise ValueError(f"multi_dot needs at least two tensors, not {len(arrays)}")
    first, *inner, last = chain = as_tensors(*arrays)
    if not inner:
        return dot(first, last)
    if {x.ndim for x in inner} != {2} or not {first.ndim, last.ndim} <= {1, 2}:
        raise LinAlgError(f"multi_dot needs matrices, not shapes {[x.shape for x in chain]}")
    sizes = [(1, *first.shape)[-2], *(x.shape[0] for x in chain[1:]), (*last.shape, 1)[1]]
    # For each run of the chain: its least cost, and where its last product then cuts it.
    best: dict[tuple[int, int], tuple[int, int]] = {}
    for start, stop in sorted(itertools.combinations(range(len(sizes)), 2), key=lambda r: -r[0]):
        ends = sizes[start] * sizes[stop]
        cuts = range(start + 1, stop)
        costs = ((best[start, at][0] + best[at, stop][0] + ends * sizes[at], at) for at in cuts)
        best[start, stop] = min(costs, default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        cut = best[start, stop][1]
        return chain[start] if cut == start else product(start, cut) @ product(cut, stop)

    return product(0, len(chain))
