"""Half-precision matmul on the matrix units, through tiles that a subgroup holds.

Operands pass through shared memory. Where the device can, they are copied there several steps
ahead, and never pass through registers. The workgroup tiles of `NV_cooperative_matrix2` would gain
nothing: NVIDIA's driver 580 makes the same loop of them, and the result could not reuse its memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.operations import Builtin
from lazyml.codegen.kernel_ir.program import AwaitCopies, CommitCopies, Placement
from lazyml.codegen.kernel_ir.types import Tile
from lazyml.codegen.storage import narrowed
from lazyml.codegen.templates.matmul import tile_epilogue
from lazyml.codegen.templates.matmul.block_lines import has_block_lines
from lazyml.codegen.templates.matmul.block_slabs import GROUP, BlockSlab
from lazyml.codegen.templates.matmul.early_reads import read_early
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.codegen.templates.matmul.slabs import PlainSlab, Slab, SlabShape, whole_width
from lazyml.codegen.templates.matmul.tile_epilogue import SharedSums
from lazyml.codegen.templates.vectors import RUN
from lazyml.ir import dtypes
from lazyml.ir.capabilities import MatrixUnit
from lazyml.ir.sizes import ceil_div
from lazyml.schedule.node_kinds import quantized_source


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    subgroups_down: int
    subgroups_across: int
    #: Copies of each slab. With two, a step needs one barrier and not two.
    buffers: int = 2
    asynchronous: bool = False
    #: Subgroups that take turns along the depth. They give a small tile more loads in flight.
    subgroups_deep: int = 1

    @property
    def subgroups(self) -> int:
        return self.subgroups_down * self.subgroups_across * self.subgroups_deep


#: With about the rate of each on a full NVIDIA H200.
TILINGS = {
    Tiling(128, 128, 64, 2, 2, asynchronous=True): 1.25,
    Tiling(128, 128, 64, 2, 2, buffers=1): 1.0,
    Tiling(96, 128, 64, 2, 2, buffers=1): 0.88,
    Tiling(128, 96, 64, 2, 2, buffers=1): 0.86,
    Tiling(128, 128, 32, 2, 2, buffers=1): 0.85,
    Tiling(192, 64, 64, 4, 1, buffers=1): 0.84,
    Tiling(64, 192, 64, 1, 4, buffers=1): 0.82,
    Tiling(64, 128, 64, 2, 2, buffers=1): 0.77,
    Tiling(128, 64, 64, 2, 2, buffers=1): 0.77,
    Tiling(64, 64, 64, 2, 2): 0.6,
    Tiling(32, 32, 64, 2, 2): 0.3,
    Tiling(32, 32, 32, 2, 2, buffers=1): 0.2,
}
#: For products with no more rows than these have. Their time goes into moving the right operand.
_THIN = {
    Tiling(32, 128, 128, 1, 8, buffers=1): 0.47,
    Tiling(16, 64, 128, 1, 4, buffers=1): 0.29,
}
#: The same for a right operand that needs no decoding.
_THIN_PLAIN = {
    Tiling(32, 32, 128, 1, 1, buffers=1, subgroups_deep=4): 0.55,
    Tiling(16, 32, 256, 1, 1, buffers=1, subgroups_deep=4): 0.35,
}
_THIN_DEPTH = 512
#: For a quantised right operand, each element of which is decoded once for all the rows.
_TALL = {Tiling(256, 64, 64, 4, 1, buffers=1): 1.06}
#: Fewer sums for each thread, for smaller register budgets. The rates only rank them.
_LEAN = {
    Tiling(128, 128, 64, 2, 4, buffers=1): 0.8,
    Tiling(128, 128, 16, 8, 4): 0.55,
    Tiling(128, 64, 32, 8, 4): 0.45,
    Tiling(64, 64, 32, 4, 4): 0.35,
}
#: The registers for operands' tiles, for their addresses, and for the sums that Intel's compiler
#: copies.
_BESIDE_SUMS = 88
#: A tile that is alone on its compute unit waits for memory at each step, so it takes deeper ones.
_DEEPER = {
    Tiling(64, 64, 64, 2, 2): Tiling(64, 64, 128, 2, 2, buffers=1),
    Tiling(32, 32, 64, 2, 2): Tiling(32, 32, 256, 2, 2, buffers=1),
}
#: For a product that is over in a few waits for memory, with the most tiles for each compute unit.
_BRIEF = {
    Tiling(16, 16, 512, 1, 1, buffers=1, subgroups_deep=4): 1,
    Tiling(32, 32, 256, 1, 1, buffers=1, subgroups_deep=4): 3,
}
_OTHER_TILINGS = [
    Tiling(128, 256, 64, 2, 4, buffers=3, asynchronous=True),
    Tiling(128, 128, 32, 2, 2, buffers=4, asynchronous=True),
    Tiling(128, 128, 64, 2, 2, buffers=3, asynchronous=True),
    Tiling(64, 64, 64, 2, 2, buffers=4, asynchronous=True),
    Tiling(128, 128, 64, 2, 4, buffers=1),
    Tiling(128, 128, 32, 2, 2),
    Tiling(128, 256, 32, 2, 4, buffers=1),
    Tiling(256, 64, 32, 4, 1, buffers=1),
    Tiling(64, 256, 32, 1, 4, buffers=1),
    Tiling(64, 128, 32, 2, 2),
]


def _slab_bytes(product: Product, tiling: Tiling) -> int:
    left = SlabShape.of(product.left, tiling.rows, tiling.depth)
    right = SlabShape.of(product.right, tiling.columns, tiling.depth)
    return 16 * tiling.buffers * (left.runs + right.runs)


def _sums(product: Product, tiling: Tiling, unit: MatrixUnit) -> SharedSums:
    """The part of the result that the epilogue takes at a time, through shared memory.

    It has as many rows as fit where the slabs were, and at least a unit's for each subgroup.
    """
    if tiling.subgroups_deep > 1:
        return SharedSums(dtypes.float32, tiling.rows, tiling.columns, tiling.subgroups_deep)
    narrows = product.builder.capabilities.tile_functions
    whole = SharedSums(
        product.node.dtype if narrows else dtypes.float32, tiling.rows, tiling.columns
    )
    least, room = tiling.subgroups_down * unit.rows, _slab_bytes(product, tiling)
    choices = [whole._replace(rows=n) for n in range(tiling.rows, 0, -least) if not tiling.rows % n]
    return next((sums for sums in choices if sums.nbytes <= room), choices[-1])


def _shared_bytes(product: Product, tiling: Tiling, unit: MatrixUnit) -> int:
    return max(_slab_bytes(product, tiling), _sums(product, tiling, unit).nbytes)


def choose(product: Product, units: tuple[int, int] | None) -> Tiling | None:
    """The fastest tiling, or one of that many `units` down and across. None if none can run."""
    limits = product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    if unit is None:
        return None
    if units is not None:
        return Tiling(units[0] * unit.rows, units[1] * unit.columns, unit.depth, 2, 2)
    fits = _fit_test(product)
    fitting = {tiling: rate for tiling, rate in _rates(product).items() if fits(tiling)}
    if not fitting:
        return None
    for tiling, most in () if quantized_source(product.right.node) else _BRIEF.items():
        are_few = product.tiles(tiling.rows, tiling.columns) <= most * limits.compute_units
        if are_few and product.rows >= tiling.rows and product.depth >= 2 * tiling.depth:
            if fits(tiling):
                return tiling
    tiling = product.fastest(fitting)
    deeper = _DEEPER.get(tiling, tiling)
    alone = product.tiles(tiling.rows, tiling.columns) <= limits.compute_units
    pays = alone and product.depth >= 3 * deeper.depth and fits(deeper)
    return deeper if pays else tiling


def variants(product: Product) -> list[Tiling]:
    if product.builder.capabilities.matrix_unit(product.dtype) is None:
        return []
    tilings = (*_rates(product), *_DEEPER.values(), *_BRIEF, *_OTHER_TILINGS)
    return list(filter(_fit_test(product), tilings))


def _rates(product: Product) -> dict[Tiling, float]:
    rates, thin = TILINGS, _THIN
    if quantized_source(product.right.node):
        rates = rates | _TALL
    elif product.depth >= _THIN_DEPTH:
        thin = thin | _THIN_PLAIN
    rates = rates | {tiling: rate for tiling, rate in thin.items() if product.rows <= tiling.rows}
    return rates if product.builder.capabilities.registers is None else rates | _LEAN


def _fit_test(product: Product) -> Callable[[Tiling], bool]:
    """Finding out whether the operands load in whole runs is slow, so it is done once for all."""
    whole = [whole_width(product, factor) == RUN for factor in (product.left, product.right)]
    return lambda tiling: _fits(product, tiling, whole)


def _fits(product: Product, tiling: Tiling, whole: list[bool]) -> bool:
    limits = product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    threads = tiling.subgroups * limits.subgroup_size
    return (
        unit is not None
        and threads <= limits.max_workgroup_size
        and _is_held(product, tiling, threads, whole)
        and _shared_bytes(product, tiling, unit) <= limits.max_shared_bytes
        and (not tiling.asynchronous or (limits.asynchronous_copies and all(whole)))
    )


def _is_held(product: Product, tiling: Tiling, threads: int, whole: list[bool]) -> bool:
    """Whether a thread has registers for its sums, and for its share of the next slabs."""
    limits, words = (
        product.builder.capabilities,
        tiling.rows * tiling.columns * tiling.subgroups_deep,
    )
    if limits.registers is None:
        return words <= 128 * threads
    for extent, is_whole in zip(tiling[:2], whole, strict=True):
        # Halves wait in pairs, unless they are decoded or gathered.
        words += extent * tiling.depth // (2 if is_whole else 1)
    return limits.holds(words // threads + _BESIDE_SUMS, threads)


def build(product: Product, tiling: Tiling) -> None:
    builder, limits = product.builder, product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    assert unit is not None
    threads = tiling.subgroups * limits.subgroup_size
    corner = product.launch_tiles(tiling.rows, tiling.columns, threads)
    words = _shared_bytes(product, tiling, unit) // 4
    shared = builder.shared("slabs", dtypes.uint32, words, lanes=4)

    def slab(factor: Factor, side: int, start: int) -> Slab:
        has_groups = tiling.depth % GROUP == 0 and has_block_lines(product, factor, GROUP)
        tile, kind = (tiling[side], tiling.depth), BlockSlab if has_groups else PlainSlab
        return kind(product, factor, corner[side], tile, threads, shared, start)

    left = slab(product.left, 0, 0)
    right = slab(product.right, 1, tiling.buffers * left.runs)

    down = tiling.rows // tiling.subgroups_down // unit.rows
    across = tiling.columns // tiling.subgroups_across // unit.columns
    subgroup, deep = builder.builtin(Builtin.SUBGROUP), tiling.subgroups_deep
    own_turn, subgroup = subgroup % deep, subgroup // deep
    # Subgroups take turns down the rows, so each has a share of any band of them.
    band = tiling.subgroups_down * unit.rows
    own_row = (subgroup // tiling.subgroups_across * unit.rows).named("own_row")
    own_column = (subgroup % tiling.subgroups_across * (across * unit.columns)).named("own_column")
    left_type = Tile(product.dtype, unit.rows, unit.depth, "left", "subgroup")
    right_type = Tile(product.dtype, unit.depth, unit.columns, "right", "subgroup")
    sum_type = Tile(dtypes.float32, unit.rows, unit.columns, "accumulator", "subgroup")
    sums = builder.filled("sums", builder.tile_fill(sum_type), down * across)

    def multiply(copy: Operand, length: int) -> None:
        with builder.loop(ceil_div(length, deep * unit.depth), "depth", unroll=True) as step:
            depth = (step * deep + own_turn) * unit.depth
            lefts = builder.local("left", left_type, down)
            with builder.loop(down, "row", unroll=True) as row:
                builder.store(lefts, row, left.read(left_type, copy, own_row + row * band, depth))
            with builder.loop(across, "column", unroll=True) as column:
                tile = right.read(right_type, copy, own_column + column * unit.columns, depth)
                with builder.loop(down, "row", unroll=True) as row:
                    slot = row * across + column
                    total = builder.tile_product(
                        builder.load(lefts, row), tile, builder.load(sums, slot)
                    )
                    builder.store(sums, slot, total)

    main_loop = _copy_ahead if tiling.asynchronous else _fetch_ahead
    last = main_loop((left, right), tiling, lambda copy: multiply(copy, tiling.depth))
    early = read_early(product, corner, (tiling.rows, tiling.columns), threads)
    multiply(last, tiling.depth if builder.generic else (product.depth - 1) % tiling.depth + 1)

    part = _sums(product, tiling, unit)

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
        first_row = corner[0] + number * part.rows + arrived
        with builder.when(
            builder.below(first_row, product.rows, tiling.rows) if parts > 1 else None
        ):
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
