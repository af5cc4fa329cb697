"""Brings what a product's epilogue will read into the cache, while the product is still running.

The epilogue is a loop, and each of its rounds would wait for memory in turn. So each thread first
loads one element of every sector of its share, and throws it away.
"""

from __future__ import annotations

import math

from lazyml.codegen.evaluate import Address, Coordinates, Evaluator, Request, Steps
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.codegen.templates.matmul.product import Product
from lazyml.ir import dtypes
from lazyml.ir.index import Index
from lazyml.ir.node import Node, Op, topological

#: The bytes that a cache fetches at the least.
_SECTOR = 32
#: The most loads that a thread makes, and the most results of a small tile.
_MOST, _SMALL = 32, 32 * 32


class _Reader(Evaluator):
    """Makes the loads of an expression, and none of its arithmetic."""

    def __init__(self, builder: KernelBuilder) -> None:
        super().__init__(builder)
        self.loaded: list[Value] = []

    def _steps(self, node: Node, at: Coordinates, conditions: tuple[Index, ...]) -> Steps:
        if node.op is not Op.ELEMENTWISE:
            return (yield from super()._steps(node, at, conditions))
        for source in node.inputs:
            if source.shape:
                yield Request(source, at, conditions)
        return self.builder.literal(0, register_dtype(node.dtype))

    def load(self, address: Address) -> Value:
        value = super().load(address)
        if value.dtype.itemsize == 4:
            self.loaded.append(value)
        return value


def read_early(
    product: Product, corner: tuple[Value, Value], tile: tuple[int, int], threads: int
) -> list[Value]:
    """Make the loads for a tile. Returns their words, which the caller must seem to need."""
    builder = product.builder
    epilogue = topological(product.outputs, stop=[product.node])
    whole = [x for x in epilogue if x.op is Op.BUFFER and x.size >= product.node.size]
    # A small tile's epilogue has a single round.
    if not whole or math.prod(tile) <= _SMALL or builder.generic or not product.sections.is_plain:
        return []
    step = math.gcd(_SECTOR // max(x.dtype.itemsize for x in whole), tile[1])
    across = tile[1] // step
    rounds = min(tile[0] * across // threads, _MOST // len(whole))
    reader, zero = _Reader(builder), builder.literal(0, dtypes.float32)
    reader.computed[product.node] = lambda: zero
    for first in range(0, rounds * threads, threads):
        if threads % across:
            line, run = (builder.thread + first) // across, (builder.thread + first) % across
        else:  # in a form that lets the rounds share what depends only on the column
            line, run = builder.thread // across + first // across, builder.thread % across
        offset, period = product.order.offset(line), product.order.period(tile[0])
        row = builder.clamp("row", corner[0] + offset, product.rows, period)
        column = builder.clamp("column", corner[1] + run * step, product.columns, tile[1])
        for node in product.outputs:
            reader.flat(node, product.position(row, column))
    return [value.bitcast(dtypes.uint32) for value in dict.fromkeys(reader.loaded)]
