"""Blocks, triangles and diagonals of matrices.

Their bounds are text in a kernel and not run-time scalars, since a factorisation has hundreds.
"""

from __future__ import annotations

from lazyml.ir import dtypes
from lazyml.ops.complex_numbers import conj, real
from lazyml.ops.conversion import cast, expand, joined
from lazyml.ops.creation import iota
from lazyml.ops.elementwise import where
from lazyml.ops.indexing import gather, narrow, select_along
from lazyml.ops.movement import pad_constant, swapaxes
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.building import constant
from lazyml.tensor.tensor import Tensor


def adjoint(x: Tensor) -> Tensor:
    return swapaxes(conj(x) if x.dtype.is_complex else x, -1, -2)


def _span(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    length = (x.shape[axis] if stop is None else stop) - start
    return x if length == x.shape[axis] else narrow(x, axis, start, length)


def rows(x: Tensor, start: int, stop: int | None = None) -> Tensor:
    return _span(x, -2, start, stop)


def columns(x: Tensor, start: int, stop: int | None = None) -> Tensor:
    return _span(x, -1, start, stop)


def take_rows(x: Tensor, numbers: Tensor) -> Tensor:
    """Each matrix's rows by their numbers, which are known to be in range."""
    return gather(x, select_along(x, as_column(numbers), x.ndim - 2))


def _join(pieces: tuple[Tensor, ...], axis: int) -> Tensor:
    kept = [piece for piece in pieces if piece.shape[axis]] or [pieces[0]]
    return kept[0] if len(kept) == 1 else joined(kept, kept[0].ndim + axis)


def beside(*pieces: Tensor) -> Tensor:
    return _join(pieces, -1)


def above(*pieces: Tensor) -> Tensor:
    return _join(pieces, -2)


def padded(x: Tensor, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0) -> Tensor:
    if not (top or bottom or left or right):
        return x
    return pad_constant(x, [*[(0, 0)] * (x.ndim - 2), (top, bottom), (left, right)], 0)


def as_column(x: Tensor) -> Tensor:
    return reshaped(x, (*x.shape, 1))


def as_row(x: Tensor) -> Tensor:
    return reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))


def per_matrix(x: Tensor) -> Tensor:
    """One number for each matrix, in a shape that broadcasts against the matrices."""
    return reshaped(x, (*x.shape, 1, 1))


def number(value: float, like: Tensor) -> Tensor:
    return constant(value, like.dtype, like.device)


def coordinates(x: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each entry of a matrix."""
    return iota(x.shape[-2:], 0, x.device), iota(x.shape[-2:], 1, x.device)


def on_diagonal(x: Tensor) -> Tensor:
    row, column = coordinates(x)
    return row == column


def triangle(x: Tensor, lower: bool, strict: bool = False) -> Tensor:
    row, column = coordinates(x)[:: 1 if lower else -1]
    return where(column < row if strict else column <= row, x, number(0, x))


def identity(like: Tensor, height: int, width: int) -> Tensor:
    """Identity matrices with the batch axes, dtype and device of `like`."""
    ones = on_diagonal(expand(constant(0, dtypes.int32, like.device), (height, width)))
    return expand(cast(ones, like.dtype), (*like.shape[:-2], height, width))


def main_diagonal(x: Tensor) -> Tensor:
    count = min(x.shape[-2:])
    flat = reshaped(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
    return flat[..., :: x.shape[-1] + 1][..., :count]


def hermitian(x: Tensor, lower: bool) -> Tensor:
    """The Hermitian matrix that one triangle of `x` stands for."""
    row, column = coordinates(x)[:: 1 if lower else -1]
    whole = where(column <= row, x, adjoint(x))
    return where(row == column, real(x), whole) if x.dtype.is_complex else whole
