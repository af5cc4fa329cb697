"""The tier that runs blockwise attention on a CPU.

Each of a workgroup's rows has a lane, so the softmax exchanges nothing between lanes. Everything in
scratch memory is therefore transposed: it has a line of `rows` values for each column, or for each
step of the depth.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from lazyml.codegen.evaluate import static_address
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value, all_of
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.attention import blockwise
from lazyml.codegen.templates.attention.problem import Lines, Problem
from lazyml.codegen.templates.attention.tier import BlockValues, Sums, Tier
from lazyml.codegen.templates.cpu import decode, panels
from lazyml.codegen.templates.cpu.lanes import lanes_of, zero_unless
from lazyml.codegen.templates.cpu.panels import Place, best_block, transpose
from lazyml.codegen.templates.cpu.sweep import columns
from lazyml.ir import dtypes
from lazyml.ir.index import Index, variable
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div, round_up
from lazyml.schedule.rewrites.attention import decodes

#: The columns of a step. A causal step is square if it can be, so that little of it is hidden.
_COLUMNS = 96
#: Attention with this many scores is worth transposing with shuffles.
_HOT = 1 << 15


def attention(builder: KernelBuilder) -> None:
    problem = Problem(builder)
    if decodes(problem.how, problem.sizes):
        decode.decode(problem)
    else:
        blockwise.PASSES[problem.how.computes](_LaneTier(problem))


class _LaneTier(Tier):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        builder, sizes = self.builder, problem.sizes
        own = sizes.keys if problem.how.computes == "key_value" else sizes.queries
        self.threads = lanes_of(builder)
        _, self.block = best_block(builder, sizes.depth, own, self.threads)
        self.rows = self.block.vectors * self.threads
        self.columns = round_up(
            max(self.rows, _COLUMNS // (1 + problem.how.causal)), self.block.rows
        )
        scores = sizes.batch * sizes.heads * sizes.queries * sizes.keys
        self._is_hot = not builder.generic and scores >= _HOT
        #: The columns of the present step that exist. Nothing is computed for the others.
        self._count: Operand = self.columns
        self._staged: dict[tuple[Node, int], Place] = {}

    def _lines(self, name: str, count: int) -> Memory:
        return self.builder.shared(name, dtypes.float32, round_up(count, self.threads) * self.rows)

    def _transposed(self, memory: Memory) -> Place:
        return Place(memory, 0, self.rows)

    def _rows_of(self, name: str, count: int, depth: int) -> Place:
        stride = round_up(depth + self.block.rows, self.threads) | self.threads
        return Place(self.builder.shared(name, dtypes.float32, count * stride), 0, stride)

    def _vectors(self, unroll: bool = False) -> Iterator[tuple[Value, Value]]:
        """Each vector of the workgroup's rows: its number, and each lane's row."""
        with self.builder.loop(self.block.vectors, "vector", unroll=unroll) as vector:
            yield vector, vector * self.threads + self.builder.thread

    def _along(self, depth: int) -> Iterator[Index]:
        yield from columns(self.builder, depth, self.threads, self.builder.coerce(0), depth)

    def _copy(self, lines: Lines, first: Operand, count: Operand, target: Place) -> None:
        """Copy rows of an operand, with zeros for those that are not to be read."""
        builder, problem = self.builder, self.problem
        with builder.loop(count, "row") as row:
            position = lines.first + first + row
            inside = all_of(
                None if lines.end is None else position < lines.end,
                None if lines.start is None else position >= lines.start,
            )
            at = builder.bind("position", position, lines.node.shape[2])
            for depth in self._along(lines.depth):
                value = zero_unless(
                    builder,
                    inside,
                    lambda depth=depth: problem.element(lines.node, lines.head, at, depth),  # type: ignore[misc]
                    dtypes.float32,
                )
                builder.store(target.memory, target.at(row, builder.index(depth)), value)

    def _squares(self, depth: int) -> Iterator[Value]:
        with self.builder.loop(ceil_div(depth, self.threads), "square") as square:
            yield square * self.threads

    def hold(self, own: Lines) -> Place:
        held, lanes = self._transposed(self._lines("held", own.depth)), self.threads
        rows = self._rows_of("rows", lanes, own.depth)
        for vector, _ in self._vectors():
            self._copy(own, vector * lanes, lanes, rows)
            for at in self._squares(own.depth):
                transpose(
                    self.builder,
                    rows.moved(0, at),
                    held.moved(at, vector * lanes),
                    lanes,
                    self._is_hot,
                )
        return held

    def _is_read_in_place(self, other: Lines) -> bool:
        """Whether its elements are plain float32s along the depth, all of which may be read."""
        at = tuple(variable(f"axis{n}", extent) for n, extent in enumerate(other.node.shape))
        address = static_address(other.node, at)
        return (
            address is not None
            and address.buffer.dtype is dtypes.float32
            and (address.position.stride("axis3"), address.conditions, other.start) == (1, (), None)
            and address.position.stride("axis2") is not None
        )

    def _reader(self, other: Lines, along_depth: bool) -> Callable[[Value, Value], Value]:
        """How to read the step's rows of an operand, by row and depth, in whole strips."""
        builder, strip, extent = self.builder, self.block.rows, other.node.shape[2]
        if other.end is not None:
            self._count = builder.min(other.end - other.first, self.columns)

        def in_place(row: Value, depth: Value) -> Value:
            position, at = other.first + row, builder.bind("depth", depth, other.depth)
            if along_depth and other.end is not None:
                position = builder.min(position, other.end - 1)
            return self.problem.element(
                other.node, other.head, builder.bind("row", position, extent), at
            )

        if self._is_read_in_place(other) and (along_depth or other.depth % strip == 0):
            return in_place
        if (key := (other.node, id(other.first))) not in self._staged:
            self._staged[key] = self._rows_of("staged", self.columns, other.depth)
            self._copy(
                other, 0, builder.coerce(self._count).ceil_div(strip) * strip, self._staged[key]
            )
        return functools.partial(self._staged[key].load, builder)

    def product(self, held: Place, other: Lines) -> BlockValues:
        builder, read, strip = self.builder, self._reader(other, True), self.block.rows
        scores = self._transposed(self._lines("scores", self.columns))
        with builder.loop(builder.coerce(self._count).ceil_div(strip), "strip") as number:
            sums = panels.Sums(builder, self.block, self.threads, dtypes.float32)
            sums.add_products(
                lambda column, depth: read(number * strip + column, depth),
                lambda row, depth: held.load(builder, depth, row),
                other.depth,
                math.gcd(other.depth, panels.UNROLL if self._is_hot else 1),
            )
            sums.store(scores.moved(number * strip, 0))
        return BlockValues(scores.memory, per_row=False)

    def accumulate(self, sums: Sums, weights: BlockValues, other: Lines) -> None:
        builder, read, strip = self.builder, self._reader(other, False), self.block.rows
        with builder.loop(ceil_div(sums.depth, strip), "strip") as number:
            registers = panels.Sums(builder, self.block, self.threads, dtypes.float32)
            registers.add_products(
                lambda depth, column: read(column, number * strip + depth),
                lambda row, column: builder.load(weights.memory, column * self.rows + row),
                self._count,
            )
            target = self._transposed(sums.memory).moved(number * strip, 0)
            registers.add(target)
            registers.store(target)

    def _values(self, name: str, per_row: bool) -> BlockValues:
        length = self.rows * (1 if per_row else self.columns)
        return BlockValues(self.builder.shared(name, dtypes.float32, length), per_row)

    def map(
        self,
        name: str,
        function: Callable[..., Value],
        *sources: BlockValues,
        into: BlockValues | None = None,
    ) -> BlockValues:
        builder, per_row = self.builder, all(source.per_row for source in sources)
        result = into or self._values(name, per_row)
        for _, row in self._vectors():
            fixed = {x: builder.load(x.memory, row) for x in sources if x.per_row}
            with builder.loop(1 if per_row else self._count, "column") as column:
                at = column * self.rows + row
                elements = [fixed[x] if x.per_row else builder.load(x.memory, at) for x in sources]
                builder.store(result.memory, at, function(row, column, *elements))
        return result

    def _reduced(
        self, block: BlockValues, start: float, combine: Callable[[Value, Value], Value]
    ) -> Memory:
        """Each row's columns combined, in a local array with an element for each vector."""
        builder = self.builder
        results = builder.filled(
            "reduced", builder.literal(start, dtypes.float32), self.block.vectors
        )
        with builder.loop(self._count, "column") as column:
            for vector, row in self._vectors(unroll=True):
                element = builder.load(block.memory, column * self.rows + row)
                builder.store(results, vector, combine(builder.load(results, vector), element))
        return results

    def row_maxima(self, block: BlockValues) -> BlockValues:
        maxima, result = (
            self._reduced(block, -math.inf, self.builder.max),
            self._values("maxima", True),
        )
        for vector, row in self._vectors(unroll=True):
            self.builder.store(result.memory, row, self.builder.load(maxima, vector))
        return result

    def start_totals(self) -> BlockValues:
        return self.map("totals", lambda row, column: self.builder.literal(0, dtypes.float32))

    def add_to_totals(self, totals: BlockValues, decay: BlockValues, block: BlockValues) -> None:
        builder, sums = self.builder, self._reduced(block, 0, Value.__add__)
        for vector, row in self._vectors(unroll=True):
            old, factor = builder.load(totals.memory, row), builder.load(decay.memory, row)
            builder.store(totals.memory, row, builder.fma(old, factor, builder.load(sums, vector)))

    def finish_totals(self, totals: BlockValues) -> BlockValues:
        return totals

    def start_sums(self, name: str, depth: int) -> Sums:
        builder, padded = self.builder, round_up(depth, self.block.rows)
        sums = Sums(self._lines(name, padded), depth)
        with builder.loop(padded * self.block.vectors, "vector") as vector:
            builder.store(sums.memory, vector * self.threads + builder.thread, 0)
        return sums

    def rescale(self, sums: Sums, factors: BlockValues) -> None:
        builder = self.builder
        for _, row in self._vectors():
            factor = builder.load(factors.memory, row)
            with builder.loop(sums.depth, "depth") as depth:
                at = depth * self.rows + row
                builder.store(sums.memory, at, builder.load(sums.memory, at) * factor)

    def store(self, result: Node, head: Index, first: Value, sums: Sums) -> None:
        builder, lanes, extent = self.builder, self.threads, result.shape[1]
        rows, source = self._rows_of("rows", lanes, sums.depth), self._transposed(sums.memory)
        for vector, _ in self._vectors():
            for at in self._squares(sums.depth):
                transpose(
                    builder,
                    source.moved(at, vector * lanes),
                    rows.moved(0, at),
                    lanes,
                    self._is_hot,
                )
            with builder.loop(lanes, "row") as row:
                position = first + vector * lanes + row
                with builder.when(builder.below(position, extent, self.rows)):
                    own = builder.bind("position", position, extent)
                    for depth in self._along(sums.depth):
                        value = builder.load(rows.memory, rows.at(row, builder.index(depth)))
                        self.problem.write(result, value, own, head, depth)

    def store_rows(self, result: Node, head: Index, first: Value, values: BlockValues) -> None:
        builder, extent = self.builder, result.shape[-1]
        for _, row in self._vectors():
            with builder.when(builder.below(first + row, extent, self.rows)):
                position = builder.bind("position", first + row, extent)
                self.problem.write(result, builder.load(values.memory, row), head, position)
