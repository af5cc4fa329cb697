"""Triangular solves, LU, Cholesky and QR at any size, from routines on panels and matrix products.

Nearly all the arithmetic is in the products. None of this has gradients, or checks for failure.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lazyml.ir import factors
from lazyml.ir.sizes import ceil_div, round_up
from lazyml.linalg.parts import (
    above,
    adjoint,
    as_column,
    beside,
    columns,
    identity,
    main_diagonal,
    number,
    on_diagonal,
    padded,
    per_matrix,
    rows,
    take_rows,
    triangle,
)
from lazyml.linalg.running import run
from lazyml.ops import reduction
from lazyml.ops.complex_numbers import conj
from lazyml.ops.creation import iota
from lazyml.ops.elementwise import where
from lazyml.ops.movement import contiguous, flatten
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.tensor import Tensor

#: The columns of Cholesky's panel, whose threads keep one row each, and of any panel on a CPU.
_WIDE_PANEL = 64
#: The panels that one of Cholesky's products updates. More would waste work above the diagonal.
_WIDEST_UPDATE = 16


def _width(a: Tensor, widest: int = 32) -> int:
    if not a.device.capabilities.is_gpu:
        return _WIDE_PANEL
    return factors.panel_width(a.device.capabilities, a.dtype.itemsize, widest)


def _tallest(panel: Tensor) -> int:
    if not panel.device.capabilities.is_gpu:
        return panel.shape[-2]
    return factors.panel_height(panel.device.capabilities, panel.dtype.itemsize, panel.shape[-1])


def _half(order: int, width: int) -> int:
    return round_up(ceil_div(order, 2), width)


def substitute(t: Tensor, b: Tensor, lower: bool, unit: bool = False) -> Tensor:
    """The solution of `t @ x = b`, for one triangle of `t`."""
    width = _width(t)
    if (order := t.shape[-1]) <= width:
        return run(factors.Substitution, t, b, lower=lower, unit=unit)[0]
    half, step = _half(order, width), 1 if lower else -1
    first, second = [(0, half), (half, order)][::step]
    early = substitute(columns(rows(t, *first), *first), rows(b, *first), lower, unit)
    rest = rows(b, *second) - columns(rows(t, *second), *first) @ early
    late = substitute(columns(rows(t, *second), *second), rest, lower, unit)
    return above(*[early, late][::step])


def cholesky(a: Tensor, earlier: Sequence[Tensor] = ()) -> Tensor:
    """The first columns of the lower factor, from as many columns of the matrix.

    `earlier` are the columns to their left that have yet to be subtracted.
    """
    width, count = _width(a, _WIDE_PANEL), a.shape[-1]
    if count <= _WIDEST_UPDATE * width:
        for left in earlier:
            a = a - left @ adjoint(rows(left, 0, count))
        earlier = ()
    if count <= width:
        return run(factors.CholeskyPanel, a)[0]
    half = _half(count, width)
    left = cholesky(columns(a, 0, half), earlier)
    right = cholesky(columns(rows(a, half), half), [rows(x, half) for x in (*earlier, left)])
    return beside(left, padded(right, top=half))


def _without_zeros(upper: Tensor, pivot: Tensor) -> Tensor:
    return where(on_diagonal(upper) & (upper == number(0, upper)), pivot, upper)


class Elimination(NamedTuple):
    """A square system after Gaussian elimination. L is not kept: it has been applied."""

    #: The diagonal blocks of U. Only their upper triangles count.
    blocks: list[Tensor]
    #: What lies right of each block: the rest of U's rows, then those of the right-hand sides.
    strips: list[Tensor]
    #: That of the permutation of the rows.
    sign: Tensor

    @property
    def pivots(self) -> Tensor:
        return beside(*map(main_diagonal, self.blocks))

    def without_zeros(self, small: Tensor) -> Elimination:
        """That of a matrix nearby, in which each pivot that is 0 has become `small`."""
        return self._replace(blocks=[_without_zeros(x, per_matrix(small)) for x in self.blocks])

    def solution(self) -> Tensor:
        x = substitute(self.blocks[-1], self.strips[-1], lower=False)
        for block, strip in zip(self.blocks[-2::-1], self.strips[-2::-1], strict=True):
            rest = columns(strip, x.shape[-2]) - columns(strip, 0, x.shape[-2]) @ x
            x = above(substitute(block, rest, lower=False), x)
        return x


def _pivot(panel: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The LU of a panel: its top square, the rest of L, the order of the rows, and that sign.

    A panel too tall for one workgroup has *tournament pivoting*: each block of rows is eliminated
    alone, and only its pivot rows go on to the next round.
    """
    *batch, height, width = panel.shape
    if height <= _tallest(panel):
        packed, order, sign = run(factors.LuPanel, panel)
        return rows(packed, 0, width), rows(packed, width), order, sign
    count = ceil_div(height, _tallest(panel))
    each, spare = divmod(height, count)
    blocks = reshaped(rows(panel, 0, count * each), (*batch, count, each, width))
    _, order, signs = run(factors.LuPanel, blocks)
    order = order + iota((count, each), 0, panel.device) * number(each, order)
    winners, losers = (flatten(columns(order, *span), -2) for span in ((0, width), (width, None)))
    byes = columns(iota((*batch, height), len(batch), panel.device), count * each)
    finalists = beside(winners, byes)
    top, _, final, sign = _pivot(take_rows(panel, finalists))
    order = contiguous(beside(take_rows(as_column(finalists), final)[..., 0], losers))
    # The byes have passed all the losers. So have some winners, but those are even in number.
    sign = sign * reduction.prod(signs, -1) * number((-1) ** (spare * losers.shape[-1]), sign)
    divisor = _without_zeros(top, number(1, top)).mT
    lower = substitute(divisor, take_rows(panel, columns(order, width)).mT, lower=True)
    return top, lower.mT, order, sign


def eliminate(a: Tensor, b: Tensor | None = None) -> Elimination:
    """Eliminate below the diagonal of `a`, with pivoting, and do the same to `b`."""
    sides = 0 if b is None else b.shape[-1]
    rest = a if b is None else beside(a, b)
    if a.shape[-1] > _width(a):  # the products load vectors if rows are aligned
        rest = padded(rest, right=-rest.shape[-1] % 4)
    blocks, strips, signs = [], [], []
    while height := rest.shape[-2]:
        width = min(height, _width(a))
        block, lower, order, sign = _pivot(columns(rest, 0, width))
        right = columns(rest, width)
        strip = substitute(block, take_rows(right, columns(order, 0, width)), lower=True, unit=True)
        rest = take_rows(right, columns(order, width)) - lower @ strip
        blocks.append(block)
        strips.append(columns(strip, 0, height - width + sides))
        signs.append(as_column(sign))
    return Elimination(blocks, strips, reduction.prod(beside(*signs), -1))


def lu(a: Tensor) -> tuple[Tensor, Tensor]:
    """L below the diagonal and U in the rest, and the old number of each row."""
    (height, length), width = a.shape[-2:], _width(a)
    if length <= min(height, width):
        top, lower, order, _ = _pivot(a)
        return above(top, lower), order
    half = height if length > height else _half(length, width)
    left, order = lu(columns(a, 0, half))
    top, lower, right = rows(left, 0, half), rows(left, half), columns(a, half)
    strip = substitute(top, take_rows(right, columns(order, 0, half)), lower=True, unit=True)
    if half == height:
        return beside(top, strip), order
    rest, later = lu(take_rows(right, columns(order, half)) - lower @ strip)
    packed = above(beside(top, strip), beside(take_rows(lower, later), rest))
    moved = take_rows(as_column(columns(order, half)), later)[..., 0]
    return packed, beside(columns(order, 0, half), moved)


class Reflections(NamedTuple):
    """The product of a panel's reflections, `1 - V T V^H`. See `factors.HouseholderPanel`.

    T is the inverse of the triangle of `couplings` if each `tau` there is inverted. A `tau` may be
    0, so the rows of that system are multiplied by them instead.
    """

    vectors: Tensor
    couplings: Tensor

    def apply(self, x: Tensor, inverse: bool = False) -> Tensor:
        tau, couplings = as_column(main_diagonal(self.couplings)), self.couplings
        tau, couplings = (conj(tau), couplings) if inverse else (tau, adjoint(couplings))
        projected = tau * (adjoint(self.vectors) @ x)
        return x - self.vectors @ substitute(tau * couplings, projected, inverse, unit=True)


def _reflect(panel: Tensor) -> tuple[Reflections, Tensor]:
    """The QR of a panel of any height.

    Turning the rows below its top square changes neither R nor `tau`. So in a tall panel, many
    workgroups first reduce those rows to small triangles, a block each.
    """
    *batch, height, width = panel.shape
    if height <= _tallest(panel):
        vectors, upper, couplings = run(factors.HouseholderPanel, panel)
        return Reflections(vectors, couplings), upper
    count = ceil_div(height - width, _tallest(panel))
    each = ceil_div(height - width, count)
    below = padded(rows(panel, width), bottom=count * each - height + width)
    inner, triangles = _reflect(reshaped(below, (*batch, count, each, width)))
    stacked = reshaped(triangles, (*batch, count * width, width))
    outer, upper = _reflect(above(rows(panel, 0, width), stacked))
    tails = padded(reshaped(rows(outer.vectors, width), triangles.shape), bottom=each - width)
    tails = rows(reshaped(inner.apply(tails), below.shape), 0, height - width)
    return outer._replace(vectors=above(rows(outer.vectors, 0, width), tails)), upper


def qr(a: Tensor, mode: str) -> list[Tensor]:
    """The results of `numpy.linalg.qr`, for a matrix that is not empty."""
    (height, length), count = a.shape[-2:], min(a.shape[-2:])
    rest, panels, strips = a, {}, []
    for start in range(0, count, _width(a)):
        width = min(_width(a), count - start)
        panels[start], upper = _reflect(columns(rest, 0, width))
        rest = panels[start].apply(columns(rest, width), inverse=True)
        strips.append(padded(beside(upper, rows(rest, 0, width)), left=start))
        rest = rows(rest, width)
    r = above(*strips)
    if mode == "r":
        return [r]
    if mode == "raw":
        vectors = beside(*(padded(panel.vectors, top=start) for start, panel in panels.items()))
        packed = padded(triangle(vectors, lower=True, strict=True), right=length - count)
        tau = beside(*(main_diagonal(panel.couplings) for panel in panels.values()))
        return [(packed + padded(r, bottom=height - count)).mT, tau]
    inner = height if mode == "complete" else count
    q = identity(a, height - count, inner - count)
    for panel in reversed(panels.values()):
        width = panel.vectors.shape[-1]
        q = panel.apply(beside(identity(a, q.shape[-2] + width, width), padded(q, top=width)))
    return [q, padded(r, bottom=inner - count)]
