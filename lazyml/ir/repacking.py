"""The graph by which a device moves the bits of ggml's blocks into planes, as `to_fields` does."""

from __future__ import annotations

import functools

from lazyml.ir import build, dtypes
from lazyml.ir.blocks import BlockFormat, Field, Plane
from lazyml.ir.ggml import LAYOUTS, Stripes
from lazyml.ir.node import Composite, Node, Op


@functools.cache
def repacking(format: BlockFormat, count: int) -> Composite:
    """From the bytes of `count` blocks, a multiple of 4, to the words of each plane."""
    rows = Node(Op.BUFFER, (), (count, format.block_bytes), dtypes.uint8)
    planes = [_words(format, plane, rows) for plane in format.layout]
    return Composite(f"repack_{format}", (rows,), tuple(planes))


def _words(format: BlockFormat, plane: Plane, rows: Node) -> Node:
    entries, *others = (_entries(format, field, rows) for field in plane.fields)
    for second in others:
        second = build.apply("left_shift", second, plane.fields[0].bits)
        entries = build.apply("bitwise_or", entries, second)
    step, count = plane.runs * plane.bits, entries.size * plane.bits // 32
    starts = build.reshape(_arange(range(0, step, plane.bits)), (plane.runs, 1))
    shifts = build.apply("add", starts, _arange(range(0, 32, step)))
    placed = build.apply("left_shift", build.reshape(entries, (count, *plane.word_shape)), shifts)
    return build.reshape(build.reduce(placed, "add", [1, 2]), (count,))


def _entries(format: BlockFormat, field: Field, rows: Node) -> Node:
    source, length = LAYOUTS[format.name][field.name], format.block_size // field.span
    parts = [
        build.pad(_bits(stripes, rows), 1, stripes.first, length - stripes.entries.stop)
        for stripes in source.stripes
    ]
    entries = functools.reduce(functools.partial(build.apply, "bitwise_or"), parts)
    if source.added:
        total = build.apply("add", entries, source.added % (1 << field.bits))
        return build.apply("bitwise_and", total, (1 << field.bits) - 1)
    return entries


def _bits(stripes: Stripes, rows: Node) -> Node:
    """What some stripes give to each of their entries."""
    start, runs, run, shifts, width, place, _ = stripes
    count = rows.shape[0]
    data = build.reshape(build.narrow(rows, 1, start, runs * run), (count, runs, 1, run))
    found = build.cast(data, dtypes.uint32)
    if width < 8:
        amounts = build.reshape(_arange(shifts), (len(shifts), 1))
        found = build.apply("bitwise_and", build.apply("right_shift", found, amounts), stripes.mask)
    if place:
        found = build.apply("left_shift", found, place)
    return build.reshape(found, (count, found.size // count))


def _arange(numbers: range) -> Node:
    if len(numbers) == 1:
        return build.constant(numbers.start, dtypes.uint32)
    counts = build.cast(build.iota((len(numbers),), 0), dtypes.uint32)
    return build.apply("add", build.apply("multiply", counts, numbers.step), numbers.start)
