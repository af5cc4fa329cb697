"""The inner loop of products, and the transposing that puts operands in its layout.

It keeps a block of sums in registers. At each step along the depth it loads a few vectors of the
*wide* operand, and multiplies each by a few single elements of the *tall* one. A *panel* is the
wide operand's part for one such block, packed so that the loop reads it in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.cpu.lanes import processor_of, transposed
from lazyml.codegen.templates.matmul.product import multiply_add
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import round_up

#: The steps in a round of the loop, in a kernel that runs long enough to pay for compiling them.
UNROLL = 4


class Block(NamedTuple):
    """The sums that are kept in registers."""

    rows: int
    vectors: int


#: By the number of vector registers: the blocks that fit, and the share of the peak rate of each.
_RATES = {
    32: {
        Block(8, 3): 1.0,
        Block(6, 4): 0.99,
        Block(8, 2): 0.96,
        Block(4, 4): 0.94,
        Block(8, 1): 0.6,
    },
    16: {Block(6, 2): 1.0, Block(4, 3): 0.98, Block(8, 1): 0.6},
}


def best_block(
    builder: KernelBuilder, tall: int, wide: int, lanes: int, in_squares: bool = False
) -> tuple[float, Block]:
    """The block that covers a result soonest, and the cycles that it takes for a unit of depth.

    If rows are handled `in_squares` of vectors, a block has a power of two of them.
    """
    offered = _RATES[processor_of(builder).registers].items()
    rates = {
        block: rate for block, rate in offered if not in_squares or block.rows.bit_count() == 1
    }

    def cycles(block: Block) -> float:
        padded = round_up(tall, block.rows) * round_up(wide, block.vectors * lanes)
        return padded / (2 * lanes * rates[block])

    block = next(iter(rates)) if builder.generic else min(rates, key=cycles)
    return cycles(block), block


class Place(NamedTuple):
    """A matrix in scratch memory."""

    memory: Memory
    start: Operand
    #: The distance between its rows.
    stride: int

    def at(self, row: Operand, column: Operand) -> Value | int:
        return self.start + row * self.stride + column  # type: ignore[return-value]

    def load(self, builder: KernelBuilder, row: Operand, column: Operand) -> Value:
        return builder.load(self.memory, self.at(row, column))

    def moved(self, row: Operand, column: Operand) -> Place:
        return self._replace(start=self.at(row, column))


class Sums:
    """A block of sums in registers, which start at zero."""

    def __init__(self, builder: KernelBuilder, block: Block, lanes: int, dtype: DType) -> None:
        self.builder, self.block, self.lanes = builder, block, lanes
        self._registers = builder.filled(
            "sums", builder.literal(0, dtype), block.rows * block.vectors
        )

    def _each(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each sum's row, its vector, and its place among the registers."""
        builder, (rows, vectors) = self.builder, self.block
        with builder.loop(rows, "row", unroll=True) as row:
            with builder.loop(vectors, "vector", unroll=True) as vector:
                yield row, vector, row * vectors + vector

    def add_products(
        self,
        tall: Callable[[Value, Value], Value],
        wide: Callable[[Value, Value], Value],
        depth: Operand,
        unroll: int = 1,
        multiply_add: Callable[[Value, Value, Value], Value] = multiply_add,
        look_ahead: Callable[[Value], None] = lambda round_: None,
    ) -> None:
        """Add `depth` steps, in rounds of `unroll`.

        `tall` gives the element at a row and a step, and `wide` the lanes at a column and a step.
        """
        builder, (rows, vectors) = self.builder, self.block
        with builder.loop(depth // unroll, "round") as round_:
            look_ahead(round_)
            with builder.loop(unroll, "step", unroll=True) as within:
                step = round_ * unroll + within
                loaded = builder.local("wide", self._registers.dtype, vectors)
                with builder.loop(vectors, "vector", unroll=True) as vector:
                    builder.store(loaded, vector, wide(vector * self.lanes + builder.thread, step))
                with builder.loop(rows, "row", unroll=True) as row:
                    element = tall(row, step)
                    with builder.loop(vectors, "vector", unroll=True) as vector:
                        total = builder.load(self._registers, row * vectors + vector)
                        total = multiply_add(element, builder.load(loaded, vector), total)
                        builder.store(self._registers, row * vectors + vector, total)

    def add(self, source: Place) -> None:
        builder = self.builder
        for row, vector, slot in self._each():
            earlier = builder.load(
                source.memory, source.at(row, vector * self.lanes + builder.thread)
            )
            builder.store(self._registers, slot, builder.load(self._registers, slot) + earlier)

    def store(self, target: Place) -> None:
        builder = self.builder
        for row, vector, slot in self._each():
            at = target.at(row, vector * self.lanes + builder.thread)
            builder.store(target.memory, at, builder.load(self._registers, slot))


def transpose(
    builder: KernelBuilder, source: Place, target: Place, lanes: int, is_hot: bool
) -> None:
    """Copy a square of `lanes` rows. Shuffles are faster than gathers, and slower to compile."""
    thread = builder.thread
    if is_hot:
        rows = [builder.load(source.memory, source.at(row, thread)) for row in range(lanes)]
        for row, vector in enumerate(transposed(rows)):
            builder.store(target.memory, target.at(row, thread), vector)
        return
    with builder.loop(lanes, "column") as column:
        vector = builder.load(source.memory, source.at(thread, column))
        builder.store(target.memory, target.at(column, thread), vector)
