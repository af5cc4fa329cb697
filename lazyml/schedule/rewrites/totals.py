"""Cuts a GPU's scans, compactions and histograms into stages, so no workgroup waits for another."""

from __future__ import annotations

from lazyml.ir import build, dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.elementwise import identity
from lazyml.ir.frame import Frame
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div, round_up
from lazyml.ir.totals import Accumulate, Compact, Tally

#: One thread scans a row up to this long, and a column in blocks of this many elements.
_SHORT_ROW, _COLUMN_BLOCK = 16, 64
#: Blocks of a row are multiples of the first, and no longer than the second.
_LEAST_BLOCK, _LONGEST_BLOCK = 2048, 1 << 16


def _block(size: int, workgroups: int) -> int:
    return min(round_up(ceil_div(size, workgroups), _LEAST_BLOCK), _LONGEST_BLOCK)


def split_scan(node: Node, capabilities: Capabilities) -> Node:
    frame = Frame.of_reduction(node)
    if not frame.rows_are_contiguous:
        return _scan_columns(node)
    if frame.length <= _SHORT_ROW:
        return node
    rows = build.reshape(node.inputs[0], (frame.rows, frame.length))
    return build.reshape(_scan_rows(rows, node.arg.combine, capabilities.compute_units), node.shape)


def _scan_rows(source: Node, combine: str, units: int) -> Node:
    """Reduce each block, scan those totals, and scan each block from the total before it."""
    rows, length = source.shape
    block, start = _block(source.size, 64 * units), identity(combine, source.dtype)
    count = ceil_div(length, block)
    if count == 1 or length <= (_LONGEST_BLOCK if rows >= 2 * units else 8 * _LEAST_BLOCK):
        return Accumulate(length, combine)(source)[0]
    # The last block's total is not needed, so all the others are whole.
    whole = build.reshape(build.narrow(source, 1, 0, (count - 1) * block), (rows, count - 1, block))
    totals = build.reshape(build.reduce(whole, combine, [2]), (rows, count - 1))
    before = _scan_rows(build.pad(totals, 1, 1, 0, start), combine, units)
    return Accumulate(block, combine)(source, before)[0]


def _scan_columns(node: Node) -> Node:
    """Scan blocks, scan their totals, and combine each block with the total before it."""
    combine, (axis,) = node.arg
    extent = node.shape[axis]
    if extent <= 4 * _COLUMN_BLOCK:
        return node
    start, count = identity(combine, node.dtype), ceil_div(extent, _COLUMN_BLOCK)
    padded = build.pad(node.inputs[0], axis, 0, count * _COLUMN_BLOCK - extent, start)
    blocks = (*node.shape[:axis], count, _COLUMN_BLOCK, *node.shape[axis + 1 :])
    local = build.scan(build.reshape(padded, blocks), combine, axis + 1)
    totals = build.narrow(local, axis + 1, _COLUMN_BLOCK - 1, 1)
    totals = _scan_columns(build.scan(totals, combine, axis))
    combined = build.elementwise(combine, build.pad(totals, axis, 1, -1, start), local)
    return build.narrow(build.reshape(combined, padded.shape), axis, 0, extent)


def compact(result: Node) -> Node:
    """Count each block's flags first. The last running total is the routine's second result."""
    (flags,), block = result.inputs[0].inputs, result.inputs[0].arg.block
    *batch, length = flags.shape
    axis, count = len(batch), ceil_div(length, block)
    ones = build.pad(build.cast(flags, dtypes.int32), axis, 0, -length % min(block, length))
    sums = build.reduce(build.reshape(ones, (*batch, count, min(block, length))), "add", [axis + 1])
    ends = build.reshape(sums, (*batch, count))
    ends = build.scan(ends, "add", axis) if count > 1 else ends
    if result.arg == 0:
        return Compact(block)(flags, ends)[0]
    return build.reshape(build.narrow(ends, axis, count - 1, 1), batch)


def split_histogram(node: Node, capabilities: Capabilities) -> Node:
    """Add many integers into a short vector by blocks, each of which counts in shared memory."""
    base, values, *indices = node.inputs
    if (
        node.arg != ((None,), "add")
        or node.dtype is not dtypes.int32
        or 8 * base.size > capabilities.max_shared_bytes
        or values.size < max(16 * base.size, 8 * _LEAST_BLOCK)
    ):
        return node
    block = max(_block(values.size, 8 * capabilities.compute_units), 4 * base.size)
    (sums,) = Tally(block, base.size)(*(build.reshape(x, (x.size,)) for x in (*indices, values)))
    return build.elementwise("add", base, build.reshape(build.reduce(sums, "add", [0]), base.shape))
