"""Half-precision matmul on tiles that a whole workgroup holds.

The driver loads these straight from buffers, and stages and pipelines the loads itself with
instructions that source code cannot reach. It takes operands that are plain strided matrices.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from lazyml.codegen.context import KernelBuilder
from lazyml.codegen.evaluate import static_address
from lazyml.codegen.program import Memory, Placement, Tile, Value
from lazyml.codegen.storage import narrowed, unpack
from lazyml.codegen.templates.product import Factor, Product
from lazyml.codegen.templates.team import power_of_two_above
from lazyml.ir import dtypes, index
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.index import ZERO, Index
from lazyml.ir.node import Node, Op


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int
    #: Steps per loop iteration. The driver only overlaps loads with products within one.
    unroll: int


#: With the rate of each on a full device, as measured on an NVIDIA H200.
TILINGS = {
    Tiling(128, 128, 64, 128, 16): 1.0,
    Tiling(128, 96, 64, 128, 12): 0.9,
    Tiling(64, 128, 64, 128, 4): 0.72,
    Tiling(64, 64, 128, 128, 3): 0.55,
    Tiling(32, 32, 256, 128, 3): 0.3,
}
_OTHER_TILINGS = [
    Tiling(128, 128, 64, 128, 2),
    Tiling(128, 128, 64, 128, 4),
    Tiling(128, 128, 64, 128, 12),
    Tiling(128, 96, 64, 128, 4),
    Tiling(128, 192, 64, 256, 4),
    Tiling(128, 256, 64, 256, 8),
    Tiling(128, 64, 64, 128, 4),
    Tiling(64, 64, 64, 128, 12),
    Tiling(32, 64, 128, 128, 6),
    Tiling(32, 32, 128, 128, 2),
]
#: From this depth, a product gains from unrolling far.
_DEEP = 2048
#: The steps that the driver keeps in shared memory, and what a workgroup may use in all if two
#: are to share a compute unit.
_DRIVER_STAGES = 3
_SHARED_BYTES = 111 << 10
#: An epilogue that costs more is unrolled less.
_LIGHT_EPILOGUE = 8
#: Half-precision numbers in the 16 bytes to which matrices and their lines are aligned.
_RUN = 8


class Matrix(NamedTuple):
    """A strided matrix in an input buffer."""

    buffer: Node
    offset: Index
    stride: int
    transposed: bool


def as_matrix(node: Node, batch: tuple[Index, ...]) -> Matrix | None:
    """The last two axes of `node` at `batch`, if workgroup tiles can load them."""
    row, column = index.variable("row", node.shape[-2]), index.variable("column", node.shape[-1])
    address = static_address(node, (*batch, row, column))
    if address is None or address.conditions:
        return None
    down, across = address.position.stride("row"), address.position.stride("column")
    offset = address.position.substitute({"row": ZERO, "column": ZERO})
    stride, transposed = (down, False) if across == 1 else (across, True)
    if 1 not in (down, across) or not stride or stride % _RUN or not offset.divisible_by(_RUN):
        return None
    return (
        Matrix(address.buffer, offset, stride, transposed)
        if stride >= node.shape[-2 if transposed else -1]
        else None
    )


def choose(product: Product) -> Tiling | None:
    if not _applies(product):
        return None
    tiling = product.fastest(TILINGS)
    # Long code takes time to fetch, and in a generic kernel leftover steps take the slow loads.
    if product.builder.generic or product.depth < _DEEP:
        tiling = tiling._replace(unroll=min(tiling.unroll, 4))
    # A step that is deeper than the operands would be all padding.
    return tiling if product.depth >= tiling.depth else tiling._replace(depth=64)


def variants(product: Product) -> list[Tiling]:
    return [*TILINGS, *_OTHER_TILINGS] if _applies(product) else []


def _applies(product: Product) -> bool:
    builder = product.builder
    offered = builder.capabilities.workgroup_tiles
    batch = tuple(index.variable(f"batch{at}", n) for at, n in enumerate(product.node.shape[:-2]))
    return not (
        product.dtype not in offered
        or (product.batches > 1 and product.rows * product.columns % _RUN)
        or not all(as_matrix(factor.node, batch) for factor in (product.left, product.right))
    )


def aligned(builder: KernelBuilder, offset: Index) -> Value:
    """An offset or stride, written so that the driver sees its alignment in a generic kernel."""
    return builder.index(offset // _RUN) * _RUN


def build(product: Product, tiling: Tiling) -> None:
    builder = product.builder
    corner = product.launch_tiles(tiling.rows, tiling.columns, tiling.threads)
    # Loads that check the edges are much slower. So a tile that would stick out moves back inside
    # where alignment allows, and computes some of its neighbour's elements a second time.
    starts, clamped = [], False
    for first, extent, factor in zip(
        corner, tiling[:2], (product.left, product.right), strict=True
    ):
        if factor.extent < extent or (factor.extent % _RUN and not _moves_freely(factor)):
            clamped = True
        elif builder.ragged(factor.extent, extent):
            granule = 1 if factor.extent % _RUN else _RUN
            last = builder.size((factor.extent - extent) // granule)
            first = builder.apply("min", first // granule, last) * granule
        starts.append(first)
    corner = (starts[0], starts[1])
    sum_type = Tile(dtypes.float32, tiling.rows, tiling.columns, "accumulator", "workgroup")
    sums = builder.variable("sums", builder.tile_fill(sum_type))
    _accumulate(product, tiling, corner, sums, clamped)

    total = builder.load(sums)
    if builder.kernel.outputs == (product.node,):
        _store(product, corner, total, clamped)
    else:
        _finish_in_slabs(product, tiling, corner, total)


def _store(product: Product, corner: tuple[Value, Value], total: Value, clamped: bool) -> None:
    builder = product.builder
    rows, columns = builder.size(product.rows), builder.size(product.columns)
    stride = aligned(builder, ZERO + product.columns) if product.columns % _RUN == 0 else columns
    offset = aligned(builder, product.position(ZERO, ZERO))
    placement = Placement(offset, stride, False, (*corner, rows, columns), clamped)
    builder.tile_store(
        builder.outputs[product.node], placement, narrowed(total, product.node.dtype)
    )


def _finish_in_slabs(
    product: Product, tiling: Tiling, corner: tuple[Value, Value], total: Value
) -> None:
    """Run the epilogue in a loop, on rows that pass through shared memory.

    Mapping the tile would repeat the code for each of a thread's elements. In a model every kernel
    starts with cold caches, and fetching that much code takes longer than running it.
    """
    builder, dtype = product.builder, product.node.dtype
    lanes = 16 // dtype.itemsize
    runs, rows = tiling.columns // lanes, _slab_rows(product, tiling)
    word = dtype if lanes == 4 else dtypes.uint32
    # A run of padding per line spreads the lines over the banks.
    slab = builder.shared("slab", word, rows * (runs + 1) * 4, lanes=4)
    tile, zero, steps = narrowed(total, dtype), builder.coerce(0), rows * runs // tiling.threads
    functions = (FUNCTIONS[x.arg] for x in builder.kernel.nodes if x.op is Op.ELEMENTWISE)
    most = 4 if sum(function.cost for function in functions) <= _LIGHT_EPILOGUE else 2
    unroll = next(n for n in range(most, 0, -1) if steps % n == 0)

    def element(words: Value, lane: Value) -> Value:
        if lanes == 4:
            return builder.lane(words, lane)
        return unpack(builder.lane(words, lane >> 1), lane & 1, dtype)

    with builder.loop(tiling.rows // rows, "part") as part:
        # The rows of the tile that fall outside the slab are dropped.
        window = (zero - part * rows, zero, builder.coerce(rows), builder.coerce(tiling.columns))
        pitch = builder.coerce(tiling.columns + lanes)
        builder.barrier()
        builder.tile_store(slab, Placement(zero, pitch, False, window, rows < tiling.rows), tile)
        builder.barrier()
        with (
            builder.loop(steps // unroll, "round") as outer,
            builder.loop(unroll, "step", unroll=True) as inner,
        ):
            run = (outer * unroll + inner) * tiling.threads + builder.thread
            words = builder.load(slab, run // runs * (runs + 1) + run % runs, 4)
            product.finish(
                corner[0] + part * rows + run // runs,
                corner[1] + run % runs * lanes,
                lanes,
                (tiling.rows, tiling.columns),
                functools.partial(element, words),
                rounded=True,
            )


def _slab_rows(product: Product, tiling: Tiling) -> int:
    """As many as leave room for the driver's stages. Each thread must get whole runs."""
    line = tiling.columns * product.node.dtype.itemsize
    # Lines that run across the depth seem to be padded to a power of two.
    columns = (
        tiling.columns if product.right.runs_along_depth else power_of_two_above(tiling.columns)
    )
    staged = _DRIVER_STAGES * (tiling.rows + columns) * tiling.depth * product.dtype.itemsize
    room = min(_SHARED_BYTES - staged, product.builder.capabilities.max_shared_bytes * 3 // 4)
    halved = (tiling.rows >> times for times in range(5))
    choices = [rows for rows in halved if rows * line % (16 * tiling.threads) == 0]
    return next((rows for rows in choices if rows * (line + 16) <= room), choices[-1])


def _moves_freely(factor: Factor) -> bool:
    """Whether a tile may start anywhere along the factor's outer axis."""
    return factor.is_left and factor.runs_along_depth


def _accumulate(
    product: Product, tiling: Tiling, corner: tuple[Value, Value], sums: Memory, clamped: bool
) -> None:
    builder = product.builder

    def load(factor: Factor, first_depth: Value, clamped: bool) -> Value:
        matrix = as_matrix(factor.node, product.batch)
        assert matrix is not None
        if factor.is_left:
            type = Tile(product.dtype, tiling.rows, tiling.depth, "left", "workgroup")
            start = (corner[0], first_depth)
        else:
            type = Tile(product.dtype, tiling.depth, tiling.columns, "right", "workgroup")
            start = (first_depth, corner[1])
        window = (*start, *map(builder.size, factor.node.shape[-2:]))
        offset, stride = aligned(builder, matrix.offset), aligned(builder, ZERO + matrix.stride)
        placement = Placement(offset, stride, matrix.transposed, window, clamped)
        return builder.tile_load(type, builder.inputs[matrix.buffer.arg], placement)

    def run(first: int, steps: int, unroll: int, clamped: bool) -> None:
        if steps or builder.generic:
            with (
                builder.loop(builder.size(steps // unroll), "round", at_most=steps) as outer,
                builder.loop(unroll, "step", unroll=True) as step,
            ):
                depth = (builder.size(first) + outer * unroll + step) * tiling.depth
                left, right = (
                    load(factor, depth, clamped) for factor in (product.left, product.right)
                )
                builder.store(sums, None, builder.tile_product(left, right, builder.load(sums)))

    steps, whole = -(-product.depth // tiling.depth), product.depth // tiling.depth
    unrolled = whole - whole % tiling.unroll
    run(0, unrolled, tiling.unroll, clamped)
    if builder.generic:
        run(unrolled, steps - unrolled, 1, True)
    else:
        run(unrolled, whole - unrolled, whole - unrolled, clamped)
        run(whole, steps - whole, 1, True)
