"""Turns the later terms of a long sum of zero-padded slices into in-place updates.

The gradient of `x[t]` is as large as `x`, and zero but for one row. A loop over `t` adds one of
these for each row, which as elementwise work takes time that is quadratic in the loop's length.
"""

from __future__ import annotations

from lazyml.ir import build, views
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op

#: This many terms stay one elementwise kernel, as those of a split into heads or gates do.
_FUSED_TERMS = 8
#: A term in place takes two launches. These pay if they spare this many elements: on a processor,
#: and for each compute unit of a GPU. On an H200 the two ways meet at 28 million elements.
_SPARED_ON_HOST = 1 << 14
_SPARED_PER_UNIT = 1 << 18


def add_in_place(node: Node, capabilities: Capabilities) -> Node:
    """Rewrite `total + padded slice` as an update of `total`, if the sum is long."""
    spared = _SPARED_PER_UNIT * capabilities.compute_units
    if capabilities.emulated or not capabilities.is_gpu:
        spared = _SPARED_ON_HOST
    if (found := _terms(node, spared)) is None or not _is_long(found[0], spared):
        return node
    total, padded = found
    part, *offsets = padded.inputs
    where = views.slice_of(node.shape, padded.arg.parameters)
    values = build.elementwise("add", build.view(total, where, *offsets), part)
    return Node(Op.UPDATE, (total, values, *offsets), node.shape, node.dtype, where)


def _terms(node: Node, spared: int) -> tuple[Node, Node] | None:
    """If `node` is `total + padded slice`, those two operands."""
    if node.op is Op.ELEMENTWISE and node.arg == "add":
        for total, padded in (node.inputs, node.inputs[::-1]):
            if total.shape == node.shape and _is_sparse(padded, spared):
                return total, padded
    return None


def _is_sparse(node: Node, spared: int) -> bool:
    """Whether `node` is a zero-padded slice with at least `spared` zeros, and mostly zeros."""
    if not build.is_view(node, "embed"):
        return False
    size, spans = node.inputs[0].size, node.arg.parameters
    pairs = zip(spans, node.shape, strict=True)
    inside = all(span.low >= 0 and span.low + span.reach < extent for span, extent in pairs)
    return inside and node.size >= max(size * _FUSED_TERMS, size + spared)


def _is_long(total: Node, spared: int) -> bool:
    """Whether `total` already has `_FUSED_TERMS` padded terms, or is already updated in place."""
    for _ in range(_FUSED_TERMS):
        if total.op is Op.UPDATE:
            return True
        if (found := _terms(total, spared)) is None:
            return False
        total = found[0]
    return True
