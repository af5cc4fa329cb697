"""Recognises elementwise work on equal sections of a product's rows, such as an LSTM's gates.

A *unit* is one place within the sections of a row. If no element of the work depends on the sums of
another unit than its own, a thread that has a unit's sums can do all of it. The scheduler and the
template both ask here, so that they agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from lazyml.ir.build import is_view
from lazyml.ir.node import Node, Op
from lazyml.ir.views import Span


def units_of(product: Node, nodes: Iterable[Node]) -> int | None:
    """The length of a section, for the work in `nodes`, inputs first. None if it mixes units."""
    rows, units = math.prod(product.shape[:-1]), product.shape[-1]
    reached = {product}
    for node in nodes:
        if reached.isdisjoint(node.inputs):
            continue
        reached.add(node)
        if node.op is Op.ELEMENTWISE or is_view(node, "reshape"):
            continue
        if (cuts := _cuts(node)) is None or math.prod(node.shape[:-1]) != rows:
            return None
        units = math.gcd(units, node.shape[-1], *cuts)
    return units


def _cuts(node: Node) -> list[int] | None:
    """If `node` only slices, pads or joins along the last axis: the starts and lengths in that."""
    if node.op is Op.CONCAT and node.arg == len(node.shape) - 1:
        return [piece.shape[-1] for piece in node.inputs]
    if not (is_view(node, "slice") or is_view(node, "embed")):
        return None
    *leading, last = node.arg.parameters
    whole = [Span(0, 1, extent) for extent in node.shape[:-1]]
    keeps_rows = leading == whole and node.inputs[0].shape[:-1] == node.shape[:-1]
    return [last.low, last.length] if keeps_rows and last.step == 1 and not last.granule else None
