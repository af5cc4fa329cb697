"""Half-precision matmul on the matrix units, through tiles that a subgroup holds.

Operands pass through shared memory in runs of 16 bytes, in whichever orientation they have in their
buffers. They are loaded by the evaluator, so any view will do, the patches of a convolution too.
Where the device can, whole runs are copied several steps ahead, and never pass through registers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.builder import all_of
from lazyml.codegen.evaluate import LANE, Coordinates, vector_position
from lazyml.codegen.program import AwaitCopies, Copy, Memory, Operand, Placement, Tile, Value
from lazyml.codegen.templates.prefetch import fetch_words
from lazyml.codegen.templates.product import Factor, Product
from lazyml.ir import dtypes, index
from lazyml.ir.capabilities import MatrixUnit
from lazyml.ir.index import Index


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    subgroups_down: int
    subgroups_across: int
    #: Copies of each slab. With two, a step needs one barrier and not two.
    buffers: int = 2
    asynchronous: bool = False


#: With the rate of each on a full device, as measured on an NVIDIA H200.
TILINGS = {
    Tiling(128, 128, 64, 2, 2, asynchronous=True): 1.25,
    Tiling(128, 128, 64, 2, 2, buffers=1): 1.0,
    Tiling(128, 128, 32, 2, 2, buffers=1): 0.9,
    Tiling(64, 128, 64, 2, 2, buffers=1): 0.9,
    Tiling(192, 64, 64, 2, 2, buffers=1): 0.83,
    Tiling(64, 192, 64, 2, 2, buffers=1): 0.83,
    Tiling(128, 64, 64, 2, 2, buffers=1): 0.82,
    Tiling(64, 64, 64, 2, 2): 0.72,
    Tiling(32, 32, 64, 2, 2): 0.35,
    Tiling(32, 32, 32, 2, 2, buffers=1): 0.25,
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
#: Half-precision numbers in 16 bytes.
_RUN = 8


def _shared_bytes(tiling: Tiling, unit: MatrixUnit) -> int:
    slabs = sum(
        max(extent * (tiling.depth + _RUN), tiling.depth * (extent + _RUN))
        for extent in (tiling.rows, tiling.columns)
    )
    subgroups = tiling.subgroups_down * tiling.subgroups_across
    spill = 0 if tiling.asynchronous else 4 * subgroups * unit.rows * unit.columns
    return 2 * tiling.buffers * slabs + spill


def choose(product: Product) -> Tiling | None:
    limits = product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    if unit is None:
        return None
    if limits.emulated:
        return Tiling(2 * unit.rows, 4 * unit.columns, unit.depth, 2, 2)
    fitting = {tiling: rate for tiling, rate in TILINGS.items() if _fits(product, tiling)}
    return product.fastest(fitting) if fitting else None


def variants(product: Product) -> list[Tiling]:
    return [tiling for tiling in (*TILINGS, *_OTHER_TILINGS) if _fits(product, tiling)]


def _fits(product: Product, tiling: Tiling) -> bool:
    limits = product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    threads = tiling.subgroups_down * tiling.subgroups_across * limits.subgroup_size
    return (
        unit is not None
        and threads <= limits.max_workgroup_size
        and tiling.rows * tiling.columns <= 128 * threads  # accumulators must fit registers
        and _shared_bytes(tiling, unit) <= limits.max_shared_bytes
        and (not tiling.asynchronous or _can_copy(product))
    )


def _can_copy(product: Product) -> bool:
    return product.builder.capabilities.asynchronous_copies and all(
        _whole_width(product, factor) == _RUN for factor in (product.left, product.right)
    )


def _whole_width(product: Product, factor: Factor) -> int | None:
    """The longest part of a run that is one load."""
    along_depth = factor.runs_along_depth
    extent = factor.depth if along_depth else factor.extent
    batch = index.unravel(index.variable("batch", product.batches), product.node.shape[:-2])
    for width in (width for width in (8, 4, 2, 1) if extent % width == 0):
        run = index.variable("run", extent // width) * width + index.variable(LANE, width)
        line = index.variable("line", factor.extent if along_depth else factor.depth)
        at = factor.at(batch, *((line, run) if along_depth else (run, line)))
        address = product.evaluator.vector_address(factor.node, at, width)
        if address and vector_position(address, width) is not None:
            return width
    return None


class _Slab:
    """One operand's part of a step. A run of padding per line spreads lines over the banks."""

    def __init__(
        self, product: Product, factor: Factor, first: Value, tiling: Tiling, threads: int
    ) -> None:
        builder = self.builder = product.builder
        self.product, self.factor, self.first, self.threads = product, factor, first, threads
        self.tile = (tiling.rows if factor.is_left else tiling.columns, tiling.depth)
        self.along_depth = factor.runs_along_depth
        self.lines, length = self.tile if self.along_depth else self.tile[::-1]
        self.runs = length // _RUN
        self.pitch = length + _RUN
        self.loads = -(-self.lines * self.runs // threads)
        # Failing a whole load, a part of a run at least stays inside the operand.
        extent = factor.depth if self.along_depth else factor.extent
        self.width = _whole_width(product, factor) or math.gcd(extent, _RUN)
        side = "left" if factor.is_left else "right"
        words = tiling.buffers * self.lines * self.pitch // 2
        self.shared = builder.shared(f"{side}_slab", dtypes.uint32, words, lanes=4)
        if not tiling.asynchronous:
            self.fetched = builder.local(f"{side}_fetched", dtypes.uint32, 4 * self.loads)

    @contextlib.contextmanager
    def _share(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the runs that this thread moves: which of them, its line, its place there."""
        builder, total = self.builder, self.lines * self.runs
        with builder.loop(self.loads, "load", unroll=True) as load:
            run = load * self.threads + builder.thread
            with builder.when(run < total if total % self.threads else None):
                yield load, run // self.runs, run % self.runs * _RUN

    def fetch(self, first_depth: Operand) -> None:
        with self._share() as (load, line, start):
            singles: list[Value] = []
            for part in range(0, _RUN, self.width):
                outer, depth = (line, start + part) if self.along_depth else (start + part, line)
                at, exists = self._coordinates(self.first + outer, first_depth + depth)
                slot = load * 4 + part // 2
                if found := self._locate(at, exists):
                    fetch_words(self.fetched, slot, self.width // 2, *found)
                    continue
                singles += self._elements(at, exists)
                for number in range(len(singles) // 2):
                    word = storage.pack(singles.pop(0), singles.pop(0), self.product.dtype)
                    self.builder.store(self.fetched, slot + number, word)

    def copy(self, first_depth: Operand, half: Operand) -> None:
        """`fetch` and `stage` in one, which is complete only after an `AwaitCopies`."""
        builder = self.builder
        with self._share() as (_, line, start):
            outer, depth = (line, start) if self.along_depth else (start, line)
            found = self._locate(*self._coordinates(self.first + outer, first_depth + depth))
            assert found is not None
            buffer, where, inside = found
            inside = builder.literal(True, dtypes.bool) if inside is None else inside
            builder.emit(Copy(self.shared, self._run(half, line, start), buffer, where, inside))

    def _coordinates(
        self, outer: Value, depth: Value
    ) -> tuple[Callable[[Index], Coordinates], Value | None]:
        return self.product.load(self.factor, outer, depth, self.width, self.along_depth, self.tile)

    def _locate(
        self, at: Callable[[Index], Coordinates], exists: Value | None
    ) -> tuple[Memory, Value, Value | None] | None:
        """For a vector that can be moved as it is: its buffer, its index, and whether it exists."""
        evaluator, width = self.product.evaluator, self.width
        address = evaluator.vector_address(self.factor.node, at(index.variable(LANE, width)), width)
        vector = vector_position(address, width) if address else None
        if address is None or vector is None or address.buffer.size < width:
            return None
        where = evaluator.safe_index(vector, address.conditions)
        inside = all_of(exists, evaluator.guard(address.conditions))
        return self.builder.inputs[address.buffer.arg], where, inside

    def _elements(self, at: Callable[[Index], Coordinates], exists: Value | None) -> list[Value]:
        builder, evaluator, width = self.builder, self.product.evaluator, self.width
        elements = builder.local("elements", dtypes.float32, width)
        with evaluator.lanes(width) as lane:
            value = evaluator.value(self.factor.node, at(lane))
            builder.store(
                elements,
                evaluator.lane,
                value if exists is None else builder.select(exists, value, 0),
            )
        return [builder.load(elements, lane) for lane in range(width)]

    def stage(self, half: Operand) -> None:
        builder = self.builder
        with self._share() as (load, line, start):
            words = builder.vector([builder.load(self.fetched, load * 4 + n) for n in range(4)])
            builder.store(self.shared, self._run(half, line, start), words)

    def _run(self, half: Operand, line: Value, start: Value) -> Value:
        """Which run of the shared array starts there."""
        run: Value = (half * self.lines + line) * (self.pitch // _RUN) + start // _RUN
        return run

    def read(self, type: Tile, half: Operand, outer: Value, depth: Value) -> Value:
        line, start = (outer, depth) if self.along_depth else (depth, outer)
        offset = (half * self.lines + line) * self.pitch + start
        transposed = self.along_depth != self.factor.is_left
        placement = Placement(offset, self.builder.coerce(self.pitch), transposed)
        return self.builder.tile_load(type, self.shared, placement)


def build(product: Product, tiling: Tiling) -> None:
    builder, limits = product.builder, product.builder.capabilities
    unit = limits.matrix_unit(product.dtype)
    assert unit is not None
    threads = tiling.subgroups_down * tiling.subgroups_across * limits.subgroup_size
    first_row, first_column = product.launch_tiles(tiling.rows, tiling.columns, threads)
    left = _Slab(product, product.left, first_row, tiling, threads)
    right = _Slab(product, product.right, first_column, tiling, threads)

    down = tiling.rows // tiling.subgroups_down // unit.rows
    across = tiling.columns // tiling.subgroups_across // unit.columns
    subgroup = builder.builtin("subgroup")
    own_row = (subgroup // tiling.subgroups_across * (down * unit.rows)).named("own_row")
    own_column = (subgroup % tiling.subgroups_across * (across * unit.columns)).named("own_column")
    left_type = Tile(product.dtype, unit.rows, unit.depth, "left", "subgroup")
    right_type = Tile(product.dtype, unit.depth, unit.columns, "right", "subgroup")
    sum_type = Tile(dtypes.float32, unit.rows, unit.columns, "accumulator", "subgroup")
    sums = builder.filled("sums", builder.tile_fill(sum_type), down * across)

    def multiply(half: Operand) -> None:
        with builder.loop(tiling.depth // unit.depth, "depth", unroll=True) as step:
            depth, lefts = step * unit.depth, builder.local("left", left_type, down)
            with builder.loop(down, "row", unroll=True) as row:
                builder.store(
                    lefts, row, left.read(left_type, half, own_row + row * unit.rows, depth)
                )
            with builder.loop(across, "column", unroll=True) as column:
                tile = right.read(right_type, half, own_column + column * unit.columns, depth)
                with builder.loop(down, "row", unroll=True) as row:
                    slot = row * across + column
                    total = builder.tile_product(
                        builder.load(lefts, row), tile, builder.load(sums, slot)
                    )
                    builder.store(sums, slot, total)

    main_loop = _copy_ahead if tiling.asynchronous else _fetch_ahead
    main_loop((left, right), tiling, multiply)

    words = threads // limits.subgroup_size * unit.rows * unit.columns
    if tiling.asynchronous:  # slabs this large leave no room beside them
        builder.barrier()
        spill = left.shared
        assert words <= (spill.length or 0)
    else:
        spill = builder.shared("spill", dtypes.float32, words, lanes=4)
    with (
        builder.loop(down, "row", unroll=True) as row,
        builder.loop(across, "column", unroll=True) as column,
    ):
        corner = (
            first_row + own_row + row * unit.rows,
            first_column + own_column + column * unit.columns,
        )
        _finish_tile(
            product, tiling, unit, spill, builder.load(sums, row * across + column), corner
        )


def _fetch_ahead(
    slabs: tuple[_Slab, _Slab], tiling: Tiling, multiply: Callable[[Operand], None]
) -> None:
    """The next step's runs wait in registers while this one's are multiplied."""
    builder, steps = slabs[0].builder, -(-slabs[0].product.depth // tiling.depth)
    for slab in slabs:
        slab.fetch(0)
    count = builder.size(steps)
    with builder.loop(count, "step", at_most=steps) as step:
        half = step % tiling.buffers
        if tiling.buffers == 1:
            builder.barrier()
        for slab in slabs:
            slab.stage(half)
        builder.barrier()
        with builder.when(step + 1 < count):
            for slab in slabs:
                slab.fetch((step + 1) * tiling.depth)
        multiply(half)


def _copy_ahead(
    slabs: tuple[_Slab, _Slab], tiling: Tiling, multiply: Callable[[Operand], None]
) -> None:
    """While one buffer is multiplied, copies into all the others are under way."""
    builder, steps = slabs[0].builder, -(-slabs[0].product.depth // tiling.depth)
    count, ahead = builder.size(steps), tiling.buffers - 1

    def start(step: Value) -> None:
        with builder.when(step < count):
            for slab in slabs:
                slab.copy(step * tiling.depth, step % tiling.buffers)
        builder.emit(AwaitCopies(None))  # even if it is empty, so that batches can be counted

    with builder.loop(ahead, "step") as step:
        start(step)
    with builder.loop(count, "step", at_most=steps) as step:
        builder.emit(AwaitCopies(ahead - 1))
        builder.barrier()
        start(step + ahead)
        multiply(step % tiling.buffers)


def _finish_tile(
    product: Product,
    tiling: Tiling,
    unit: MatrixUnit,
    spill: Memory,
    tile: Value,
    corner: tuple[Value, Value],
) -> None:
    """A tile's layout is opaque, so it passes through shared memory on its way to the epilogue."""
    builder = product.builder
    size = unit.rows * unit.columns
    lanes = min(size // builder.capabilities.subgroup_size, unit.columns, _RUN)
    start = builder.builtin("subgroup") * size
    builder.barrier("subgroup")
    builder.tile_store(spill, Placement(start, builder.coerce(unit.columns)), tile)
    builder.barrier("subgroup")
    with builder.loop(
        size // lanes // builder.capabilities.subgroup_size, "part", unroll=True
    ) as part:
        first = (
            part * builder.capabilities.subgroup_size + builder.builtin("subgroup_lane")
        ) * lanes
        product.finish(
            corner[0] + first // unit.columns,
            corner[1] + first % unit.columns,
            lanes,
            (tiling.rows, tiling.columns),
            lambda lane: builder.load(spill, start + first + lane, stored=dtypes.float32),
        )
