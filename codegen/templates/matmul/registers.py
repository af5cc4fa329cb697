"""Matmul with plain arithmetic, for any dtype and device.

A workgroup stages a slab of each operand in shared memory, and each thread accumulates a small
tile of the result in registers. The next slab is fetched while the present one is multiplied.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from lazyml.codegen.evaluate import LANE
from lazyml.codegen.kernel_ir.builder import Builder, Operand, Value, all_of
from lazyml.codegen.kernel_ir.types import Memory, register_dtype, register_words
from lazyml.codegen.templates.matmul.product import Factor, Product, multiply_add
from lazyml.ir import index
from lazyml.ir.sizes import ceil_div


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    #: Steps per loop iteration. With two, the halves of the slabs have fixed addresses.
    unroll: int = 1
    #: Whether a thread reads its next elements from the slabs while it multiplies the present ones.
    reads_ahead: bool = False

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)


#: With the rate of each on a full device, as measured on an NVIDIA H200.
TILINGS = {
    Tiling(128, 128, 8, 8, 8, unroll=2, reads_ahead=True): 1.04,
    Tiling(128, 128, 8, 16, 8, unroll=2): 1.0,
    Tiling(128, 64, 8, 8, 8, unroll=2): 0.89,
    Tiling(64, 64, 16, 8, 4): 0.74,
    Tiling(32, 64, 32, 4, 4): 0.5,
    Tiling(32, 32, 32, 2, 2): 0.33,
    Tiling(16, 16, 64, 2, 2): 0.16,
    Tiling(16, 16, 4, 4, 4): 0.05,
    Tiling(8, 8, 4, 2, 2): 0.01,  # for eight-byte numbers under the lowest limits
}
#: The same tiles on twice the threads, for smaller register budgets. The rates only rank them.
_LEAN = {
    Tiling(128, 128, 8, 8, 8, unroll=2): 0.95,
    Tiling(128, 64, 16, 8, 4): 0.8,
    Tiling(64, 64, 16, 4, 4): 0.65,
}
#: For eight-byte numbers, of which a thread holds half as many.
_WIDE = {
    Tiling(128, 128, 8, 8, 4, unroll=2): 1.0,
    Tiling(64, 64, 16, 8, 4, unroll=2): 0.96,
}
_OTHER_TILINGS = [
    Tiling(128, 128, 8, 16, 8),
    Tiling(128, 128, 16, 16, 8),
    Tiling(256, 128, 8, 16, 8, unroll=2),
    Tiling(16, 16, 128, 2, 1),
]
#: The widest load. Rows of a slab are that much longer, which spreads a column over the banks.
_VECTOR_WORDS = 4
#: Registers for addresses and counters, and those that unrolling the loop over the depth adds:
#: compilers then load later fragments early, and Intel's keeps a second copy of the sums.
_ADDRESSING, _UNROLLING = 16, 40


def choose(product: Product, preferred: Tiling | None) -> Tiling:
    """The `preferred` tiling if it fits the device, and otherwise the fastest that does."""
    if preferred is not None and _fits(product, preferred):
        return preferred
    rates = TILINGS | _LEAN
    if register_words(product.dtype) > 1:
        rates = {t: rate for t, rate in rates.items() if t.thread_rows < 8} | _WIDE
    # Reading ahead measures slower with a long epilogue, and is unmeasured under register budgets.
    if not product.has_light_epilogue or product.builder.capabilities.registers is not None:
        rates = {t: rate for t, rate in rates.items() if not t.reads_ahead}
    rates = {t: rate for t, rate in rates.items() if _fits(product, t)}
    held = {t: rate for t, rate in rates.items() if _is_held(product, t)}
    return product.fastest(held) if held else min(rates, key=lambda t: _registers(product, t))


def variants(product: Product) -> list[Tiling]:
    tilings = (*(TILINGS | _LEAN | _WIDE), *_OTHER_TILINGS)
    return [tiling for tiling in tilings if _fits(product, tiling) and _is_held(product, tiling)]


def _slab_length(extent: int, depth: int) -> int:
    """The elements of an operand's shared array, which holds the slabs of two steps."""
    return 2 * depth * (extent + _VECTOR_WORDS)


def _fits(product: Product, tiling: Tiling) -> bool:
    limits = product.builder.capabilities
    itemsize = register_dtype(product.dtype).itemsize
    shared = itemsize * sum(_slab_length(n, tiling.depth) for n in (tiling.rows, tiling.columns))
    return tiling.threads <= limits.max_workgroup_size and shared <= limits.max_shared_bytes


def _registers(product: Product, tiling: Tiling) -> int:
    """About how many a thread needs: for its sums, its fragments and what it has fetched."""
    down, across = tiling.thread_rows, tiling.thread_columns
    fetched = sum(4 * ceil_div(n * tiling.depth, 4 * tiling.threads) for n in tiling[:2])
    values = down * across + down + across + fetched
    values += (down + across + _UNROLLING) * tiling.reads_ahead
    # An element that is fetched singly has a 64-bit address of its own.
    return values * register_words(product.dtype) + 2 * fetched + _ADDRESSING


def _is_held(product: Product, tiling: Tiling, more: int = 0) -> bool:
    return product.builder.capabilities.holds(_registers(product, tiling) + more, tiling.threads)


class _Slab:
    """One operand's `extent` by `depth` elements of a step: depth-major, and double-buffered."""

    def __init__(self, product: Product, factor: Factor, first: Value, tiling: Tiling) -> None:
        builder = self.builder = product.builder
        self.product, self.factor, self.first, self.tiling = product, factor, first, tiling
        self.extent = tiling.rows if factor.is_left else tiling.columns
        self.per_thread = tiling.thread_rows if factor.is_left else tiling.thread_columns
        vector = _VECTOR_WORDS // register_words(product.dtype)
        self.group = min(self.per_thread, vector)
        self.along_depth = factor.runs_along_depth
        run = factor.depth if self.along_depth else factor.extent
        self.width = 1 if run % vector else vector
        self.vectors = self.extent * tiling.depth // self.width
        self.loads = ceil_div(self.vectors, tiling.threads)
        self.pitch = self.extent + vector
        side, dtype = "left" if factor.is_left else "right", register_dtype(product.dtype)
        self.shared = builder.shared(
            f"{side}_slab", dtype, _slab_length(self.extent, tiling.depth), self.group
        )
        self.fetched = builder.local(f"{side}_fetched", dtype, self.loads * self.width)
        self.fragment = builder.local(side, dtype, self.per_thread)

    @contextlib.contextmanager
    def _share(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the vectors that this thread moves. Yields (counter, line, depth)."""
        builder, threads = self.builder, self.tiling.threads
        with builder.loop(self.loads, "load", unroll=True) as load:
            vector = load * threads + builder.thread
            with builder.when(vector < self.vectors if self.vectors % threads else None):
                if not self.along_depth:
                    across = self.extent // self.width
                    yield load, vector % across * self.width, vector // across
                    return
                # Neighbouring threads cover 8 elements of depth: a whole sector of memory, and no
                # two in one bank when the vector is stored across rows.
                run = min(8, self.tiling.depth) // self.width
                depth = (vector // (run * self.extent) * run + vector % run) * self.width
                yield load, vector // run % self.extent, depth

    def fetch(self, first_depth: Operand) -> None:
        """Start loading a step's elements from the operand into registers."""
        builder, evaluator, width = self.builder, self.product.evaluator, self.width
        node, tile = self.factor.node, (self.extent, self.tiling.depth)
        with self._share() as (load, outer, depth):
            at, inside = self.product.load(
                self.factor, self.first + outer, first_depth + depth, width, self.along_depth, tile
            )
            if address := evaluator.vector_address(node, at(index.variable(LANE, width)), width):
                inside = all_of(inside, builder.guard(address.conditions))
            # Selecting between a loaded value and zero would make the thread wait for the load.
            for number in range(0 if inside is None else width):
                builder.store(self.fetched, load * width + number, 0)
            with builder.when(inside), evaluator.lanes(width) as lane:
                if address:
                    value = evaluator.load(address._replace(conditions=()))
                else:
                    value = evaluator.value(node, at(lane))
                builder.store(self.fetched, load * width + evaluator.lane, value)

    def stage(self, half: Operand) -> None:
        """Move what was fetched into one half of the shared array."""
        builder = self.builder
        with self._share() as (load, outer, depth):
            start = (half * self.tiling.depth + depth) * self.pitch + outer
            values = [builder.load(self.fetched, load * self.width + n) for n in range(self.width)]
            if self.along_depth or self.width == 1:
                for lane, value in enumerate(values):
                    builder.store(self.shared, start + lane * self.pitch, value)
                return
            for lane in range(0, self.width, self.group):
                vector = builder.vector(values[lane : lane + self.group])
                builder.store(self.shared, (start + lane) // self.group, vector)

    def taken(self) -> Memory:
        """A copy of `fragment`, which can then be read into again."""
        copy = self.builder.local("taken", self.fragment.type, self.per_thread)
        with self.builder.loop(self.per_thread, "element", unroll=True) as at:
            self.builder.store(copy, at, self.builder.load(self.fragment, at))
        return copy

    def offset(self, thread: Value, part: Operand) -> Value:
        """Where in the tile a thread's `part`th group of rows or columns starts."""
        start = thread + part * (self.extent // self.per_thread)
        return start * self.group

    def read(self, thread: Value, row: Value) -> None:
        """Load this thread's elements at one depth from the shared array into `fragment`."""
        builder = self.builder
        for part in range(self.per_thread // self.group):
            at = row * (self.pitch // self.group) + (
                part * (self.extent // self.per_thread) + thread
            )
            vector = builder.load(self.shared, at, self.group)
            for lane in range(self.group):
                builder.store(self.fragment, part * self.group + lane, builder.lane(vector, lane))


def build(product: Product, tiling: Tiling) -> None:
    builder, slots = product.builder, product.sections.slots
    if tiling.thread_columns < slots:
        rows = max(tiling.thread_rows * tiling.thread_columns // slots, 1)
        tiling = tiling._replace(thread_rows=rows, thread_columns=slots)
    first_row, first_column = product.launch_tiles(tiling.rows, tiling.columns, tiling.threads)
    left = _Slab(product, product.left, first_row, tiling)
    right = _Slab(product, product.right, first_column, tiling)
    down, across = _thread_position(builder.thread, tiling)
    zero = builder.literal(0, register_dtype(product.dtype))
    sums = builder.filled("sums", zero, tiling.thread_rows * tiling.thread_columns)

    for slab in (left, right):
        slab.fetch(0)
        slab.stage(0)
    builder.barrier()
    steps = ceil_div(product.depth, tiling.depth)
    count = builder.size(steps)
    unroll = 1 if builder.ragged(steps, tiling.unroll) else tiling.unroll
    # An integer product waits in a register of its own before it is added.
    words = register_words(product.dtype) * (1 if product.dtype.is_float else 2)
    has_room = _is_held(product, tiling, _UNROLLING * words)

    def read(row: Value) -> None:
        left.read(down, row)
        right.read(across, row)

    def plain_step(half: Value, following: Value) -> None:
        with builder.when(following < count):
            left.fetch(following * tiling.depth)
            right.fetch(following * tiling.depth)
        with builder.loop(tiling.depth, "depth", unroll=has_room) as depth:
            read(half * tiling.depth + depth)
            _accumulate(builder, left.fragment, right.fragment, sums, tiling)
        with builder.when(following < count):
            left.stage(half ^ 1)
            right.stage(half ^ 1)
        builder.barrier()

    def step_ahead(half: Value, following: Value) -> None:
        """It has no branch, and has work in hand while it waits at the barrier."""
        for slab in (left, right):  # the last step fetches its own slabs again
            slab.fetch(builder.min(following, count - 1) * tiling.depth)
        for depth in range(1, tiling.depth + 1):
            present = left.taken(), right.taken()
            if depth == tiling.depth:
                left.stage(half ^ 1)
                right.stage(half ^ 1)
                builder.barrier()
            read((half * tiling.depth + depth) % (2 * tiling.depth))
            _accumulate(builder, *present, sums, tiling)

    if tiling.reads_ahead:
        read(builder.coerce(0))
    with (
        builder.loop(count // unroll, "round", at_most=steps) as outer,
        builder.loop(unroll, "step", unroll=True) as inner,
    ):
        step = step_ahead if tiling.reads_ahead else plain_step
        step((outer if unroll == 1 else inner) & 1, outer * unroll + inner + 1)

    with (
        builder.loop(tiling.thread_rows, "row", unroll=True) as row,
        builder.loop(tiling.thread_columns // right.group, "part", unroll=True) as part,
    ):
        product.finish(
            first_row + left.offset(down, row // left.group) + row % left.group,
            first_column + right.offset(across, part),
            right.group,
            (tiling.rows, tiling.columns),
            lambda lane: builder.load(
                sums, row * tiling.thread_columns + part * right.group + lane
            ),
        )


def _thread_position(thread: Value, tiling: Tiling) -> tuple[Value, Value]:
    """32 neighbours form a block of 4 by 8, so that their reads of a slab are broadcasts.

    Each four of them form a square, since a wide read is quicker if threads 1 or 2 apart share it.
    """
    across = tiling.columns // tiling.thread_columns
    if across < 8:
        return thread // across, thread % across
    block, within = thread // 32, thread % 32
    down = block // (across // 8) * 4 + within // 16 * 2 + within % 2
    return down.named("down"), (block % (across // 8) * 8 + within // 2 % 8).named("across")


def _accumulate(
    builder: Builder, left: Memory, right: Memory, sums: Memory, tiling: Tiling
) -> None:
    with (
        builder.loop(tiling.thread_rows, "row", unroll=True) as row,
        builder.loop(tiling.thread_columns, "column", unroll=True) as column,
    ):
        if tiling.reads_ahead:  # to and fro, so that each product shares a factor with the last
            column = builder.select((row & 1).equals(0), column, tiling.thread_columns - 1 - column)
        slot = row * tiling.thread_columns + column
        terms = builder.load(left, row), builder.load(right, column), builder.load(sums, slot)
        builder.store(sums, slot, multiply_add(*terms))
