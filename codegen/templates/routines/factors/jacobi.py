"""Jacobi's method for the eigenvalues or the singular values of a matrix in shared memory.

In a *round*, the columns are paired off, and each pair is rotated by a few threads of its own. In a
*sweep*, every column meets every other. Sweeps go on until one rotates nothing. For an SVD, a
rotation makes its two columns orthogonal. For eigenvalues it also turns the two rows, and clears
the entries where they cross.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.math.arithmetic import divide, hypot, sqrt
from lazyml.codegen.math.floats import absolute, layout_of, like, select, with_sign_of
from lazyml.codegen.templates.routines.factors.entries import Entries, Entry
from lazyml.codegen.templates.routines.factors.matrices import WORKGROUP, Matrices
from lazyml.ir import dtypes, factors
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div

#: LAPACK's limit for the same method. Most matrices need fewer than ten.
_SWEEPS = 30


def jacobi_eigh(builder: KernelBuilder, node: Node) -> None:
    _Jacobi(builder, node, is_hermitian=True).build()


def jacobi_svd(builder: KernelBuilder, node: Node) -> None:
    _Jacobi(builder, node, is_hermitian=False).build()


class _Rotation(NamedTuple):
    sine: Entry
    #: The cosine less 1. The cosine of a small angle rounds to 1, which would stretch the columns.
    shrink: Value
    #: What it moves from the first diagonal entry to the second.
    shift: Value

    @staticmethod
    def clearing(first: Value, second: Value, cross: Entry) -> _Rotation:
        """The smaller rotation that makes a Hermitian matrix of order 2 diagonal."""
        size, gap = cross.magnitude(), (second - first) * 0.5
        tangent = with_sign_of(divide(size, absolute(gap) + hypot(gap, size)), gap)
        cosine = divide(like(size, 1), sqrt(1 + tangent * tangent))
        sine = tangent * cosine
        return _Rotation(cross / size * sine, -divide(sine * sine, 1 + cosine), tangent * size)

    def turn(self, first: Entry, second: Entry) -> tuple[Entry, Entry]:
        return (
            first + (first * self.shrink).plus_product(-self.sine.conjugate(), second),
            second + (second * self.shrink).plus_product(self.sine, first),
        )


class _Jacobi(Matrices):
    def __init__(self, builder: KernelBuilder, node: Node, is_hermitian: bool) -> None:
        super().__init__(builder, node)
        limits, order = builder.capabilities, self.rows
        self.is_hermitian, self.pairs, self.pitch = is_hermitian, ceil_div(order, 2), order | 1
        most = min(256, limits.max_workgroup_size)
        #: The threads of one pair. With at least two, each column also has a thread of its own.
        self.helpers = max(2, min(ceil_div(order, 4), most // self.pairs))
        size = self.pairs * self.helpers
        each = factors.jacobi_bytes(order, self.parts * self.dtype.itemsize)
        teams = max(1, min(min(WORKGROUP, most) // size, (limits.max_shared_bytes - 64) // each))
        self.launch(size, teams)
        self.pair, self.helper = self.member // self.helpers, self.member % self.helpers
        self.has_column = self.member < order

        def square(name: str) -> Entries:  # column by column
            length = order * self.pitch
            return self.shared(name, teams * length).after(self.team * length)

        self.matrix = square("matrix")
        self.vectors = square("vectors") if 1 in self.kept else None
        self.values = builder.shared("values", self.dtype, teams * order)
        #: The last sweep, from 1, in which any team of the workgroup rotated.
        self.moved = builder.shared("moved", dtypes.uint32, 1)

    def build(self) -> None:
        builder, rounds = self.builder, 2 * self.pairs - 1
        with builder.when(self.has_column), builder.loop(self.rows, "row") as row:
            at = self.member * self.pitch + row
            self.matrix[at] = self.entry(0, row, self.member)
            if self.vectors:
                self.vectors[at] = self.zero.where(row.differs(self.member), 1)
        with builder.when(builder.thread.equals(0)):
            builder.store(self.moved, 0, 0)
        builder.barrier()
        with builder.loop(_SWEEPS, "sweep") as sweep:
            with builder.loop(rounds, "round") as turn:
                # As in a tournament: the last column stays, and the others go round it.
                second = select(self.pair.equals(0), rounds, (turn + rounds - self.pair) % rounds)
                self._round((turn + self.pair) % rounds, second, sweep)
            with builder.when(builder.load(self.moved, 0) <= sweep):
                builder.leave()
        self._finish(converged=builder.load(self.moved, 0) < _SWEEPS)

    @contextlib.contextmanager
    def _share(self) -> Iterator[Value]:
        """Loop over this thread's share of the places along its pair's lines."""
        with self.builder.loop(ceil_div(self.rows, self.helpers), "part") as part:
            place = part * self.helpers + self.helper
            with self.builder.when(place < self.rows if self.rows % self.helpers else None):
                yield place

    def _round(self, first: Value, partner: Value, sweep: Value) -> None:
        builder, matrix, pitch = self.builder, self.matrix, self.pitch
        second = builder.min(partner, self.rows - 1)
        epsilon = 2.0 ** -layout_of(self.zero.real).fraction_bits
        if self.is_hermitian:
            alpha, beta = (matrix[line * (pitch + 1)].real for line in (first, second))
            cross, tolerance, floor = matrix[second * pitch + first], epsilon / 2, epsilon**2
        else:
            alpha, beta, cross = self._products(first, second)
            tolerance, floor = epsilon * math.sqrt(self.rows), epsilon**4
        size, scale = cross.magnitude(), sqrt(absolute(alpha)) * sqrt(absolute(beta))
        rotates = (partner < self.rows) & (size > scale * tolerance) & (size > floor)
        rotation = _Rotation.clearing(alpha, beta, cross)
        builder.barrier()
        with builder.when(rotates):
            builder.store(self.moved, 0, sweep + 1)
            with self._share() as row:
                left, right = first * pitch + row, second * pitch + row
                for array in filter(None, (matrix, self.vectors)):
                    array[left], array[right] = rotation.turn(array[left], array[right])
        builder.barrier()
        if not self.is_hermitian:
            return
        with builder.when(rotates), self._share() as column:
            upper, lower = column * pitch + first, column * pitch + second
            mirrored = rotation._replace(sine=rotation.sine.conjugate())
            top, bottom = mirrored.turn(matrix[upper], matrix[lower])
            not_first, not_second = column.differs(first), column.differs(second)
            matrix[upper] = top.where(not_second).where(not_first, alpha - rotation.shift)
            matrix[lower] = bottom.where(not_first).where(not_second, beta + rotation.shift)
        builder.barrier()

    def _products(self, first: Value, second: Value) -> tuple[Value, Value, Entry]:
        """The squared lengths of two columns, and their product."""
        builder, cross = self.builder, self.local("cross", 1)
        squares = builder.filled("squares", self.zero.real, 2)
        cross[0] = self.zero
        with builder.loop(self.rows, "row") as row:
            left, right = (self.matrix[line * self.pitch + row] for line in (first, second))
            for at, entry in enumerate((left, right)):
                builder.store(squares, at, builder.load(squares, at) + entry.square())
            cross[0] = cross[0].plus_product(left.conjugate(), right)
        return builder.load(squares, 0), builder.load(squares, 1), cross[0]

    def _length(self, column: Entries) -> Value:
        """The length of a column, whose squares may underflow."""
        builder, zero = self.builder, self.zero.real
        largest = builder.variable("largest", like(zero, layout_of(zero).smallest_normal))
        with builder.loop(self.rows, "row") as row:
            size = builder.max(builder.load(largest), column[row].largest_part())
            builder.store(largest, None, size)
        scale, total = builder.load(largest), builder.variable("total", zero)
        with builder.loop(self.rows, "row") as row:
            builder.store(total, None, builder.load(total) + (column[row] / scale).square())
        return sqrt(builder.load(total)) * scale

    def _finish(self, converged: Value) -> None:
        """Each column finds its rank among the values, and goes there in the results."""
        builder, order, own = self.builder, self.rows, self.member
        start, first_value = own * self.pitch, self.team * order
        with builder.when(self.has_column):
            column = self.matrix.after(start)
            value = column[own].real if self.is_hermitian else self._length(column)
            builder.store(self.values, first_value + own, value)
        builder.barrier()
        with builder.when(self.has_column):
            value = builder.load(self.values, first_value + own)
            count = builder.variable("rank", builder.coerce(0))
            with builder.loop(order, "other") as other:
                rival = builder.load(self.values, first_value + other)
                ahead = rival < value if self.is_hermitian else rival > value
                ahead |= rival.equals(value) & (other < own)
                builder.store(count, None, builder.load(count) + ahead.to(dtypes.uint32))
            rank = builder.load(count)
            self.store(0, rank, select(converged, value, math.nan))
            with builder.loop(order, "row") as row:
                for number, array in ((1, self.vectors), (2, self.matrix)):
                    if array and number in self.kept:
                        self.store(number, row * order + rank, array[start + row])
