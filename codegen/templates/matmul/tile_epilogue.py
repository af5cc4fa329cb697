"""The epilogue of a product on matrix units.

A tile's layout is opaque, so its rows pass through shared memory. They are finished in a loop: in
a model every kernel starts with cold caches, and fetching a copy of the code for each of a thread's
elements takes longer than running it.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.kernel_ir.builder import Value, all_of
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.matmul.product import Product
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import ceil_div, power_of_two_below


class SharedSums(NamedTuple):
    """Rows of a tile as they lie in shared memory, in an array of 16-byte runs of words."""

    dtype: DType
    rows: int
    columns: int
    #: How many partial sums each result has. Each fills rows of its own.
    partials: int = 1

    @property
    def pitch(self) -> int:
        """The padding spreads the rows over the banks."""
        return self.columns + 8

    @property
    def nbytes(self) -> int:
        return self.partials * self.rows * self.pitch * self.dtype.itemsize


def finish(
    product: Product, sums: SharedSums, shared: Memory, corner: tuple[Value, Value], threads: int
) -> None:
    """Run the epilogue on sums in shared memory, whose first row and column are `corner`.

    A thread keeps to the same columns, so what depends only on them is computed once.
    """
    builder = product.builder
    # A small tile's epilogue is sooner over if every thread takes a few results.
    share = power_of_two_below(max(sums.rows * sums.columns // threads, product.sections.slots, 2))
    widest = min(16 // product.node.dtype.itemsize, share)
    width = math.gcd(product.columns, widest)
    runs = sums.columns // width
    across = math.gcd(runs, threads)
    down = threads // across
    steps = ceil_div(sums.rows, down)
    most = 4 if product.has_light_epilogue else 2
    unroll = next(n for n in range(most, 0, -1) if steps % n == 0)
    is_ragged = builder.ragged(product.rows, product.order.period(sums.rows))
    last_line = builder.coerce(sums.rows - 1) if sums.rows % down else None
    last_offset = builder.size(product.rows - 1) - corner[0] if is_ragged else None

    with builder.loop(runs // across, "span") as span:
        run = span * across + builder.thread % across
        column = corner[1] + run * width
        with (
            builder.when(builder.below(column, product.columns, sums.columns)),
            builder.loop(steps // unroll, "round", transparent=True) as outer,
            builder.loop(unroll, "step", unroll=True, transparent=True) as inner,
        ):
            line = (outer * unroll + inner) * down + builder.thread // across
            line, is_in_tile = _limited(line, last_line)
            offset, is_in_result = _limited(product.order.offset(line), last_offset)
            totals = _read(shared, sums, line * sums.pitch + run * width, width)
            product.store(
                builder.bind("row", corner[0] + offset, product.rows),
                builder.bind("column", column // width, product.columns // width) * width,
                width,
                lambda lane: builder.load(totals, lane),
                rounded=sums.dtype is product.node.dtype,
                guard=all_of(is_in_tile, is_in_result),
            )


def _limited(value: Value, last: Value | None) -> tuple[Value, Value | None]:
    """Past the edge a thread repeats the last row, which keeps its loads out of a branch."""
    return (value, None) if last is None else (value.builder.min(value, last), value <= last)


def _read(shared: Memory, sums: SharedSums, first: Value, count: int) -> Memory:
    """Load `count` neighbouring results from the shared array of words, as float32."""
    starts = (first + number * sums.rows * sums.pitch for number in range(sums.partials))
    partials = zip(
        *(_neighbours(shared, sums.dtype, start, count) for start in starts), strict=True
    )
    totals = first.builder.local("totals", dtypes.float32, count)
    for at, terms in enumerate(partials):
        first.builder.store(totals, at, functools.reduce(operator.add, terms))
    return totals


def _neighbours(shared: Memory, dtype: DType, first: Value, count: int) -> list[Value]:
    builder, per_word = first.builder, 4 // dtype.itemsize
    length = ceil_div(count, per_word)
    if length < 4:
        words = [builder.load(shared, first // per_word + at) for at in range(length)]
    else:
        runs = [builder.load(shared, first // (4 * per_word) + at, 4) for at in range(length // 4)]
        words = [builder.lane(run, at) for run in runs for at in range(4)]
    if per_word == 1:
        return [word.bitcast(dtypes.float32) for word in words]
    if count == 1:
        return [storage.unpack(words[0], first % 2, dtype)]
    return [storage.unpack(words[at // 2], at % 2, dtype) for at in range(count)]
