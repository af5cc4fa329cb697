"""Half-precision matmul on the matrix units, through tiles that a subgroup holds.

Operands pass through shared memory. Where the device can, they are copied there several steps
ahead, and never pass through registers. The workgroup tiles of `NV_cooperative_matrix2` would gain
nothing: NVIDIA's driver 580 makes the same loop of them, and the result could not reuse its memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.operations import Builtin
from lazyml.codegen.kernel_ir.program import AwaitCopies, CommitCopies, Placement
from lazyml.codegen.kernel_ir.types import Memory, Tile
from lazyml.codegen.storage import narrowed
from lazyml.codegen.templates.matmul import tile_epilogue
from lazyml.codegen.templates.matmul.block_lines import has_block_lines
from lazyml.codegen.templates.matmul.block_slabs import GROUP, BlockSlab
from lazyml.codegen.templates.matmul.early_reads import read_early
from lazyml.codegen.templates.matmul.product import Factor, Product, RowOrder
from lazyml.codegen.templates.matmul.slabs import PlainSlab, Slab
from lazyml.codegen.templates.matmul.sliding import PatchSlab, TapSlab, Windows
from lazyml.codegen.templates.matmul.subgroup_tiling import Tiling, shared_bytes, shared_sums
from lazyml.codegen.templates.matmul.tile_epilogue import SharedSums
from lazyml.ir import dtypes
from lazyml.ir.capabilities import MatrixUnit
from lazyml.ir.sizes import ceil_div

#: The fewest tiles of sums in a subgroup for which putting products off was measured to pay.
_MANY_SUMS = 12


def _launch(
    product: Product, tiling: Tiling, unit: MatrixUnit, threads: int
) -> tuple[tuple[Value, Value], Memory, tuple[Slab, Slab]]:
    """Launch the tiles. Returns this one's corner, its shared array, and the slabs in that."""
    windows = Windows.of(product) if tiling.taps > 1 else None
    if windows:
        product.order = RowOrder(tiling.band(unit), windows.width)
    corner = product.launch_tiles(tiling.rows, tiling.columns, threads)
    words = shared_bytes(product, tiling, unit) // 4
    shared = product.builder.shared("slabs", dtypes.uint32, words, lanes=4)

    def slab(factor: Factor, side: int, start: int) -> Slab:
        common = product, factor, corner[side], tiling.slabs(unit)[side], threads, shared, start
        if windows:
            return (TapSlab if side else PatchSlab)(*common, windows)
        has_groups = tiling.depth % GROUP == 0 and has_block_lines(product, factor, GROUP)
        return (BlockSlab if has_groups else PlainSlab)(*common)

    left = slab(product.left, 0, 0)
    return corner, shared, (left, slab(product.right, 1, tiling.buffers * left.runs))


class _Sums:
    """A subgroup's share of the result: `down` by `across` tiles of the matrix unit's size."""

    def __init__(self, slabs: tuple[Slab, Slab], tiling: Tiling, unit: MatrixUnit) -> None:
        builder = self.builder = slabs[0].builder
        self.slabs, self.tiling, self.unit, self.band = slabs, tiling, unit, tiling.band(unit)
        width = tiling.columns // tiling.subgroups_across
        self.down, self.across = tiling.rows // self.band, width // unit.columns
        subgroup, deep = builder.builtin(Builtin.SUBGROUP), tiling.subgroups_deep
        self.own_turn, subgroup = subgroup % deep, subgroup // deep
        self.own_row = (subgroup // tiling.subgroups_across * unit.rows).named("own_row")
        self.own_column = (subgroup % tiling.subgroups_across * width).named("own_column")
        zeros = Tile(dtypes.float32, unit.rows, unit.columns, "accumulator", "subgroup")
        self.tiles = builder.filled("sums", builder.tile_fill(zeros), self.down * self.across)

    def _lefts(self, copy: Operand, depth: Value) -> Memory:
        builder, slab, count = self.builder, self.slabs[0], self.down + self.tiling.taps - 1
        type = Tile(slab.product.dtype, self.unit.rows, self.unit.depth, "left", "subgroup")
        lefts = builder.local("left", type, count)
        with builder.loop(count, "row", unroll=True) as row:
            builder.store(lefts, row, slab.read(type, copy, self.own_row + row * self.band, depth))
        return lefts

    def _right(self, copy: Operand, column: Operand, depth: Value) -> Value:
        slab, unit = self.slabs[1], self.unit
        type = Tile(slab.product.dtype, unit.depth, unit.columns, "right", "subgroup")
        return slab.read(type, copy, self.own_column + column * unit.columns, depth)

    def _add(self, lefts: Memory, tap: Operand, column: Operand, right: Value) -> None:
        builder = self.builder
        with builder.loop(self.down, "row", unroll=True) as row:
            slot, left = row * self.across + column, builder.load(lefts, row + tap)
            total = builder.tile_product(left, right, builder.load(self.tiles, slot))
            builder.store(self.tiles, slot, total)

    def multiply(self, copy: Operand, length: int) -> None:
        """Add the products of the first `length` of a step's depth."""
        builder, taps, deep = self.builder, self.tiling.taps, self.tiling.subgroups_deep
        steps = ceil_div(length, taps * deep * self.unit.depth)
        with builder.loop(steps, "depth", unroll=True) as step:
            depth = (step * deep + self.own_turn) * self.unit.depth
            lefts = self._lefts(copy, depth)
            with (
                builder.loop(taps, "tap", unroll=True) as tap,
                builder.loop(self.across, "column", unroll=True) as column,
            ):
                right = self._right(copy, column, depth + tap * (self.tiling.depth // taps))
                self._add(lefts, tap, column, right)

    def start_step(self, copy: Operand) -> list[Callable[[], None]]:
        """Make all of a step's reads. Returns the products that are left, for the caller to make.

        They keep the matrix units busy while the slabs are replaced. Their tiles need registers,
        for which a lean budget, or a slab that decodes or finds patches, has no room.
        """
        builder, tiling = self.builder, self.tiling
        if (
            builder.capabilities.registers is not None
            or (tiling.buffers, tiling.subgroups_deep) != (1, 1)
            or self.down * self.across < _MANY_SUMS
            or not all(slab.is_strided for slab in self.slabs)
        ):
            self.multiply(copy, tiling.depth)
            return []
        self.multiply(copy, last := tiling.depth - self.unit.depth)
        lefts, columns = self._lefts(copy, depth := builder.coerce(last)), range(self.across)
        return [partial(self._add, lefts, 0, n, self._right(copy, n, depth)) for n in columns]

    def spill(self, shared: Memory, part: SharedSums, number: int) -> None:
        """Write one part of the result's rows to shared memory."""
        builder, count = self.builder, part.rows // self.band
        with (
            builder.loop(count, "row", unroll=True) as row,
            builder.loop(self.across, "column", unroll=True) as column,
        ):
            total = builder.load(self.tiles, (number * count + row) * self.across + column)
            line = self.own_turn * part.rows + self.own_row + row * self.band
            offset = line * part.pitch + self.own_column + column * self.unit.columns
            total = total if part.dtype is dtypes.float32 else narrowed(total, part.dtype)
            builder.tile_store(shared, Placement(offset, builder.coerce(part.pitch)), total)


def build(product: Product, tiling: Tiling) -> None:
    builder, limits = product.builder, product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    assert unit is not None
    threads = tiling.subgroups * limits.subgroup_size
    corner, shared, slabs = _launch(product, tiling, unit, threads)
    sums = _Sums(slabs, tiling, unit)
    last = _copy_ahead(sums) if tiling.asynchronous else _fetch_ahead(sums)
    early = read_early(product, corner, (tiling.rows, tiling.columns), threads)
    sums.multiply(last, tiling.depth if builder.generic else (product.depth - 1) % tiling.depth + 1)

    part = shared_sums(product, tiling, unit)
    parts, arrived = tiling.rows // part.rows, builder.zero_after(early)
    with builder.loop(parts, "part") as number:
        builder.barrier()
        for which in range(parts):  # registers cannot be indexed by a loop's counter
            with builder.when(number.equals(which) if parts > 1 else None):
                sums.spill(shared, part, which)
        builder.barrier()
        first_row = corner[0] + number * (part.rows // product.order.band) + arrived
        period = product.order.period(tiling.rows)
        with builder.when(builder.below(first_row, product.rows, period) if parts > 1 else None):
            tile_epilogue.finish(product, part, shared, (first_row, corner[1]), threads)


def _fetch_ahead(sums: _Sums) -> Value:
    """The main loop, in which the next step's slabs wait in registers during this step.

    It leaves the last step to the caller, and returns that step's buffer. So it has no branch and
    carries nothing but the sums. NVIDIA's driver would otherwise copy every fetched register.
    """
    builder, slabs, tiling = sums.builder, sums.slabs, sums.tiling
    steps = ceil_div(slabs[0].product.depth, tiling.depth)
    for slab in slabs:
        slab.fetch(0)
    for slab in slabs:
        slab.stage(0)
    builder.barrier()
    last = builder.size(steps - 1)
    with builder.loop(last, "step", at_most=steps) as step:
        for slab in slabs:
            slab.fetch((step + 1) * tiling.depth)
        later = sums.start_step(step % tiling.buffers)
        if tiling.buffers == 1:
            builder.barrier()
        for slab in slabs:
            slab.stage((step + 1) % tiling.buffers)
        for add in later[: len(later) // 2]:
            add()
        builder.barrier()
        for add in later[len(later) // 2 :]:
            add()
    return last % tiling.buffers


def _copy_ahead(sums: _Sums) -> Value:
    """The main loop with asynchronous copies: one buffer is multiplied while the others fill."""
    builder, slabs, tiling = sums.builder, sums.slabs, sums.tiling
    steps = ceil_div(slabs[0].product.depth, tiling.depth)
    count, ahead = builder.size(steps), tiling.buffers - 1

    def start(step: Value) -> None:
        with builder.when(step < count):
            for slab in slabs:
                assert isinstance(slab, PlainSlab)
                slab.copy(step * tiling.depth, step % tiling.buffers)
        builder.emit(CommitCopies())  # even if it is empty, so that batches can be counted

    with builder.loop(ahead, "step") as step:
        start(step)
    with builder.loop(count - 1, "step", at_most=steps) as step:
        builder.emit(AwaitCopies(ahead - 1))
        builder.barrier()
        start(step + ahead)
        sums.multiply(step % tiling.buffers, tiling.depth)
    builder.emit(AwaitCopies(0))
    builder.barrier()
    return (count - 1) % tiling.buffers
