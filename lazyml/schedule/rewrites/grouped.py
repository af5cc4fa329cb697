"""Rewrites grouped products as batches of ordinary ones, each of which chooses its matrix.

A few rows are a batch as they stand. Many are first sorted by group into *tiles* of one height, so
that the rows of a tile share the reading of a matrix. Shapes cannot depend on the data, so there
are as many tiles as any grouping could need. Products with the same groups share the sorting.
"""

from __future__ import annotations

from typing import NamedTuple

from lazyml.ir import build, dtypes
from lazyml.ir.build import apply
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Addressing, Node, Op
from lazyml.ir.sizes import ceil_div, power_of_two_above
from lazyml.schedule.rewrites.sorting import sorted_positions

#: The rows of the matmul templates' largest tiles. Taller ones would only add padding.
_TALLEST = 128


class _Tiles(NamedTuple):
    """Where rows go. A *slot* is one row of one tile."""

    #: For each tile, its group. A tile that is not needed has the last row's.
    groups: Node
    #: For each tile and each of its slots, the row that is there, or -1.
    rows: Node
    #: For each row, its slot.
    slots: Node


def product(node: Node, capabilities: Capabilities) -> Node:
    rows, matrices, groups = node.inputs
    (length, depth), count = rows.shape, matrices.shape[0]
    if length <= count:
        tiles = build.reshape(rows, (length, 1, depth))
        return build.reshape(build.matmul(tiles, matrices, choices=groups), node.shape)
    height = min(power_of_two_above(ceil_div(length, count)), _TALLEST)
    layout = _lay_out(groups, count, height, capabilities)
    tiled = build.matmul(_fill(rows, layout), matrices, choices=layout.groups)
    return _take(build.reshape(tiled, (layout.rows.size, node.shape[1])), layout.slots)


def gradient(node: Node, capabilities: Capabilities) -> Node:
    """A scatter that adds each tile's product to its group's, in the dtype of sums.

    Tiles are as tall as the average group, so their products are at most twice the result's size.
    """
    left, right, groups = node.inputs
    length, count = groups.size, node.shape[0]
    if length <= count:
        left, right = (build.reshape(x, (length, 1, x.shape[1])) for x in (left, right))
    else:
        layout = _lay_out(groups, count, power_of_two_above(ceil_div(length, count)), capabilities)
        left, right, groups = _fill(left, layout), _fill(right, layout), layout.groups
    wide = dtypes.accumulator(node.dtype)
    products = build.matmul(build.swap_axes(left, 1, 2), right, wide)
    return _put(build.full(node.shape, 0, wide), groups, products, "add")


def _lay_out(groups: Node, count: int, height: int, capabilities: Capabilities) -> _Tiles:
    length = groups.size
    tiles = (length + count * (height - 1)) // height  # if each group wastes all that it can
    place = build.iota((length,), 0)
    line = build.reshape(groups, (1, length))
    row = build.reshape(sorted_positions(line, length, count.bit_length(), capabilities), (length,))
    group = _take(groups, row)

    # A row's slot is its place in that order, plus the padding of the groups before its own.
    ones = build.full((length,), 1, dtypes.int32)
    sizes = _put(build.full((count,), 0, dtypes.int32), groups, ones, "add")
    padding = apply("bitwise_and", apply("negative", sizes), height - 1)
    total = build.scan(padding, "add", 0)
    slot = apply("add", place, _take(apply("subtract", total, padding), group))

    tile = apply("right_shift", slot, height.bit_length() - 1)
    last = build.broadcast(build.narrow(groups, 0, length - 1, 1), (tiles,))
    empty = build.full((tiles * height,), -1, dtypes.int32)
    return _Tiles(
        groups=_put(last, tile, group),
        rows=build.reshape(_put(empty, slot, row), (tiles, height)),
        slots=_put(build.full((length,), 0, dtypes.int32), row, slot),
    )


def _fill(rows: Node, layout: _Tiles) -> Node:
    """The rows in their tiles, with zeros in the empty slots."""
    found = _take(rows, apply("maximum", layout.rows, 0))
    is_empty = build.reshape(apply("less", layout.rows, 0), (*layout.rows.shape, 1))
    return apply("where", is_empty, 0, found)


def _along_first_axis(target: Node, index: Node) -> tuple[tuple[int | None, ...], Node]:
    """The axes and the index operand with which a gather or a scatter addresses `target[index]`."""
    rest, rank = target.shape[1:], len(index.shape)
    column = build.reshape(index, index.shape + (1,) * len(rest))
    return (None, *range(rank, rank + len(rest))), build.broadcast(column, index.shape + rest)


def _take(source: Node, index: Node) -> Node:
    axes, index = _along_first_axis(source, index)
    return Node(Op.GATHER, (source, index), index.shape, source.dtype, Addressing(axes))


def _put(base: Node, index: Node, values: Node, combine: str = "store") -> Node:
    axes, index = _along_first_axis(base, index)
    how = Addressing(axes, combine)
    return Node(Op.SCATTER, (base, values, index), base.shape, base.dtype, how)
