"""The sizes of a product's tiles on the matrix units: which fit a device, and which is fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lazyml.codegen.templates.matmul.product import Product
from lazyml.codegen.templates.matmul.slabs import SlabShape, whole_width
from lazyml.codegen.templates.matmul.sliding import Windows
from lazyml.codegen.templates.matmul.tile_epilogue import SharedSums
from lazyml.codegen.templates.vectors import RUN
from lazyml.ir import dtypes
from lazyml.ir.capabilities import MatrixUnit
from lazyml.ir.sizes import round_up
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
    #: The taps of a convolution that share a step's depth and their loads; see `sliding.py`.
    taps: int = 1

    @property
    def subgroups(self) -> int:
        return self.subgroups_down * self.subgroups_across * self.subgroups_deep

    def band(self, unit: MatrixUnit) -> int:
        """Subgroups take turns down the rows, so each has a share of any band of so many."""
        return self.subgroups_down * unit.rows

    def slabs(self, unit: MatrixUnit) -> tuple[tuple[int, int], tuple[int, int]]:
        """The extent and the depth of each operand's slab."""
        rows = self.rows + (self.taps - 1) * self.band(unit)
        return (rows, self.depth // self.taps), (self.columns, self.depth)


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
#: For three taps that share their loads. A tile's pixels must divide the image's width.
_SLIDING = {
    Tiling(112, 128, 96, 1, 4, buffers=1, taps=3): 1.09,
    Tiling(128, 128, 96, 2, 2, buffers=1, taps=3): 1.08,
    Tiling(256, 64, 96, 4, 1, buffers=1, taps=3): 1.04,
}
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


def _slab_bytes(product: Product, tiling: Tiling, unit: MatrixUnit) -> int:
    sides = zip((product.left, product.right), tiling.slabs(unit), strict=True)
    return 16 * tiling.buffers * sum(SlabShape.of(side, *slab).runs for side, slab in sides)


def shared_sums(product: Product, tiling: Tiling, unit: MatrixUnit) -> SharedSums:
    """The part of the result that the epilogue takes at a time, through shared memory.

    It has as many rows as fit where the slabs were, and at least a unit's for each subgroup.
    """
    if tiling.subgroups_deep > 1:
        return SharedSums(dtypes.float32, tiling.rows, tiling.columns, tiling.subgroups_deep)
    narrows = product.builder.capabilities.tile_functions
    whole = SharedSums(
        product.node.dtype if narrows else dtypes.float32, tiling.rows, tiling.columns
    )
    least, room = tiling.band(unit), _slab_bytes(product, tiling, unit)
    choices = [whole._replace(rows=n) for n in range(tiling.rows, 0, -least) if not tiling.rows % n]
    return next((sums for sums in choices if sums.nbytes <= room), choices[-1])


def shared_bytes(product: Product, tiling: Tiling, unit: MatrixUnit) -> int:
    return max(_slab_bytes(product, tiling, unit), shared_sums(product, tiling, unit).nbytes)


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
    rates = rates | _sliding_rates(product)
    return rates if product.builder.capabilities.registers is None else rates | _LEAN


def _sliding_rates(product: Product) -> dict[Tiling, float]:
    unit, windows = product.builder.capabilities.matrix_unit(product.dtype), Windows.of(product)
    if unit is None or windows is None:
        return {}
    rates = {}
    for tiling, rate in _SLIDING.items():
        band = tiling.band(unit)
        if (
            windows.taps == tiling.taps
            and windows.width * band % tiling.rows == 0
            and windows.channels * tiling.taps % tiling.depth == 0
        ):
            rates[tiling] = rate * product.rows / round_up(product.rows, band * windows.width)
    return rates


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
        and _is_held(product, tiling, unit, whole)
        and shared_bytes(product, tiling, unit) <= limits.max_shared_bytes
        and (not tiling.asynchronous or (limits.asynchronous_copies and all(whole)))
    )


def _is_held(product: Product, tiling: Tiling, unit: MatrixUnit, whole: list[bool]) -> bool:
    """Whether a thread has registers for its sums, and for its share of the next slabs."""
    limits = product.builder.capabilities
    threads = tiling.subgroups * limits.subgroup_size
    words = tiling.rows * tiling.columns * tiling.subgroups_deep
    if limits.registers is None:
        return words <= 128 * threads
    for (extent, depth), is_whole in zip(tiling.slabs(unit), whole, strict=True):
        # Halves wait in pairs, unless they are decoded or gathered.
        words += extent * depth // (2 if is_whole else 1)
    return limits.holds(words // threads + _BESIDE_SUMS, threads)
