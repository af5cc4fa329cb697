"""The epilogue of a product on matrix units.

A tile's layout is opaque, so its rows pass through shared memory. They are finished in a loop: in
a model every kernel starts with cold caches, and fetching a copy of the code for each of a thread's
elements takes longer than running it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.matmul.product import Product
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.node import Op
from lazyml.ir.sizes import ceil_div

#: An epilogue that costs more is unrolled less.
_LIGHT = 8


class SharedSums(NamedTuple):
    """Rows of a tile as they lie in shared memory, in an array of 16-byte runs of words."""

    dtype: DType
    rows: int
    columns: int

    @property
    def pitch(self) -> int:
        """The padding spreads the rows over the banks."""
        return self.columns + 8

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch * self.dtype.itemsize


def finish(
    product: Product, sums: SharedSums, shared: Memory, corner: tuple[Value, Value], threads: int
) -> None:
    """Run the epilogue on sums in shared memory, whose first row and column are `corner`.

    A thread keeps to the same columns, so what depends only on them is computed once.
    """
    builder = product.builder
    widest = 16 // product.node.dtype.itemsize
    width = math.gcd(product.columns, widest)
    runs = sums.columns // width
    across = math.gcd(runs, threads)
    down = threads // across
    steps = ceil_div(sums.rows, down)
    functions = (FUNCTIONS[x.arg] for x in builder.kernel.nodes if x.op is Op.ELEMENTWISE)
    most = 4 if sum(function.cost for function in functions) <= _LIGHT else 2
    unroll = next(n for n in range(most, 0, -1) if steps % n == 0)
    last = None
    if builder.ragged(product.rows, sums.rows) or sums.rows % down:
        last = builder.min(builder.size(product.rows - 1) - corner[0], sums.rows - 1)

    with builder.loop(runs // across, "span") as span:
        run = span * across + builder.thread % across
        column = corner[1] + run * width
        with (
            builder.when(builder.below(column, product.columns, sums.columns)),
            builder.loop(steps // unroll, "round", transparent=True) as outer,
            builder.loop(unroll, "step", unroll=True, transparent=True) as inner,
        ):
            line = (outer * unroll + inner) * down + builder.thread // across
            # Past the edge a thread repeats the last row, which keeps its loads out of a branch.
            exists = None if last is None else line <= last
            line = line if last is None else builder.min(line, last)
            totals = _read(shared, sums.dtype, line * sums.pitch + run * width, width)
            product.store(
                builder.bind("row", corner[0] + line, product.rows),
                builder.bind("column", column // width, product.columns // width) * width,
                width,
                lambda lane: builder.load(totals, lane),
                rounded=sums.dtype is product.node.dtype,
                guard=exists,
            )


def _read(shared: Memory, dtype: DType, first: Value, count: int) -> Memory:
    """Load `count` neighbouring sums from the shared array of words, as float32."""
    builder, per_word = first.builder, 4 // dtype.itemsize
    length = ceil_div(count, per_word)
    if length < 4:
        words = [builder.load(shared, first // per_word + at) for at in range(length)]
    else:
        runs = [builder.load(shared, first // (4 * per_word) + at, 4) for at in range(length // 4)]
        words = [builder.lane(run, at) for run in runs for at in range(4)]
    totals = builder.local("totals", dtypes.float32, count)
    for at in range(count):
        word = words[at // per_word]
        if per_word == 1:
            builder.store(totals, at, word.bitcast(dtypes.float32))
        else:
            half = first % 2 if count == 1 else at % 2
            builder.store(totals, at, storage.unpack(word, half, dtype))
    return totals
