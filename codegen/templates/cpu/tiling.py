"""Chooses how the cache-blocked product divides its result, by an estimate of the cycles."""

from __future__ import annotations

import math
from typing import NamedTuple

from lazyml.codegen.templates.cpu.lanes import processor_of
from lazyml.codegen.templates.cpu.operands import Operands
from lazyml.codegen.templates.cpu.panels import Block, best_block
from lazyml.codegen.templates.cpu.sweep import evenly
from lazyml.codegen.templates.matmul.product import Factor
from lazyml.ir.sizes import ceil_div

#: The most depth in a slab. Where it is the distance between lines in memory, which is often a
#: power of two, many lines would crowd into the same sets of the cache.
_SLAB, _STRIDED_SLAB = 384, 96
_THIN, _STREAMED_SLAB = 64, 32
#: The most bytes in a tile's panels, which must stay in the second cache, and in its sums.
_PANEL_BYTES, _SUM_BYTES = 3 << 17, 2 << 20
_WIDEST = 1024
#: A run of this many elements takes as long to start as to read.
_RUN = 64
#: The cycles to pack a vector, to transpose or gather one, and to start work on another core.
_PACKING, _TRANSPOSING, _GATHERING, _STARTING = 8, 8, 40, 4000
#: A core can be slow, or late. This share of a tile's time is what the others then wait.
_STRAGGLING = 0.05
#: The rows and columns of a generic kernel's tile.
_GENERIC_TILE = 96, 192


class Tiling(NamedTuple):
    cycles: float
    #: Whether the left operand is the tall one.
    is_upright: bool
    block: Block
    #: The rows of the tall operand that are packed and finished together.
    band: int
    #: The extent of a tile in the tall operand, and in the wide one.
    height: int
    width: int


def streams_right(operands: Operands) -> bool:
    """Whether the right operand is multiplied as it comes from memory, without packing.

    With few rows, reading it takes as long as the arithmetic, and the two should overlap.
    """
    product = operands.product
    is_thin = product.rows <= _THIN and not product.builder.generic
    return is_thin and operands.strides(product.right)[:1] == (1,)


def slab_depth(operands: Operands) -> int:
    """It decides the order of the sums, and so cannot depend on the tiling."""
    if streams_right(operands):
        return _STREAMED_SLAB
    return _SLAB if operands.product.left.runs_along_depth else _STRIDED_SLAB


def choose_tiling(operands: Operands) -> Tiling:
    left, right = operands.product.left, operands.product.right
    upright = _best_tiling(operands, left, right)
    if operands.builder.generic or streams_right(operands):
        return upright
    return min(upright, _best_tiling(operands, right, left))


def _packing(factor: Factor, count: int) -> float:
    """The cycles to pack a vector, of `count` lines at a time. Short runs of memory are slow."""
    return _PACKING * (1 if factor.runs_along_depth else 1 + _RUN / count)


def _best_tiling(operands: Operands, tall: Factor, wide: Factor) -> Tiling:
    builder, lanes, depth = operands.builder, operands.lanes, operands.depth
    processor, in_squares = processor_of(builder), not tall.is_left or not tall.runs_along_depth
    multiplying, block = best_block(builder, tall.extent, wide.extent, lanes, in_squares)
    band, panel = math.lcm(block.rows, lanes if in_squares else 1), block.vectors * lanes
    if not tall.runs_along_depth and not builder.generic:
        band = evenly(ceil_div(tall.extent, band), _RUN // band) * band
    # The cycles for each result, for each row of a tile, and for each of its columns.
    each = multiplying * depth / (tall.extent * wide.extent)
    each += 0 if tall.is_left else 2 * _TRANSPOSING / lanes
    of_tall = _packing(tall, band) / (2 if operands.is_packed(tall) else 1) * depth / lanes
    of_tall += _GATHERING * depth / lanes if operands.odd_run(tall) else 0

    def tiling(height: int, width: int) -> Tiling:
        rows, columns = min(height, tall.extent), min(width, wide.extent)
        tiles = operands.product.tiles(*((height, width) if tall.is_left else (width, height)))
        of_wide = (_packing(wide, width) + _TRANSPOSING * wide.runs_along_depth) * depth / lanes
        turns = ceil_div(tiles, processor.cores) + _STRAGGLING * (processor.cores > 1)
        cycles = turns * (rows * columns * each + rows * of_tall + columns * of_wide)
        return Tiling(cycles + _STARTING * (tiles > 1), tall.is_left, block, band, height, width)

    if builder.generic:
        return tiling(*_GENERIC_TILE)
    itemsize = processor.vector_bytes // lanes
    widest = min(_PANEL_BYTES // itemsize // min(depth, slab_depth(operands)), _WIDEST)
    return min(
        tiling(height, width)
        for width in _parts(wide.extent, panel, widest, processor.cores)
        for height in _parts(tall.extent, band, _SUM_BYTES // itemsize // width, processor.cores)
    )


def _parts(extent: int, unit: int, most: int, cores: int) -> set[int]:
    """Some lengths, of whole units and at most `most`, that cut an extent evenly."""
    units = ceil_div(extent, unit)
    fewest = ceil_div(units, max(most // unit, 1))
    counts = (*range(fewest, fewest + 8), *(fewest * cores * n // 4 for n in (1, 2, 4, 8, 16)))
    return {ceil_div(units, count) * unit for count in counts if count >= fewest}
