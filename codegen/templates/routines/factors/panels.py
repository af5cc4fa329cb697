"""LU, Cholesky and QR of a panel: a matrix of few columns, of which each thread keeps whole rows.

A row stays in registers only if each index into it is a constant, and yet the loop over the columns
is too long to unroll. So each step *rotates* the rows by one place. The column at hand is always
first, finished ones gather at the end, and after the last step all are back in order.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.math.arithmetic import divide, sqrt
from lazyml.codegen.math.floats import bits_of, copysign, layout_of, like, select
from lazyml.codegen.templates.routines.factors.entries import Entries, Entry
from lazyml.codegen.templates.routines.factors.matrices import WORKGROUP, Matrices
from lazyml.codegen.templates.teams import Teams
from lazyml.ir import dtypes, factors
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div, power_of_two_above, round_up

#: After this many steps, Cholesky's finished columns leave the rotation, which shortens the rest.
_STAGE = 16


class _Panel(Matrices):
    """A panel whose rows are dealt out among one team."""

    def __init__(self, builder: KernelBuilder, node: Node) -> None:
        super().__init__(builder, node)
        limits = builder.capabilities
        most_threads = factors.panel_threads(limits)
        builder.generic |= self.rows > self.columns  # panels of many heights share a build
        size = min(power_of_two_above(self.rows), most_threads)
        is_alone = 1 < limits.subgroup_size < size
        count = 1 if is_alone else max(1, min(WORKGROUP, most_threads) // size)
        self.teams = Teams(builder, size, count, adjacent=True)
        self.launch(size, count)
        self.height = builder.size(self.rows)
        self.turns = ceil_div(self.rows, size)
        self._held = self.local("rows", self.turns * self.columns)
        with self.own_rows() as (_, number, row):
            self.load_row(number, row)

    @contextlib.contextmanager
    def own_rows(self) -> Iterator[tuple[Value, Value, Entries]]:
        """Loop over this thread's rows. Yields the turn, the row's first number and its entries."""
        unroll = not self.builder.capabilities.emulated
        with self.builder.loop(self.turns, "turn", unroll=unroll) as turn:
            yield turn, turn * self.teams.size + self.member, self._held.after(turn * self.columns)

    def exchange(self, name: str, length: int, step: Value) -> Entries:
        """Shared entries for the team. Steps take turns with two sets, which saves a barrier."""
        pitch, count = length | 1, self.teams.count
        return self.shared(name, 2 * count * pitch).after(((step & 1) * count + self.team) * pitch)


def lu_panel(builder: KernelBuilder, node: Node) -> None:
    """Rows never move. Each has a position, and a pivot exchanges positions as LAPACK does rows."""
    panel = _Panel(builder, node)
    width, one = panel.columns, builder.literal(1, panel.dtype)
    last = (1 << factors.position_bits(panel.rows)) - 1
    positions = builder.local("positions", dtypes.uint32, panel.turns)
    with panel.own_rows() as (turn, number, _):
        builder.store(positions, turn, number)
    sign = builder.variable("sign", one)

    with builder.loop(width, "step") as step:
        best = builder.filled("best", builder.coerce(0), 1)
        with panel.own_rows() as (turn, _, row):
            position, bits = builder.load(positions, turn), bits_of(row[0].rough_magnitude())
            merit = ((bits >> panel.dtype.bits - 32).to(dtypes.uint32) | last) - position
            merit = select((position >= step) & (position < panel.height), merit, 0)
            builder.store(best, 0, builder.max(builder.load(best, 0), merit))
        panel.teams.combine("maximum", best)
        chosen, shared = (
            last - (builder.load(best, 0) & last),
            panel.exchange("pivots", width, step),
        )
        builder.store(sign, None, builder.load(sign) * select(chosen.equals(step), one, -one))
        with panel.own_rows() as (turn, _, row):
            position = builder.load(positions, turn)
            with builder.when(position.equals(chosen)), builder.loop(width, unroll=True) as at:
                shared[at] = row[at].where(at < width - step)  # finished columns must not change
            moved = select(position.equals(step), chosen, position)
            builder.store(positions, turn, select(position.equals(chosen), step, moved))
        builder.barrier()
        pivots = panel.local("pivot_row", width)
        with builder.loop(width, unroll=True) as at:
            pivots[at] = shared[at]
        with panel.own_rows() as (turn, _, row):
            is_below = builder.load(positions, turn) > step
            is_below &= pivots[0].rough_magnitude().differs(0)
            factor = (row[0] / pivots[0]).where(is_below)
            finished = factor.where(is_below, row[0])
            with builder.loop(width - 1, unroll=True) as at:
                row[at] = row[at + 1].plus_product(-factor, pivots[at + 1])
            row[width - 1] = finished

    with panel.own_rows() as (turn, number, row), builder.when(number < panel.height):
        position = builder.load(positions, turn)
        panel.store_row(0, position, row)
        panel.store(1, position, number.to(dtypes.int32))
    with builder.when(panel.member.equals(0)):
        panel.store(2, 0, builder.load(sign))


def cholesky_panel(builder: KernelBuilder, node: Node) -> None:
    """Every team factors the square at the top for itself, along with some of the rows below.

    The columns are divided by the roots of their pivots at the end, so no step waits for a root.
    """
    panel = Matrices(builder, node)
    width, threads = panel.columns, min(WORKGROUP, builder.capabilities.max_workgroup_size)
    builder.generic |= panel.rows > width
    size = threads if panel.rows > 2 * width else panel.rows
    pieces = ceil_div(panel.rows - width, size - width) if size > width else 1
    piece, member = panel.launch(size, threads // size, pieces), panel.member
    number = select(member < width, member, member + piece * (size - width))
    row, finished = panel.local("row", width), panel.local("finished", width)
    panel.load_row(number, row)
    pitch = round_up(width, 4)
    sets = panel.shared("columns", 2 * (threads // size) * pitch, lanes=4)
    pivot = builder.variable("pivot", panel.zero.real)

    for first in range(0, width, _STAGE):
        live, steps = width - first, min(_STAGE, width - first)
        with builder.loop(steps, "step") as count:
            step = count + first
            shared = sets.after((panel.team * 2 + (step & 1)) * pitch)
            own = row[0].where(member >= step)
            with builder.when(member - first < live):  # rotated too, so finished columns get 0
                shared[select(member >= step, member, member + live) - step] = own.conjugate()
            builder.barrier()
            column = _in_vectors(panel, shared, live)
            factor = -own / column[0].real
            builder.store(pivot, None, select(member.equals(step), own.real, builder.load(pivot)))
            with builder.loop(live - 1, unroll=True) as at:
                row[at] = row[at + 1].plus_product(factor, column[at + 1])
            row[live - 1] = own
        with builder.loop(steps, unroll=True) as at:
            finished[at + first] = row[at + (live - steps)]

    root = select(builder.load(pivot) > 0, sqrt(builder.load(pivot)), math.nan)
    scales = builder.shared("scales", panel.dtype, threads // size * width)
    with builder.when(member < width):
        builder.store(scales, panel.team * width + member, divide(like(root, 1), root))
    builder.barrier()
    with builder.loop(width, unroll=True) as at:
        scaled = finished[at] * builder.load(scales, panel.team * width + at)
        finished[at] = scaled.where(member.differs(at), root)
    is_own = (member >= width) | piece.equals(0) if pieces > 1 else None
    with builder.when(number < builder.size(panel.rows), is_own):
        panel.store_row(0, number, finished)


def _in_vectors(panel: Matrices, shared: Entries, count: int) -> Entries:
    """A thread's copy of some shared entries, which start at a multiple of 4."""
    builder, copy = panel.builder, panel.local("column", round_up(count, 4))
    with builder.loop(ceil_div(count * panel.parts, 4), unroll=True) as at:
        vector = builder.load(shared.memory, builder.coerce(shared.start) // 4 + at, 4)
        for lane in range(4):
            builder.store(copy.memory, at * 4 + lane, builder.lane(vector, lane))
    return copy


def householder_panel(builder: KernelBuilder, node: Node) -> None:
    panel = _Panel(builder, node)
    width, member = panel.columns, panel.member
    with builder.loop(width, "step") as step:
        tau = _reflect_column(panel, step)
        products = _products(panel, step)
        with builder.when(member < width):
            is_finished = member >= width - step
            coupling = tau.where(member.equals(0), products[member].where(is_finished))
            panel.store(2, step * width + (step + member) % width, coupling)
        with panel.own_rows() as (_, _, row):
            vector = row[0]
            factor = -(tau.conjugate() * vector)
            with builder.loop(width - 1, unroll=True) as at:
                old = row[at + 1]
                row[at] = old.plus_product(factor, products[at + 1]).where(
                    at < width - 1 - step, old
                )
            row[width - 1] = vector
    with panel.own_rows() as (_, number, row), builder.when(number < panel.height):
        panel.store_row(0, number, row)


def _reflect_column(panel: _Panel, step: Value) -> Entry:
    """Write a column of R, replace the panel's column by its reflection's vector, and give tau."""
    builder, zero, width = panel.builder, panel.zero.real, panel.columns

    def remaining(number: Value, row: Entries) -> Entry:
        return row[0].where((number >= step) & (number < panel.height))

    # Each step can shrink what remains of a singular matrix by 1e-7, until its squares underflow.
    largest = builder.filled("largest", zero, 1)
    with panel.own_rows() as (_, number, row):
        size = remaining(number, row).rough_magnitude()
        builder.store(largest, 0, combine("maximum", builder.load(largest, 0), size))
    panel.teams.combine("maximum", largest)
    is_nothing = builder.load(largest, 0) < layout_of(zero).smallest_normal
    scale = select(is_nothing, 1, builder.load(largest, 0))

    sums = builder.filled("sums", zero, 1 + panel.parts)
    head = Entries(builder, sums, panel.parts, start=1)
    with panel.own_rows() as (_, number, row):
        entry = remaining(number, row) / scale
        builder.store(sums, 0, builder.load(sums, 0) + select(number > step, entry.square(), 0))
        head[0] = entry.where(number.equals(step), head[0])
    panel.teams.combine("add", sums)
    alpha, tail = head[0], builder.load(sums, 0)
    is_done = is_nothing | (tail + (alpha + -alpha.like(alpha.real)).square()).equals(0)
    beta = -copysign(sqrt(tail + alpha.square()), alpha.real)
    gap = alpha + -alpha.like(beta)
    inverse = (gap.like(1) / gap).where(~is_done)

    with panel.own_rows() as (_, number, row):
        with builder.when(number < width):
            upper = row[0].where(number.differs(step) | is_done, beta * scale)
            panel.store(1, number * width + step, upper.where(number <= step))
        row[0] = (remaining(number, row) / scale * inverse).where(number.differs(step), 1)
    return (-gap / beta).where(~is_done)


def _products(panel: _Panel, step: Value) -> Entries:
    """The products of the first column's conjugate with every column, in shared memory."""
    builder, teams, length = panel.builder, panel.teams, power_of_two_above(panel.columns)
    shared = panel.exchange("totals", length, step)
    spare = factors.spare_rows(builder.capabilities, panel.parts * panel.dtype.itemsize, length)
    at_once = length if spare > 0 else ceil_div(length, 2)
    numbers = at_once * panel.parts
    for first in range(0, panel.columns, at_once):
        sums = Entries(builder, builder.filled("products", panel.zero.real, numbers), panel.parts)
        count = min(at_once, panel.columns - first)
        with panel.own_rows() as (_, _, row), builder.loop(count, unroll=True) as at:
            sums[at] = sums[at].plus_product(row[0].conjugate(), row[at + first])
        totals, holders = teams.share_out(sums.memory), min(numbers, teams.shuffled)
        start = panel.member + shared.after(first).start
        with (
            builder.when(panel.member < holders),
            builder.loop(numbers // holders, unroll=True) as at,
        ):
            builder.store(shared.memory, at * holders + start, builder.load(totals, at))
    builder.barrier()
    return shared
