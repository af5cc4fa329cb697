"""Cuts long reductions, sums, scans and matrix products into stages.

A few long rows would leave most of a GPU idle, and would outlast the loop cap of some drivers.
Each stage is an ordinary node, so it fuses with its neighbours like any other.
"""

from __future__ import annotations

import functools
import math

from lazyml.ir import build, dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import Number
from lazyml.ir.elementwise import identity
from lazyml.ir.frame import Frame
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div, power_of_two_below, round_up
from lazyml.schedule.node_kinds import is_transposed, quantized_source
from lazyml.schedule.rewrites.alignment import align_product
from lazyml.schedule.rewrites.padded_sums import add_in_place
from lazyml.schedule.rewrites.totals import split_histogram, split_scan
from lazyml.schedule.vector_products import vector_side

#: The longest row that one workgroup reduces, when there are few rows and when there are many.
_LONG_ROW = 1 << 16
_LONGEST_ROW = 1 << 18
#: The same for rows that are not contiguous, each of which fewer threads reduce.
_LONG_COLUMN = 1 << 9
_LONGEST_COLUMN = 1 << 13
#: So many pieces of a product are added by elementwise work, which fuses with whatever reads it.
_FEW_PIECES = 8
#: Storing and adding a piece's results takes as long as this much more depth would.
_PIECE_DEPTH, _DEPTH_GRANULE = 400, 32
#: A product with so few rows waits for memory, and its pieces cost little to add. It gets more.
_THIN_ROWS = 64
#: For each compute unit, the weights of a brief product, and the columns that keep memory busy.
_BRIEF, _BUSY_COLUMNS = 1 << 14, 96
#: The least results, and the least depth, that are worth a core of a CPU.
_CORE_TILE, _CORE_DEPTH = 1 << 12, 1 << 13


def split(node: Node, capabilities: Capabilities) -> Node:
    if node.op is Op.ELEMENTWISE:
        return add_in_place(node, capabilities)
    if not capabilities.parallel:
        return node
    match node.op:
        case Op.REDUCE:
            return _split_reduction(node, capabilities)
        case Op.MATMUL if not capabilities.is_gpu:
            return _split_depth(node, capabilities)
        case Op.SCAN if capabilities.is_gpu:
            return split_scan(node, capabilities)
        case Op.SCATTER if capabilities.is_gpu:
            return split_histogram(node, capabilities)
        case Op.MATMUL:
            return align_product(node, capabilities, lambda n: _split_depth(n, capabilities))
    return node


def _runs(extent: int, pieces: int, granule: int) -> tuple[int, int]:
    """The count and length of about `pieces` runs. They overshoot only if no such count divides."""
    candidates = list(range(pieces, min(2 * pieces, extent) + 1))
    if granule == 1:  # fewer will do too, since a padded sum shares its kernel with nothing
        candidates += range(pieces - 1, 2 * pieces // 3, -1)
    count = next((n for n in candidates if extent % (n * granule) == 0), None)
    if count is None:
        count = next((n for n in candidates if extent % n == 0 and extent % granule), None)
    length = extent // count if count else round_up(ceil_div(extent, pieces), granule)
    return ceil_div(extent, length), length


def _cut(source: Node, axis: int, pieces: int, fill: Number, granule: int) -> Node:
    """Split an axis into `_runs`."""
    extent = source.shape[axis]
    count, length = _runs(extent, pieces, granule)
    padded = build.pad(source, axis, 0, count * length - extent, fill)
    return build.reshape(padded, (*source.shape[:axis], count, length, *source.shape[axis + 1 :]))


def _split_reduction(node: Node, capabilities: Capabilities) -> Node:
    """Reduce long rows in two stages: pieces of each row, and then the partial results."""
    frame = Frame.of_reduction(node)
    if frame.rows_are_contiguous:
        workgroups = frame.rows
        long, longest, shortest = _LONG_ROW, _LONGEST_ROW, 4096
    else:
        workgroups = ceil_div(frame.rows, 64)
        long, longest, shortest = _LONG_COLUMN, _LONGEST_COLUMN, 128
    wanted = 8 * capabilities.compute_units
    if frame.length <= (long if workgroups < wanted // 4 else longest):
        return node
    pieces = max(
        min(wanted // workgroups, frame.length // shortest), ceil_div(frame.length, longest), 2
    )

    combine = node.arg.combine
    axes = [axis for axis, reduced in enumerate(frame.reduced) if reduced]
    source = build.reshape(node.inputs[0], frame.shape)
    axis = max(axes, key=frame.shape.__getitem__)
    pieces = min(pieces, frame.shape[axis])
    granule = 4 if axis == len(frame.shape) - 1 else 1  # vectors run along the last axis
    source = _cut(source, axis, pieces, identity(combine, node.dtype), granule)
    partial = build.reduce(source, combine, [at + (at >= axis) for at in axes])
    stages = split(partial, capabilities) if partial is not source else partial
    result = build.reduce(stages, combine, [axis])
    return build.reshape(
        split(result, capabilities) if result is not stages else result, node.shape
    )


def _depth_pieces(node: Node, capabilities: Capabilities) -> int:
    """How many pieces to split a matmul's inner dimension into.

    It aims at two tiles for each compute unit, while the pieces stay long enough to pay for adding
    their results.
    """
    *batch, rows, columns = node.shape
    batches, depth, side = math.prod(batch), node.inputs[0].shape[-1], vector_side(node)
    compute_units = capabilities.compute_units
    if side is None and _small_tiles_suffice(node, capabilities):
        return 1
    if side is None:
        tiles, shortest = batches * ceil_div(rows, 128) * ceil_div(columns, 128), 768
    else:
        # Where lines run along the depth, a few of them are work enough for a workgroup.
        lines = 4 if is_transposed(node.inputs[1 - side]) != bool(side) else 32
        tiles, shortest = batches * ceil_div(max(rows, columns), lines), 4096
    pieces = 1
    if 3 * tiles <= 2 * compute_units:
        pieces = min(2 * compute_units // tiles, depth // shortest)
    elif side is None and 2 * tiles <= 3 * compute_units:
        # With about one tile for each unit there is less to gain, unless the tile stops to decode.
        if quantized_source(node.inputs[1]):
            pieces = 2 if depth >= 4096 else 1
        elif depth >= 8192:
            pieces = _filling_turns(tiles, depth, compute_units)
    if side is None and rows <= _THIN_ROWS:
        thin = min(4 * compute_units // tiles, depth // 512, _FEW_PIECES)
        pieces = max(pieces, power_of_two_below(thin))
    return pieces


def _small_tiles_suffice(node: Node, capabilities: Capabilities) -> bool:
    """Whether a thin product on matrix units is sooner done whole than in pieces and their sum.

    It is if it takes little longer than a launch, or has the columns to keep memory busy.
    """
    right, rows = node.inputs[1], node.shape[-2]
    if not capabilities.matrix_unit(right.dtype) or quantized_source(right):
        return False
    depth, units = right.shape[-2], capabilities.compute_units
    is_brief = rows <= _THIN_ROWS and depth <= 4096 and right.size <= _BRIEF * units
    return is_brief or (rows <= 32 and node.size // rows >= _BUSY_COLUMNS * units)


def _filling_turns(tiles: int, depth: int, compute_units: int) -> int:
    """The few pieces with which the last turn of the compute units leaves the fewest idle."""

    def time(pieces: int) -> float:
        count, length = _runs(depth, pieces, _DEPTH_GRANULE)
        turns = round_up(ceil_div(count * tiles, compute_units), 2)  # a unit runs two at once
        return turns * length + _PIECE_DEPTH * count * tiles / compute_units

    return min(range(2, _FEW_PIECES + 1), key=time)


def _pieces_for_cores(node: Node, cores: int) -> int:
    """The same for a CPU, where only a small result leaves cores idle."""
    return min(
        cores * _CORE_TILE // max(node.size, _CORE_TILE), node.inputs[0].shape[-1] // _CORE_DEPTH
    )


def _split_depth(node: Node, capabilities: Capabilities) -> Node:
    """Split-K: pieces of the inner dimension become a batch of products, which are then summed."""
    left, right, *choices = node.inputs
    axis, depth = len(node.shape) - 2, left.shape[-1]
    if capabilities.is_gpu:
        pieces = _depth_pieces(node, capabilities)
    else:
        pieces = _pieces_for_cores(node, capabilities.compute_units)
    if capabilities.max_loop_iterations:
        # Loops that the driver declines to unroll count too, so the margin is wide.
        pieces = max(pieces, ceil_div(depth, capabilities.max_loop_iterations // 32))
    if pieces < 2:
        return node
    left = build.swap_axes(_cut(left, axis + 1, pieces, 0, _DEPTH_GRANULE), axis, axis + 1)
    right = _cut(right, axis, pieces, 0, _DEPTH_GRANULE)
    partial = build.matmul(left, right, dtypes.accumulator(node.dtype), *choices)
    if (count := partial.shape[axis]) <= _FEW_PIECES:
        terms = (build.narrow(partial, axis, piece, 1) for piece in range(count))
        summed = functools.reduce(functools.partial(build.elementwise, "add"), terms)
    else:
        summed = _split_reduction(build.reduce(partial, "add", [axis]), capabilities)
    return build.cast(build.reshape(summed, node.shape), node.dtype)
