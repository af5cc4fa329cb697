"""Rewrites a SORT as routines.

Each element becomes one uint64, with its key above its position. These are all distinct, so any
way of sorting them is stable. Long rows get a radix sort. When only the first few are wanted, most
of a row is never sorted.
"""

from __future__ import annotations

import math

from lazyml.ir import build, dtypes
from lazyml.ir.build import apply
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Addressing, Node, Op
from lazyml.ir.orders import keys_of, values_of
from lazyml.ir.sizes import ceil_div, power_of_two_above, power_of_two_below, round_up
from lazyml.ir.sorts import RadixPass, SortRows
from lazyml.ir.totals import Tally

#: From this many elements, sorting less is worth more kernels.
_MANY = 1 << 20


def short_row(capabilities: Capabilities) -> int:
    """How many keys one workgroup sorts by comparing them."""
    return min(1024, power_of_two_below(capabilities.max_shared_bytes // 8))


def sort(node: Node, capabilities: Capabilities) -> Node:
    """Sorts of one tensor differ only in their last nodes, so they share the rest."""
    (source,), count = node.inputs, node.shape[-1]
    rows = build.reshape(source, (math.prod(source.shape[:-1]), source.shape[-1]))
    bits = 8 * rows.dtype.itemsize

    def turned(keys: Node) -> Node:
        return apply("bitwise_xor", keys, (1 << bits) - 1) if node.arg.descending else keys

    keys = turned(keys_of(rows))
    if not node.arg.gives_values or bits > 32 or rows.dtype.is_format:
        positions = sorted_positions(keys, count, bits, capabilities)
        result = _pick(rows, positions) if node.arg.gives_values else positions
        return build.reshape(result, node.shape)
    # Fetching values from all over a long row is slow, and most can be told from their keys.
    packed = _least(_packed(keys), count, bits, capabilities)
    keys = turned(build.cast(apply("right_shift", packed, 32), dtypes.uint32))
    result, doubt = values_of(keys, rows.dtype)
    if doubt is not None:
        fetched = _pick(rows, apply("where", doubt, _positions(packed), 0))
        result = apply("where", doubt, fetched, result)
    return build.reshape(result, node.shape)


def sorted_positions(keys: Node, count: int, bits: int, capabilities: Capabilities) -> Node:
    """Where the `count` least keys of each row of a matrix are, in order."""
    if bits <= 32:
        return _positions(_least(_packed(keys), count, bits, capabilities))
    low = build.cast(apply("bitwise_and", keys, 0xFFFFFFFF), dtypes.uint32)
    order = sorted_positions(low, keys.shape[1], 32, capabilities)
    high = build.cast(apply("right_shift", _pick(keys, order), 32), dtypes.uint32)
    return _pick(order, sorted_positions(build.boundary(high), count, bits - 32, capabilities))


def _packed(keys: Node) -> Node:
    high, low = (build.cast(x, dtypes.uint64) for x in (keys, build.iota(keys.shape, 1)))
    return apply("bitwise_or", apply("left_shift", high, 32), low)


def _positions(packed: Node) -> Node:
    return build.cast(apply("bitwise_and", packed, 0x7FFFFFFF), dtypes.int32)


def _pick(rows: Node, columns: Node) -> Node:
    return Node(Op.GATHER, (rows, columns), columns.shape, rows.dtype, Addressing((0, None)))


def _least(packed: Node, count: int, bits: int, capabilities: Capabilities) -> Node:
    """The `count` least of each row, in order.

    If a row is cut into groups, those lie in the `count` groups whose minima are least. Each is
    cut again, and so on down to single elements. Only the first cut reads the whole row.
    """
    rows, length = packed.shape
    most = short_row(capabilities)
    if 4 * count > most:
        most = 2 * math.isqrt(length * count) if length >= 256 * count else length
    elif packed.size >= _MANY:
        most = min(most, power_of_two_above(max(math.isqrt(length * count), 8 * count, 32)))
    if length <= most:
        return build.narrow(_sorted(packed, [(32, bits)], capabilities), 1, 0, count)

    def best(groups: Node) -> Node:
        minima = build.reshape(build.reduce(groups, "minimum", [2]), groups.shape[:2])
        fields = [(0, length.bit_length()), (32, bits)]
        return build.narrow(_sorted(minima, fields, capabilities), 1, 0, count)

    size = power_of_two_above(ceil_div(length, most))
    packed = build.pad(packed, 1, 0, -length % size, dtypes.uint64.highest)
    found = best(build.reshape(packed, (rows, ceil_div(length, size), size)))
    while size > 1:
        starts = build.reshape(apply("bitwise_and", _positions(found), -size), (rows, count, 1))
        members = _pick(packed, apply("add", starts, build.iota((size,), 0)))
        parts = min(size, power_of_two_below(most // count))
        size //= parts
        found = best(build.reshape(members, (rows, count * parts, size)))
    return found


def _sorted(packed: Node, fields: list[tuple[int, int]], capabilities: Capabilities) -> Node:
    """Sort rows. `fields` has the (lowest bit, bits) that are not yet in order, lowest first."""
    length = packed.shape[1]
    if length < 2:
        return packed
    if length <= short_row(capabilities) or not capabilities.is_gpu:
        return SortRows()(packed)[0]
    digit = 8 if capabilities.max_shared_bytes >= 8192 else 4
    each = next((n for n in (15, 9) if capabilities.holds(8 * n + 32, 256)), 3)
    # Beside its keys, a thread has counters, and the workgroup a table of digits and its scans.
    room = (capabilities.max_shared_bytes - (4 << digit) - 256) // (8 * each + 40)
    limit = 64 if capabilities.emulated else capabilities.max_workgroup_size
    threads = power_of_two_below(min(room, limit, 1 << digit))
    for low, bits in fields:
        if length <= threads * each:
            (packed,) = RadixPass(low, round_up(bits, 4), threads, each)(packed)
            continue
        for at in range(low, low + bits, digit):
            packed = _radix_pass(packed, RadixPass(at, digit, threads, each))
    return packed


def _radix_pass(packed: Node, how: RadixPass) -> Node:
    digits = apply("bitwise_and", apply("right_shift", packed, how.low), (1 << how.bits) - 1)
    ones = build.full(packed.shape, 1, dtypes.int32)
    (counts,) = Tally(how.tile, 1 << how.bits)(build.cast(digits, dtypes.int32), ones)
    return how(packed, counts, build.scan(build.swap_axes(counts, 1, 2), "add", 2))[0]
