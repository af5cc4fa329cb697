"""The parts common to the matmul templates: operand layouts, the order of tiles, the epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Coordinates, Evaluator, trace_views
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.templates.matmul.sections import Sectioning
from lazyml.ir import dtypes, index
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.index import ZERO, Index, ravel, unravel
from lazyml.ir.node import Node, Op, topological
from lazyml.ir.sizes import ceil_div, round_up

#: Workgroups that run together cover this many rows of tiles, so that they share the L2 cache.
_BAND = 16
#: The extra time of an odd turn. It is most of a whole one, since a device tends to hand out the
#: last tiles in pairs, to the compute units that finish first.
_ALONE = 0.8
#: The most that a light epilogue costs.
_LIGHT = 8
_CHOICE = "choice"

#: A tiling, whose first two fields are its rows and columns.
T = TypeVar("T", bound=tuple[int, ...])


@dataclass
class Factor:
    """One side of a product, addressed by its outer coordinate (row or column) and by depth."""

    node: Node
    is_left: bool
    #: Takes the place of the batch's first coordinate, in a product that chooses its matrices.
    choice: Index | None = None

    @classmethod
    def of(cls, product: Node, side: int) -> Factor:
        node, is_chosen = product.inputs[side], side and len(product.inputs) > 2
        return cls(node, not side, index.variable(_CHOICE, node.shape[0]) if is_chosen else None)

    @property
    def extent(self) -> int:
        return self.node.shape[-2 if self.is_left else -1]

    @property
    def depth(self) -> int:
        return self.node.shape[-1 if self.is_left else -2]

    def at(self, batch: Coordinates, outer: Index, depth: Index) -> Coordinates:
        batch = batch if self.choice is None else (self.choice, *batch[1:])
        return (*batch, outer, depth) if self.is_left else (*batch, depth, outer)

    def _step_in_memory(self, along_depth: bool) -> float:
        """The distance between the first two elements along one axis."""
        pair = index.variable("pair", min(2, self.depth if along_depth else self.extent))
        node, at = (
            self.node,
            self.at(
                (ZERO,) * (len(self.node.shape) - 2),
                *((ZERO, pair) if along_depth else (pair, ZERO)),
            ),
        )
        while True:
            node, at, _ = trace_views(node, at)
            if node.op is not Op.ELEMENTWISE:
                return abs(ravel(at, node.shape).stride("pair") or 0) or float("inf")
            node = next(x for x in node.inputs if x.shape == node.shape)  # not a scalar

    @functools.cached_property
    def runs_along_depth(self) -> bool:
        """Whether elements that are neighbours in memory differ in depth, not in row or column."""
        return self._step_in_memory(True) <= self._step_in_memory(False)


class RowOrder(NamedTuple):
    """Which rows of a result are a tile's lines: by default, consecutive ones.

    Otherwise each `band` of lines are rows that are `width` apart, and the next band is one row on.
    """

    band: int = 1
    width: int = 1

    def offset(self, line: Value) -> Value:
        """How far a line's row is from the tile's first."""
        return line % self.band * self.width + line // self.band

    def period(self, lines: int) -> int:
        """Tiles of so many lines overshoot no result whose rows are a multiple of this."""
        return lines if self.band == 1 else self.band * self.width


class Product:
    """The batched product that leads a kernel, of (rows, depth) by (depth, columns) matrices."""

    def __init__(self, builder: KernelBuilder, outputs: Sequence[Node]) -> None:
        """`outputs` is one of the kernel's parts."""
        self.builder, self.outputs, needed = builder, outputs, set(topological(outputs))
        #: Those of the kernel that this part needs.
        self.nodes = [node for node in builder.kernel.nodes if node in needed]
        node = next(node for node in self.nodes if node.op is Op.MATMUL)
        self.evaluator = Evaluator(builder)
        self.node = node
        self.sections = Sectioning.of(node, self.nodes, outputs)
        self.left = Factor.of(node, 0)
        self.right = replace(Factor.of(node, 1), node=self.sections.right_operand())
        self.dtype = node.inputs[0].dtype
        self.rows, self.columns, self.depth = self.left.extent, self.right.extent, self.left.depth
        self.batches = math.prod(node.shape[:-2])
        self.batch: Coordinates = ()
        self.order = RowOrder()

    def tiles(self, rows: int, columns: int) -> int:
        """How many tiles of this shape cover the result."""
        return self.batches * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)

    def fastest(self, rates: Mapping[T, float]) -> T:
        """The tiling that should finish first, given how fast each runs on a full device.

        The last compute unit to finish sets the time. Two tiles at once keep a unit busy, and one
        that runs alone takes longer than its share.
        """

        def time(tiling: T) -> float:
            rows, columns = tiling[:2]
            turns = ceil_div(self.tiles(rows, columns), self.builder.capabilities.compute_units)
            return (turns + _ALONE * (turns % 2)) * rows * columns / rates[tiling]

        return min(rates, key=time)

    def is_plausible(self, rows: int, columns: int) -> bool:
        """Whether tiles of this shape are worth timing."""
        units = self.builder.capabilities.compute_units
        if rows * columns < 64 * 64:
            return self.tiles(64, 64) < 4 * units
        oversized = rows > max(64, 2 * self.rows) or columns > max(64, 2 * self.columns)
        return not oversized and 4 * self.tiles(rows, columns) >= min(units, self.tiles(32, 32))

    def launch(self, per_batch: int, threads: int) -> Value:
        """Launch `per_batch` workgroups for each matrix. Returns this one's number among them."""
        builder = self.builder
        workgroup = builder.launch(self.batches * per_batch, threads)
        if self.batches == 1:
            self.batch = (ZERO,) * (len(self.node.shape) - 2)
        else:
            count = builder.size(per_batch)
            batch = builder.bind("batch", workgroup // count, self.batches)
            self.batch, workgroup = unravel(batch, self.node.shape[:-2]), workgroup % count
        for choices in self.node.inputs[2:]:
            choice = self.evaluator.value(choices, self.batch[:1]).to(dtypes.uint32)
            builder.bind(_CHOICE, choice, self.right.node.shape[0], unique=False)
        return workgroup

    def launch_tiles(self, rows: int, columns: int, threads: int) -> tuple[Value, Value]:
        """Launch a workgroup per tile, and return the first row and column of this one's."""
        builder, period = self.builder, self.order.period(rows)
        down, across = round_up(self.rows, period) // rows, ceil_div(self.columns, columns)
        tile = self.launch(down * across, threads)
        if down <= _BAND and not builder.generic:
            row, column = tile % down, tile // down
        else:
            band = builder.size(_BAND * across)
            first = tile // band * _BAND
            ragged = builder.ragged(down, _BAND)
            height = builder.min(builder.size(down) - first, _BAND) if ragged else _BAND
            row, column = first + tile % band % height, tile % band // height
        row = row // (period // rows) * period + row % (period // rows) * (rows // self.order.band)
        return row.named("first_row"), (column * columns).named("first_column")

    @property
    def has_light_epilogue(self) -> bool:
        costs = (FUNCTIONS[node.arg].cost for node in self.nodes if node.op is Op.ELEMENTWISE)
        return sum(costs) <= _LIGHT

    def position(self, row: Index, column: Index) -> Index:
        return ravel((*self.batch, row, column), self.node.shape)

    def provide(self, total: Callable[[], Value], rounded: bool = False) -> None:
        """Give the epilogue the present sum, and round it to its dtype unless it is `rounded`."""
        dtype, computed = self.node.dtype, self.evaluator.computed
        computed[self.node] = total if rounded else lambda: storage.normalise(total(), dtype)

    def store(
        self,
        row: Index,
        column: Index,
        width: int,
        total: Callable[[Value], Value],
        rounded: bool = False,
        guard: Value | None = None,
    ) -> None:
        """Run the epilogue on `width` columns from `column`, whose sums are `total(0)` and so on.

        `width` divides `column`, and is a multiple of `sections.slots`.
        """
        evaluator = self.evaluator

        def value(number: Value) -> Value:
            return total(number) if rounded else storage.normalise(total(number), self.node.dtype)

        if self.sections.is_plain:
            position = self.position(row, column)
            evaluator.computed[self.node] = lambda: value(evaluator.lane)
            evaluator.store(self.outputs, lambda lane: position + lane, width, guard)
        else:
            line = ravel((*self.batch, row), self.node.shape[:-1])
            self.sections.store(evaluator, line, column, width, value, guard)

    def finish(
        self,
        row: Value,
        column: Value,
        lanes: int,
        tile: tuple[int, int],
        total: Callable[[Value], Value],
    ) -> None:
        """Run the epilogue on `lanes` neighbours in a row, whose sums are `total(lane)`."""
        builder = self.builder
        width = next(
            width for width in (lanes, 4, 2, 1) if self.columns % width == 0 and width <= lanes
        )
        with builder.loop(lanes // width, "part", unroll=True) as part:
            first = column + part * width
            row_exists = builder.below(row, self.rows, tile[0])
            with builder.when(row_exists, builder.below(first, self.columns, tile[1])):
                start = builder.bind("column", first // width, self.columns // width) * width
                line = builder.bind("row", row, self.rows)
                self.store(line, start, width, lambda lane: total(part * width + lane))

    def load(
        self,
        factor: Factor,
        outer: Value,
        depth: Value,
        width: int,
        along_depth: bool,
        tile: tuple[int, int],
    ) -> tuple[Callable[[Index], Coordinates], Value | None]:
        """The coordinates, by lane, of the operand's vector that starts at (outer, depth).

        `tile` is the extent and depth of a step. Past the last row or column, the last is read
        again, which only affects results that are not stored. Past the depth the caller must use
        zeros: the second result says whether the vector is inside.
        """
        builder = self.builder
        outer_width, depth_width = (1, width) if along_depth else (width, 1)
        first_outer = outer_width * builder.clamp(
            "outer", outer // outer_width, factor.extent // outer_width, tile[0] // outer_width
        )
        first_depth = depth_width * builder.clamp(
            "depth", depth // depth_width, self.depth // depth_width, tile[1] // depth_width
        )

        def at(lane: Index) -> Coordinates:
            if along_depth:
                return factor.at(self.batch, first_outer, first_depth + lane)
            return factor.at(self.batch, first_outer + lane, first_depth)

        return at, builder.below(depth, self.depth, tile[1])


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    return a.builder.fma(a, b, total) if a.dtype.is_float else a * b + total
