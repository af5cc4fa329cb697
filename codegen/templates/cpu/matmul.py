"""The cache-blocked product, which convolutions use too.

A workgroup computes a tile of the result. For each *slab* of the depth it packs its part of the
wide operand into panels, which stay in the second cache. It then goes down the tall operand in
*bands* of rows, which stay in the first, and finishes each band's results with the last slab.

Packing goes through the evaluator, so it applies views and casts, and decodes quantised weights.
Either operand can be the wide one. With few rows on the left, that spares transposing the weights.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lazyml.codegen.evaluate import static_address
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.codegen.templates.cpu import matrix_vector
from lazyml.codegen.templates.cpu.lanes import lanes_of, processor_of, zero_unless
from lazyml.codegen.templates.cpu.operands import any_element, copy_line, slabs_of
from lazyml.codegen.templates.cpu.panels import Block, Place, Sums, best_block, transpose
from lazyml.codegen.templates.cpu.pointwise import write
from lazyml.codegen.templates.cpu.sweep import columns, share
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.ir.sizes import ceil_div, round_up
from lazyml.schedule.vector_products import MAX_VECTOR_ROWS

#: The most depth in a slab, and the most bytes in a tile's panels and in its sums.
_SLAB = 384
_PANEL_BYTES, _SUM_BYTES = 3 << 17, 2 << 20
#: The cycles to pack a vector, to transpose one, and to start a workgroup on another core.
_PACKING, _TRANSPOSING, _STARTING = 8, 6, 4000
#: A product of this many cycles is worth transposing with shuffles.
_HOT = 1 << 16
#: The rows and columns of a generic kernel's tile.
_GENERIC_TILE = 96, 192


def matmul(builder: KernelBuilder) -> None:
    product = Product(builder, builder.kernel.outputs)
    if min(product.rows, product.columns) <= MAX_VECTOR_ROWS:
        matrix_vector.matrix_vector(product)
    else:
        sides = product.left, product.right
        _Tile(product, min(_plan(product, *sides), _plan(product, *sides[::-1]))).build()


class _Tiling(NamedTuple):
    cycles: float
    #: Whether the left operand is the tall one.
    is_upright: bool
    block: Block
    band: int
    #: The extent of a tile in the tall operand, and in the wide one.
    height: int
    width: int


def _is_read_in_place(product: Product, tall: Factor) -> bool:
    """Whether its rows lie in memory just as packing would leave them."""
    address = static_address(tall.node, any_element(product, tall))
    return (
        address is not None
        and not address.conditions
        and address.position.stride("depth") in (0, 1)
        and address.buffer.dtype is register_dtype(product.dtype)
    )


def _plan(product: Product, tall: Factor, wide: Factor) -> _Tiling:
    """The tiling that should finish first, with these roles."""
    builder, lanes = product.builder, lanes_of(product.builder, product.dtype)
    depth, cores = product.depth, processor_of(builder).cores
    multiplying, block = best_block(builder, tall.extent, wide.extent, lanes)
    in_squares = not tall.is_left or not tall.runs_along_depth
    band, panel = math.lcm(block.rows, lanes if in_squares else 1), block.vectors * lanes
    each = (
        multiplying * depth / (tall.extent * wide.extent)
        + _TRANSPOSING * (not tall.is_left) / lanes
    )
    of_tall = _PACKING / (4 if _is_read_in_place(product, tall) else 1) * depth / lanes
    of_wide = (_PACKING + _TRANSPOSING * wide.runs_along_depth) * depth / lanes

    def tiling(height: int, width: int) -> _Tiling:
        down, across = ceil_div(tall.extent, height), ceil_div(wide.extent, width)
        rows, columns = min(height, tall.extent), min(width, wide.extent)
        cycles = rows * columns * each + rows * of_tall + columns * of_wide
        tiles = product.batches * down * across
        # A core can be slow, or late. Small tiles let the others take over its share.
        cycles *= ceil_div(tiles, cores) + 0.1 * (cores > 1)
        return _Tiling(cycles + _STARTING * (tiles > 1), tall.is_left, block, band, height, width)

    if builder.generic:
        return tiling(*_GENERIC_TILE)._replace(cycles=not tall.is_left)
    itemsize = processor_of(builder).vector_bytes // lanes
    widest = min(_PANEL_BYTES // itemsize // min(depth, _SLAB), 1024)
    return min(
        tiling(height, width)
        for width in _parts(wide.extent, panel, widest, cores)
        for height in _parts(tall.extent, band, _SUM_BYTES // itemsize // width, cores)
    )


def _parts(extent: int, unit: int, most: int, cores: int) -> set[int]:
    """Some lengths, of whole units and at most `most`, that cut an extent evenly."""
    units = ceil_div(extent, unit)
    fewest = ceil_div(units, max(most // unit, 1))
    counts = (*range(fewest, fewest + 8), *(fewest * cores * n // 4 for n in (1, 2, 4, 8, 16)))
    return {ceil_div(units, count) * unit for count in counts if count >= fewest}


class _Tile:
    def __init__(self, product: Product, tiling: _Tiling) -> None:
        self.product, self.builder, self.tiling = product, product.builder, tiling
        builder, sides = product.builder, (product.left, product.right)
        self.tall, self.wide = tall, wide = sides if tiling.is_upright else sides[::-1]
        self.lanes, self.dtype = lanes_of(builder, product.dtype), register_dtype(product.dtype)
        self.panel = tiling.block.vectors * self.lanes
        self.slabs = slabs_of(product, sides, self.lanes, _SLAB)
        #: Room for a slab. An odd number of vectors spreads rows over the sets of the cache.
        self.room = (
            round_up(_SLAB if builder.generic else self.slabs.longest, self.lanes) | self.lanes
        )
        self.is_hot = not builder.generic and product.node.size * product.depth >= _HOT * 32
        self.in_place = _is_read_in_place(product, tall)

        down, across = ceil_div(tall.extent, tiling.height), ceil_div(wide.extent, tiling.width)
        tile, count = product.launch(down * across, self.lanes), builder.size(across)
        self.top = (tile // count * tiling.height).named("top")
        self.left = (tile % count * tiling.width).named("left")
        self.height = share(builder, self.top, tiling.height, tall.extent).named("height")
        self.width = share(builder, self.left, tiling.width, wide.extent).named("width")
        self.panels = builder.shared("panels", self.dtype, self.room * tiling.width)

    def _scratch(self, name: str, rows: int, stride: int) -> Place:
        return Place(self.builder.shared(name, self.dtype, rows * stride), 0, stride)

    def _panel(self, number: Operand) -> Place:
        return Place(self.panels, number * (self.room * self.panel), self.panel)

    def build(self) -> None:
        builder, tiling = self.builder, self.tiling
        has_slabs = builder.generic or self.slabs.pieces > 1
        sums = self._scratch("sums", tiling.height if has_slabs else tiling.band, tiling.width)
        slabs = builder.size(self.slabs.pieces)
        with builder.loop(slabs, "slab") as self.slab:
            self.first, self.depth = self.slabs.range(self.slab)
            self._pack_wide()
            with builder.loop(self.height.ceil_div(tiling.band), "band") as band:
                top = self.top + band * tiling.band
                rows = share(builder, top, tiling.band, self.tall.extent)
                sums = sums.moved(band * tiling.band, 0) if has_slabs else sums
                self._multiply(top, rows, sums, has_slabs)
                with builder.when(slabs.equals(self.slab + 1) if has_slabs else None):
                    self._finish(top, rows, sums)

    def _pack_lines(self, factor: Factor, first: Value, count: int, step: int) -> Place:
        """Pack `count` rows or columns that run along the depth. Past the last, it is repeated."""
        builder, lines = self.builder, self._scratch("lines", count, self.room)
        with builder.loop(count, "line") as line:
            outer = builder.clamp("outer", first + line, factor.extent, step)
            copy_line(self.product, factor, outer, self.slabs, self.slab, lines.moved(line, 0))
        return lines

    def _pack_across(
        self, factor: Factor, first: Value, count: Operand, step: int, target: Place
    ) -> None:
        """Pack `count` panels, of `target.stride` rows or columns that are neighbours in memory."""
        builder, product, lanes, extent = self.builder, self.product, self.lanes, factor.extent
        with builder.loop(self.depth, "depth") as at:
            depth = builder.bind("depth", self.first + at, product.depth)
            with builder.loop(count, "panel") as panel:
                with builder.loop(target.stride // lanes, "vector") as part:
                    vector = first // lanes + panel * (target.stride // lanes) + part
                    inside = builder.below(vector * lanes + builder.thread, extent, step)

                    def element() -> Value:
                        if builder.ragged(extent, lanes):
                            outer = builder.bind("outer", vector * lanes + builder.thread, extent)
                        else:
                            outer = builder.bind("vector", vector, extent // lanes) * lanes
                            outer += builder.bind("lane", builder.thread, lanes)
                        return product.evaluator.value(
                            factor.node, factor.at(product.batch, outer, depth)
                        )

                    where = target.index(panel * self.room + at, part * lanes + builder.thread)
                    builder.store(
                        target.memory, where, zero_unless(builder, inside, element, self.dtype)
                    )

    def _pack_wide(self) -> None:
        builder, lanes, vectors = self.builder, self.lanes, self.tiling.block.vectors
        panels = self.width.ceil_div(self.panel)
        if not self.wide.runs_along_depth:
            self._pack_across(self.wide, self.left, panels, self.panel, self._panel(0))
            return
        with builder.loop(panels * vectors, "vector") as vector:
            lines = self._pack_lines(self.wide, self.left + vector * lanes, lanes, self.panel)
            target = self._panel(vector // vectors).moved(0, vector % vectors * lanes)
            with builder.loop(self.depth.ceil_div(lanes), "square") as square:
                source = lines.moved(0, square * lanes)
                transpose(builder, source, target.moved(square * lanes, 0), lanes, self.is_hot)

    def _multiply(self, top: Value, rows: Value, sums: Place, has_slabs: bool) -> None:
        """Add a slab's products to the sums of a band."""
        builder, product, tall = self.builder, self.product, self.tall
        block, band = self.tiling.block, self.tiling.band
        if self.in_place:
            packed = None
        elif tall.runs_along_depth:
            packed = self._pack_lines(tall, top, band, band)
        else:
            packed = self._scratch("band", self.room, band)
            self._pack_across(tall, top, 1, band, packed)

        def element(row: Value, step: Value) -> Value:
            row = strip * block.rows + row
            if packed:
                at = packed.index(row, step) if tall.runs_along_depth else packed.index(step, row)
                return builder.load(packed.memory, at)
            outer = builder.clamp("outer", top + row, tall.extent, block.rows)
            depth = builder.bind("depth", self.first + step, product.depth)
            return product.evaluator.value(tall.node, tall.at(product.batch, outer, depth))

        with builder.loop(1 if band == block.rows else rows.ceil_div(block.rows), "strip") as strip:
            with builder.loop(self.width.ceil_div(self.panel), "panel") as panel:
                registers = Sums(builder, block, self.lanes, self.dtype)
                registers.add_products(element, self._panel(panel), self.depth)
                target = sums.moved(strip * block.rows, panel * self.panel)
                if has_slabs:
                    with builder.when(self.slab.differs(0)):
                        registers.add(target)
                registers.store(target)

    def _finish(self, top: Value, rows: Value, sums: Place) -> None:
        """Run the epilogue on a band."""
        builder, product, tiling, lanes = self.builder, self.product, self.tiling, self.lanes
        left, width = self.left, tiling.width
        if not tiling.is_upright:
            turned = self._scratch("turned", tiling.width, tiling.band)
            with builder.loop(rows.ceil_div(lanes), "down") as down:
                with builder.loop(self.width.ceil_div(lanes), "across") as across:
                    source = sums.moved(down * lanes, across * lanes)
                    transpose(
                        builder,
                        source,
                        turned.moved(across * lanes, down * lanes),
                        lanes,
                        self.is_hot,
                    )
            top, rows, left, width, sums = left, self.width, top, tiling.band, turned
        with builder.loop(rows, "row") as at:
            row = builder.bind("row", top + at, product.rows)
            for column in columns(builder, product.columns, lanes, left // lanes, width // lanes):
                total = builder.load(sums.memory, sums.index(at, builder.index(column) - left))
                product.provide(lambda total=total: total)  # type: ignore[misc]
                write(product.evaluator, product.outputs, product.position(row, column))
