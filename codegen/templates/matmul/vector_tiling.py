"""How a matrix-vector kernel shares its matrices out among teams of threads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from lazyml.codegen.dequantize import CODES
from lazyml.codegen.kernel_ir.types import register_words
from lazyml.codegen.templates.matmul.block_lines import has_block_lines
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.codegen.templates.rows import choose_teams
from lazyml.codegen.templates.vectors import RUN, vector_width
from lazyml.ir.blocks import BlockFormat
from lazyml.ir.node import Op
from lazyml.ir.sizes import ceil_div, power_of_two_above, power_of_two_below
from lazyml.schedule.node_kinds import quantized_source
from lazyml.schedule.vector_products import vector_side

#: The registers for addresses and counters, and for the parts of a block that one load needs.
_ADDRESSING, _BLOCK_PARTS = 24, 10
#: A run of block lines is at most one load of codes, and this much of the vector.
_CODE_BYTES, _VECTOR_BYTES = 16, 64


class Tiling(NamedTuple):
    team_size: int
    teams: int
    #: The lines of the matrix that a team has, for which it loads the vector once.
    lines: int
    #: The elements of one load from the matrix.
    width: int
    #: Steps along the depth whose loads are in flight together.
    steps: int


class Preferences(NamedTuple):
    """The sizes that a template set picks for this template."""

    #: The most threads in a workgroup.
    threads: int
    #: As in `Tiling`, for a matrix whose lines run along the depth.
    steps: int


class Operands:
    """The vectors of one of a kernel's parts, and the matrices that the same threads apply."""

    def __init__(self, product: Product) -> None:
        side = vector_side(product.node)
        assert side is not None
        self.product, self.few = product, Factor.of(product.node, side)
        self.matrices = {x: Factor.of(x, 1 - side) for x in product.nodes if x.op is Op.MATMUL}
        self.matrix = self.matrices[product.node]

    def has_block_lines(self, width: int) -> bool:
        """Whether the scales of runs of `width` are applied to their sums.

        With several vectors, that would take more work than applying them to the elements.
        """
        lines = (has_block_lines(self.product, x, width) for x in self.matrices.values())
        return self.few.extent == 1 and width >= CODES and all(lines)

    @property
    def formats(self) -> list[BlockFormat]:
        """Those of the matrices that are quantised."""
        return [node.arg for x in self.matrices.values() if (node := quantized_source(x.node))]

    def width(self, along: bool, wanted: int) -> int:
        """The elements of one load from a matrix, which runs `along` the depth or across it.

        Block lines may have up to the `wanted` number, which nothing else can.
        """
        matrix = self.matrix
        if not along:
            width = vector_width([matrix.node], matrix.extent)
            return 4 if self.few.extent * width > 32 else width
        wanted = min([wanted, *(8 * _CODE_BYTES // x.fields[0].bits for x in self.formats)])
        if self.has_block_lines(wanted):
            return wanted
        if quantized_source(matrix.node) and matrix.depth % 8 == 0:
            return 8
        return vector_width([matrix.node], matrix.depth)


def tilings(parts: Sequence[Operands], along: bool, preferences: Preferences) -> list[Tiling]:
    """Each part's tiling. All have the teams that would suit one matrix with all their lines."""
    builder, first = parts[0].product.builder, parts[0]
    default = _default(first, sum(part.matrix.extent for part in parts), along, preferences)
    others = _variants(default, along, builder.capabilities.subgroup_size)
    if along and first.has_block_lines(32):
        others = [other._replace(width=width) for other in others for width in (8, 16, 32)]
    chosen = builder.choose(
        _fitted(default, first, along), lambda: (_fitted(other, first, along) for other in others)
    )
    return [_fitted(chosen, part, along) for part in parts]


def _default(part: Operands, extent: int, along: bool, preferences: Preferences) -> Tiling:
    product, width = part.product, part.width(along, _VECTOR_BYTES // part.product.dtype.itemsize)
    builder, limits = product.builder, product.builder.capabilities
    if not along:
        outers = product.batches * extent // width
        teams = choose_teams(builder, outers, product.depth, False, preferences.threads)
        return Tiling(teams.size, teams.count, width, width, 4)
    # A step through block lines is several of the usual ones. A thread has the same share.
    loads = ceil_div(width, RUN)
    outers, vectors = product.batches * extent, product.depth // width * loads
    teams = choose_teams(builder, outers, vectors, True, preferences.threads)
    size, count, lines = teams.size, teams.count, 1
    if not builder.generic and outers >= 4 * limits.compute_units:
        if loads > 1 or any(node.op is Op.REDUCE for node in product.nodes):
            # Each team widens the vector, or repeats a norm, so there are fewer and larger ones.
            size, per_unit = min(power_of_two_above(vectors // loads), 128, teams.threads), 4
        else:
            size, per_unit = min(size, 32 if vectors <= 256 else 128), 8
        count = max(1, min(128, teams.threads) // size)
        most = 4
        if loads > 1:  # narrow codes leave registers for more lines, and a code book needs them
            is_many = any(x.fields[0].bits < 4 or x.code_book for x in part.formats)
            most = (8 if is_many else 4) // len(part.matrices)
        lines = outers // (per_unit * limits.compute_units)
        lines = power_of_two_below(min(lines, most // part.few.extent))
    elif loads > 1 and not builder.generic:
        size = min(size, power_of_two_above(vectors // loads))
    if size > limits.subgroup_size > 1:
        count = 1
    return Tiling(size, count, lines, width, ceil_div(preferences.steps, loads))


def _fitted(tiling: Tiling, part: Operands, along: bool) -> Tiling:
    """A tiling with a part's own loads, and no more of them in flight than the registers hold."""
    product, few, matrices = part.product, part.few, part.matrices.values()
    width = part.width(along, tiling.width)
    tiling = tiling._replace(width=width, lines=tiling.lines if along else width)
    plain = ceil_div(tiling.width * product.dtype.itemsize, 4)
    # A load's address takes one more.
    load = sum(_BLOCK_PARTS if quantized_source(x.node) else plain + 1 for x in matrices)
    load += CODES * sum(bool(format.code_book) for format in part.formats)  # entries on their way
    vector = max(plain, width) if part.formats else plain  # it is kept widened for all the lines
    while True:
        step = tiling.lines * load + vector if along else load + few.extent
        sums = len(matrices) * few.extent * tiling.lines * register_words(product.dtype)
        registers = tiling.steps * step + sums + _ADDRESSING
        if product.builder.capabilities.holds(registers, tiling.team_size * tiling.teams):
            return tiling
        if tiling.steps > 1:
            tiling = tiling._replace(steps=tiling.steps // 2)
        elif along and tiling.lines > 1:
            tiling = tiling._replace(lines=tiling.lines // 2)
        else:
            return tiling


def _variants(default: Tiling, along: bool, subgroup_size: int) -> list[Tiling]:
    if not along:
        shapes = itertools.product((8, 16, 32, 64), (4, 8, 32), (4, 8))
        return [default._replace(team_size=a, teams=b, steps=c) for a, b, c in shapes]
    sizes = ((16, 8), (32, 2), (32, 4), (32, 8), (64, 1), (128, 1), (256, 1))
    teams = [(size, 1 if size > subgroup_size > 1 else count) for size, count in sizes]
    return [Tiling(*team, lines, default.width, 4) for team in teams for lines in (1, 2, 4)]
