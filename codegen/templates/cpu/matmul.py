"""The cache-blocked product, which convolutions use too.

A workgroup computes a tile of the result. For each *slab* of the depth it packs its part of the
wide operand into panels, which stay in the second cache. It then goes down the tall operand in
*bands*, each a few *strips* of a block's rows, and finishes a band's results with the last slab.

Packing goes through the evaluator, so it applies views and casts, and decodes quantised weights.
Either operand can be the wide one. With few rows on the left, that spares transposing the weights.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.codegen.templates.cpu.lanes import zero_unless
from lazyml.codegen.templates.cpu.matrix_vector import matrix_vector
from lazyml.codegen.templates.cpu.operands import Operands
from lazyml.codegen.templates.cpu.panels import UNROLL, Place, Sums, transpose
from lazyml.codegen.templates.cpu.pointwise import write
from lazyml.codegen.templates.cpu.sweep import Sweep, columns, share
from lazyml.codegen.templates.cpu.tiling import choose_tiling, slab_depth, streams_right
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.ir.index import Index
from lazyml.ir.sizes import ceil_div, round_up
from lazyml.schedule.vector_products import MAX_VECTOR_ROWS

#: A product of this many terms is worth the time to compile unrolled loops and prefetches.
_HOT = 1 << 21
#: How many lines, or steps, ahead the packing of the wide operand prefetches.
_AHEAD = 6
#: The float32s in a line of the cache.
_ELEMENTS_IN_A_LINE = 16


def matmul(builder: KernelBuilder) -> None:
    product = Product(builder, builder.kernel.outputs)
    if min(product.rows, product.columns) <= MAX_VECTOR_ROWS:
        matrix_vector(product)
    else:
        _Tile(product).build()


class _Tile:
    def __init__(self, product: Product) -> None:
        self.product, self.builder = product, product.builder
        self.operands = operands = Operands(product, may_pair=True)
        self.tiling = tiling = choose_tiling(operands)
        builder, sides = product.builder, (product.left, product.right)
        self.tall, self.wide = tall, wide = sides if tiling.is_upright else sides[::-1]
        self.lanes, self.dtype = operands.lanes, register_dtype(product.dtype)
        self.strip, self.panel = tiling.block.rows, tiling.block.vectors * self.lanes
        self.slabs = operands.slabs(sides, slab := slab_depth(operands))
        self.streams = streams_right(operands)
        self.has_slabs = builder.generic or self.slabs.pieces > 1
        #: Room for a slab. An odd number of vectors spreads lines over the sets of the cache.
        self.room = (
            round_up(slab if builder.generic else self.slabs.longest, self.lanes) | self.lanes
        )
        self.is_hot = not builder.generic and product.node.size * product.depth >= _HOT
        # In a chain of products of pairs, LLVM splits each instruction in two to shorten it.
        unroll = UNROLL if self.is_hot and not operands.paired else 1
        self.unroll = math.gcd(self.slabs.length, self.lanes, unroll)

        down, across = ceil_div(tall.extent, tiling.height), ceil_div(wide.extent, tiling.width)
        tile, count = product.launch(down * across, self.lanes), builder.size(across)
        self.top = (tile // count * tiling.height).named("top")
        self.left = (tile % count * tiling.width).named("left")
        self.height = share(builder, self.top, tiling.height, tall.extent).named("height")
        self.width = share(builder, self.left, tiling.width, wide.extent).named("width")
        #: If not 0, the wide operand is packed in runs of this length.
        self.run = operands.odd_run(wide) if across == 1 else 0
        stride = tiling.width if self.run else self.panel
        self.panels = self._scratch("panels", self.room * tiling.width // stride, stride)

    def _scratch(self, name: str, rows: int, stride: int) -> Place:
        return Place(self.builder.shared(name, self.dtype, rows * stride), 0, stride)

    def build(self) -> None:
        builder, tiling = self.builder, self.tiling
        sums = self._scratch("sums", tiling.height if self.has_slabs else tiling.band, tiling.width)
        slabs = builder.size(self.slabs.pieces)
        with builder.loop(slabs, "slab") as self.slab:
            self.first, self.depth = self.slabs.range(self.slab)
            self.is_last = slabs.equals(self.slab + 1)
            if not self.streams:
                self._pack_wide()
            with builder.loop(self.height.ceil_div(tiling.band), "band") as band:
                top = self.top + band * tiling.band
                rows = share(builder, top, tiling.band, self.tall.extent)
                sums = sums.moved(band * tiling.band, 0) if self.has_slabs else sums
                self._multiply(top, rows, sums)
                with builder.when(self.is_last):
                    self._finish(top, rows, sums)

    # Packing

    def _pack_lines(self, factor: Factor, first: Value, count: int, step: int) -> Place:
        """Pack `count` rows or columns that run along the depth. Past the last, it is repeated."""
        builder, lines = self.builder, self._scratch("lines", count, self.room)
        with builder.loop(count, "line") as line:
            outer = builder.clamp("outer", first + line, factor.extent, step)
            ahead = first + line + _AHEAD if self.is_hot and factor is self.wide else None
            self.operands.copy_line(
                factor, outer, self.slabs, self.slab, lines.moved(line, 0), ahead
            )
        return lines

    def _pack_across(
        self, factor: Factor, first: Value, vectors: Operand, step: int, target: Place
    ) -> None:
        """Pack vectors of rows or columns that are neighbours in memory, into strips or panels."""
        builder, operands, lanes, extent = self.builder, self.operands, self.lanes, factor.extent
        thread, group = builder.thread, target.stride

        def element(vector: Value, depth: Index) -> Value:
            if builder.ragged(extent, lanes):
                outer = builder.bind("outer", vector * lanes + thread, extent)
            else:
                outer = builder.bind("vector", vector, extent // lanes) * lanes
                outer += builder.bind("lane", thread, lanes)
            return operands.element(factor, outer, depth)

        with builder.loop(self.depth, "depth") as at:
            depth = builder.bind("depth", self.first + at, operands.depth)
            with builder.loop(
                builder.coerce(vectors).ceil_div(ceil_div(group, lanes)), "group"
            ) as number:
                with builder.loop(ceil_div(group, lanes), "vector") as part:
                    vector = first // lanes + number * ceil_div(group, lanes) + part
                    if self.is_hot and factor is self.wide and operands.strides(factor):
                        operands.prefetch(factor, vector * lanes, self.first + at + _AHEAD)
                    inside = builder.below(vector * lanes + thread, extent, step)
                    value = zero_unless(
                        builder, inside, functools.partial(element, vector, depth), self.dtype
                    )
                    which = number * ceil_div(lanes, group) + thread // group
                    where = target.at(which * self.room + at, part * lanes + thread % group)
                    builder.store(target.memory, where, value)

    def _pack_runs(self) -> None:
        """Pack all of the wide operand as one panel, run by run, so that nothing is gathered."""
        builder, operands, wide, panel = self.builder, self.operands, self.wide, self.panels
        runs = Sweep(builder, wide.extent, self.run, self.lanes, wide.extent)
        with builder.loop(self.depth, "depth") as at:
            depth = builder.bind("depth", self.first + at, operands.depth)
            for column in range(wide.extent // self.lanes * self.lanes, panel.stride, self.lanes):
                builder.store(panel.memory, panel.at(at, column + builder.thread), 0)
            for outer in runs.positions(builder.coerce(0)):
                element = operands.element(wide, outer, depth)
                builder.store(panel.memory, panel.at(at, builder.index(outer)), element)

    def _pack_wide(self) -> None:
        builder, lanes, vectors = self.builder, self.lanes, self.tiling.block.vectors
        count = self.width.ceil_div(self.panel) * vectors
        if self.run:
            self._pack_runs()
            return
        if not self.wide.runs_along_depth:
            self._pack_across(self.wide, self.left, count, self.panel, self.panels)
            return
        with builder.loop(count, "vector") as vector:
            lines = self._pack_lines(self.wide, self.left + vector * lanes, lanes, self.panel)
            target = self.panels.moved(vector // vectors * self.room, vector % vectors * lanes)
            with builder.loop(self.depth.ceil_div(lanes), "square") as square:
                source = lines.moved(0, square * lanes)
                transpose(builder, source, target.moved(square * lanes, 0), lanes, self.is_hot)

    def _pack_tall(self, top: Value) -> Callable[[Value, Value, Value], Value]:
        """Make a band ready, and return how to read it by strip, row and step."""
        builder, operands, tall, band = self.builder, self.operands, self.tall, self.tiling.band

        def in_place(strip: Value, row: Value, step: Value) -> Value:
            outer = builder.clamp("outer", top + strip * self.strip + row, tall.extent, self.strip)
            return operands.element(
                tall, outer, builder.bind("depth", self.first + step, operands.depth)
            )

        if operands.is_packed(tall):
            return in_place
        if tall.runs_along_depth:
            lines = self._pack_lines(tall, top, band, band)
            return lambda strip, row, step: lines.load(builder, strip * self.strip + row, step)
        strips = self._scratch("strips", band // self.strip * self.room, self.strip)
        self._pack_across(tall, top, band // self.lanes, band, strips)
        return lambda strip, row, step: strips.load(builder, strip * self.room + step, row)

    # Multiplying

    def _wide(self, panel: Value, column: Value, step: Value) -> Value:
        builder, operands = self.builder, self.operands
        if self.run:
            return self.panels.load(builder, step, panel * self.panel + column)
        if not self.streams:
            return self.panels.load(builder, panel * self.room + step, column)
        # The last panel may read on into the next row, or into the buffer's margin.
        outer = builder.bind("outer", self.left + panel * self.panel + column, self.wide.extent)
        return operands.element(
            self.wide, outer, builder.bind("depth", self.first + step, operands.depth)
        )

    def _multiply(self, top: Value, rows: Value, sums: Place) -> None:
        """Add a slab's products to the sums of a band."""
        builder, tall, is_one = self.builder, self._pack_tall(top), self.tiling.band == self.strip
        with builder.loop(1 if is_one else rows.ceil_div(self.strip), "strip") as strip:
            with builder.loop(self.width.ceil_div(self.panel), "panel") as panel:
                corner = top + strip * self.strip, self.left + panel * self.panel
                if self.is_hot and self.tiling.is_upright:
                    self._prefetch_results(*corner)
                registers = Sums(builder, self.tiling.block, self.lanes, self.dtype)
                registers.add_products(
                    functools.partial(tall, strip),
                    functools.partial(self._wide, panel),
                    self.depth,
                    self.unroll,
                    self.operands.multiply_add,
                    functools.partial(
                        self._prefetch_wide if self.streams else self._prefetch_tall, *corner
                    ),
                )
                target = sums.moved(strip * self.strip, panel * self.panel)
                if self.has_slabs:
                    with builder.when(self.slab.differs(0)):
                        registers.add(target)
                registers.store(target)

    def _prefetch_results(self, top: Value, left: Value) -> None:
        builder, product = self.builder, self.product
        with builder.when(self.is_last), builder.loop(self.strip, "row") as row:
            at = (
                builder.bind("row", top + row, product.rows),
                builder.bind("left", left, product.columns),
            )
            for buffer in builder.outputs.values():
                for column in range(0, self.panel, _ELEMENTS_IN_A_LINE):
                    builder.prefetch(buffer, builder.index(product.position(*at)) + column)

    def _prefetch_wide(self, top: Value, left: Value, round_: Value) -> None:
        """Fetch the panel of the next slab. Each strip takes some of its lines of the cache."""
        lines = ceil_div(self.panel, _ELEMENTS_IN_A_LINE)
        count = ceil_div(lines, ceil_div(self.tall.extent, self.strip))
        for n in range(count if self.is_hot else 0):
            line = self.builder.min(top // self.strip * count + n, lines - 1)
            for step in range(self.unroll):
                depth = self.first + self.depth + round_ * self.unroll + step
                self.operands.prefetch(self.wide, left + line * _ELEMENTS_IN_A_LINE, depth)

    def _prefetch_tall(self, top: Value, left: Value, round_: Value) -> None:
        """Fetch a little of the next band in each round."""
        operands, tall, unroll = self.operands, self.tall, self.unroll
        row, step = (
            top + (self.strip if operands.is_packed(tall) else self.tiling.band),
            self.first + round_ * unroll,
        )
        if not self.is_hot or not operands.strides(tall):
            return
        if tall.runs_along_depth:
            count = ceil_div(unroll, 2)
            for n in range(count):
                operands.prefetch(tall, row + (round_ * count & 7) + n, step)
        else:
            for n in range(unroll):
                operands.prefetch(tall, row, step + n)

    def _finish(self, top: Value, rows: Value, sums: Place) -> None:
        """Run the epilogue on a band."""
        builder, product, tiling, lanes = self.builder, self.product, self.tiling, self.lanes
        left, width = self.left, tiling.width
        if not tiling.is_upright:
            turned = self._scratch("turned", tiling.width, tiling.band)
            with builder.loop(rows.ceil_div(lanes), "down") as down:
                with builder.loop(self.width.ceil_div(lanes), "across") as across:
                    corner = down * lanes, across * lanes
                    transpose(
                        builder,
                        sums.moved(*corner),
                        turned.moved(*corner[::-1]),
                        lanes,
                        self.is_hot,
                    )
            top, rows, left, width, sums = left, self.width, top, tiling.band, turned
        with builder.loop(rows, "row") as at:
            row = builder.bind("row", top + at, product.rows)
            for column in columns(builder, product.columns, lanes, left // lanes, width // lanes):
                product.provide(
                    functools.partial(sums.load, builder, at, builder.index(column) - left)
                )
                write(product.evaluator, product.outputs, product.position(row, column))
