"""The base of the tiers that keep a block of scores as one matrix tile."""

from __future__ import annotations

import abc
from collections.abc import Callable

from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory, Tile
from lazyml.codegen.templates.attention.problem import Lines, Problem
from lazyml.codegen.templates.attention.tier import BlockValues, Sums, Tier
from lazyml.ir import dtypes
from lazyml.ir.sizes import round_up


def _maximum(first: Value, second: Value) -> Value:
    return first.builder.max(first, second)


def _add(first: Value, second: Value) -> Value:
    return first + second


def _either(first: Value, second: Value) -> Value:
    return first


def _eight_bits(row: Value, column: Value, x: Value) -> Value:
    """Round to the 8 digits of bfloat16, since a driver's own conversion may truncate."""
    return x.builder.fma(x, -65536, x * 65537)


class ScoresInTiles(Tier):
    """Maps and reduces blocks with the driver's functions on tiles.

    One value for each row is held as a whole tile that repeats it, which the driver keeps only
    once. The extents of tiles are multiples of `granule`.
    """

    #: Where this thread's tile begins among the workgroup's rows.
    first_row: Value

    def __init__(self, problem: Problem, block: Tile, granule: int) -> None:
        super().__init__(problem)
        self.block, self.granule = block, granule

    def padded(self, depth: int) -> int:
        return round_up(depth, self.granule)

    @abc.abstractmethod
    def load(self, lines: Lines, type: Tile, transposed: bool = False) -> Value: ...

    def operand(self, rows: int, columns: int, left: bool = False) -> Tile:
        return Tile(
            self.problem.dtype, rows, columns, "left" if left else "right", self.block.scope
        )

    def _block_values(self, name: str, tile: Value, per_row: bool) -> BlockValues:
        return BlockValues(self.builder.variable(name, tile), per_row)

    def product(self, held: Value, other: Lines) -> BlockValues:
        right = self.load(other, self.operand(self.padded(other.depth), self.columns), True)
        zeros = self.builder.tile_fill(self.block)
        return self._block_values("products", self.builder.tile_product(held, right, zeros), False)

    def map(
        self,
        name: str,
        function: Callable[..., Value],
        *sources: BlockValues,
        into: BlockValues | None = None,
    ) -> BlockValues:
        builder = self.builder
        tiles = [builder.load(source.memory) for source in sources] or [
            builder.tile_fill(self.block)
        ]

        def element(row: Value, column: Value, *x: Value) -> Value:
            return function(self.first_row + row, column, *x[: len(sources)])

        result = builder.tile_map(f"{name}_at", element, *tiles)
        if into is None:
            return self._block_values(name, result, all(source.per_row for source in sources))
        builder.store(into.memory, None, result)
        return into

    def _reduce(
        self, name: str, combine: Callable[[Value, Value], Value], block: BlockValues
    ) -> BlockValues:
        tile = self.builder.tile_reduce(self.block, combine, self.builder.load(block.memory))
        return self._block_values(name, tile, True)

    def row_maxima(self, block: BlockValues) -> BlockValues:
        return self._reduce("maxima", _maximum, block)

    def start_totals(self) -> BlockValues:
        return self._block_values("totals", self.builder.tile_fill(self.block), True)

    def add_to_totals(self, totals: BlockValues, decay: BlockValues, block: BlockValues) -> None:
        operands = (totals, decay, self._reduce("gains", _add, block))
        self.map("totals", lambda r, c, *x: self.builder.fma(*x), *operands, into=totals)

    def finish_totals(self, totals: BlockValues) -> BlockValues:
        return totals

    def _widened(self, values: BlockValues, columns: int) -> Value:
        """A tile of values for each row, repeated across another number of columns."""
        tile = self.builder.load(values.memory)
        if columns == self.columns:
            return tile
        return self.builder.tile_reduce(self.block._replace(columns=columns), _either, tile)

    def start_sums(self, name: str, depth: int) -> Sums:
        zeros = self.builder.tile_fill(self.block._replace(columns=self.padded(depth)))
        return Sums(self.builder.variable(name, zeros), depth)

    def rescale(self, sums: Sums, factors: BlockValues) -> None:
        scaled = self.builder.load(sums.memory) * self._widened(factors, self.padded(sums.depth))
        self.builder.store(sums.memory, None, scaled)

    def by_row(self, tile: Memory) -> BlockValues:
        """The values of a tile whose rows each repeat one, as the driver forgets after a branch."""
        values = self.builder.tile_reduce(self.block, _either, self.builder.load(tile))
        return self._block_values("by_row", values, True)

    def _add_product(
        self, sums: Sums, weights: BlockValues, right: Callable[[Tile], Value]
    ) -> None:
        builder = self.builder
        if self.problem.dtype is dtypes.bfloat16:
            weights = self.map("rounded", _eight_bits, weights)
        left = builder.load(weights.memory).to(self.operand(self.block.rows, self.columns, True))
        other = right(self.operand(self.columns, self.padded(sums.depth)))
        total = builder.tile_product(left, other, builder.load(sums.memory))
        builder.store(sums.memory, None, total)

    def accumulate(self, sums: Sums, weights: BlockValues, other: Lines) -> None:
        self._add_product(sums, weights, lambda type: self.load(other, type))

    def add_rows(self, sums: Sums, weights: BlockValues) -> None:
        """Add the total of each row of `weights` to every one of its sums."""
        self._add_product(sums, weights, lambda type: self.builder.tile_fill(type, 1))
