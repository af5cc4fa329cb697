"""Half-precision matmul on the matrix units, through tiles that a subgroup holds.

Operands pass through shared memory. Where the device can, they are copied there several steps
ahead, and never pass through registers. The workgroup tiles of `NV_cooperative_matrix2` would gain
nothing: NVIDIA's driver 580 makes the same loop of them, and the result could not reuse its memory.
"""

from __future__ import annotations

from collections.abc import Callable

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
from lazyml.ir import dtypes
from lazyml.ir.capabilities import MatrixUnit
from lazyml.ir.sizes import ceil_div


def _launch(
    product: Product, tiling: Tiling, unit: MatrixUnit, threads: int
) -> tuple[tuple[Value, Value], Memory, Slab, Slab]:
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
    return corner, shared, left, slab(product.right, 1, tiling.buffers * left.runs)


def build(product: Product, tiling: Tiling) -> None:
    builder, limits = product.builder, product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    assert unit is not None
    threads, band, taps = tiling.subgroups * limits.subgroup_size, tiling.band(unit), tiling.taps
    corner, shared, left, right = _launch(product, tiling, unit, threads)

    down, across = tiling.rows // band, tiling.columns // tiling.subgroups_across // unit.columns
    subgroup, deep = builder.builtin(Builtin.SUBGROUP), tiling.subgroups_deep
    own_turn, subgroup = subgroup % deep, subgroup // deep
    own_row = (subgroup // tiling.subgroups_across * unit.rows).named("own_row")
    own_column = (subgroup % tiling.subgroups_across * (across * unit.columns)).named("own_column")
    left_type = Tile(product.dtype, unit.rows, unit.depth, "left", "subgroup")
    right_type = Tile(product.dtype, unit.depth, unit.columns, "right", "subgroup")
    sum_type = Tile(dtypes.float32, unit.rows, unit.columns, "accumulator", "subgroup")
    sums = builder.filled("sums", builder.tile_fill(sum_type), down * across)

    def multiply(copy: Operand, length: int) -> None:
        with builder.loop(ceil_div(length, taps * deep * unit.depth), "depth", unroll=True) as step:
            depth = (step * deep + own_turn) * unit.depth
            lefts = builder.local("left", left_type, down + taps - 1)
            with builder.loop(down + taps - 1, "row", unroll=True) as row:
                builder.store(lefts, row, left.read(left_type, copy, own_row + row * band, depth))
            with (
                builder.loop(taps, "tap", unroll=True) as tap,
                builder.loop(across, "column", unroll=True) as column,
            ):
                line, start = own_column + column * unit.columns, depth + tap * left.tile[1]
                tile = right.read(right_type, copy, line, start)
                with builder.loop(down, "row", unroll=True) as row:
                    slot = row * across + column
                    total = builder.tile_product(
                        builder.load(lefts, row + tap), tile, builder.load(sums, slot)
                    )
                    builder.store(sums, slot, total)

    main_loop = _copy_ahead if tiling.asynchronous else _fetch_ahead
    last = main_loop((left, right), tiling, lambda copy: multiply(copy, tiling.depth))
    early = read_early(product, corner, (tiling.rows, tiling.columns), threads)
    multiply(last, tiling.depth if builder.generic else (product.depth - 1) % tiling.depth + 1)

    part = shared_sums(product, tiling, unit)

    def spill(first: int) -> None:
        with (
            builder.loop(part.rows // band, "row", unroll=True) as row,
            builder.loop(across, "column", unroll=True) as column,
        ):
            total = builder.load(sums, (first + row) * across + column)
            line = own_turn * part.rows + own_row + row * band
            offset = line * part.pitch + own_column + column * unit.columns
            total = total if part.dtype is dtypes.float32 else narrowed(total, part.dtype)
            builder.tile_store(shared, Placement(offset, builder.coerce(part.pitch)), total)

    parts, arrived = tiling.rows // part.rows, builder.zero_after(early)
    with builder.loop(parts, "part") as number:
        builder.barrier()
        for which in range(parts):  # registers cannot be indexed by a loop's counter
            with builder.when(number.equals(which) if parts > 1 else None):
                spill(which * part.rows // band)
        builder.barrier()
        first_row = corner[0] + number * (part.rows // product.order.band) + arrived
        period = product.order.period(tiling.rows)
        with builder.when(builder.below(first_row, product.rows, period) if parts > 1 else None):
            tile_epilogue.finish(product, part, shared, (first_row, corner[1]), threads)


def _fetch_ahead(
    slabs: tuple[Slab, Slab], tiling: Tiling, multiply: Callable[[Operand], None]
) -> Value:
    """The main loop, in which the next step's slabs wait in registers during this step.

    It leaves the last step to the caller, and returns that step's buffer. So it has no branch and
    carries nothing but the sums. NVIDIA's driver would otherwise copy every fetched register.
    """
    builder, steps = slabs[0].builder, ceil_div(slabs[0].product.depth, tiling.depth)
    for slab in slabs:
        slab.fetch(0)
    for slab in slabs:
        slab.stage(0)
    builder.barrier()
    last = builder.size(steps - 1)
    with builder.loop(last, "step", at_most=steps) as step:
        for slab in slabs:
            slab.fetch((step + 1) * tiling.depth)
        multiply(step % tiling.buffers)
        if tiling.buffers == 1:
            builder.barrier()
        for slab in slabs:
            slab.stage((step + 1) % tiling.buffers)
        builder.barrier()
    return last % tiling.buffers


def _copy_ahead(
    slabs: tuple[Slab, Slab], tiling: Tiling, multiply: Callable[[Operand], None]
) -> Value:
    """The main loop with asynchronous copies: one buffer is multiplied while the others fill."""
    builder, steps = slabs[0].builder, ceil_div(slabs[0].product.depth, tiling.depth)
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
        multiply(step % tiling.buffers)
    builder.emit(AwaitCopies(0))
    builder.barrier()
    return (count - 1) % tiling.buffers
