"""What operations ask of the transforms that are running; see `ambient/region.py`."""

from __future__ import annotations

from lazyml import ambient
from lazyml.ir import build
from lazyml.ir.node import Node
from lazyml.tensor.tensor import Tensor


def own_positions(positions: Tensor) -> Tensor:
    """Move the uint32 positions 0, 1, 2, ... of a draw, so that no two samples share one."""
    count = int(positions.size)
    for region in reversed(ambient.regions.get()):
        if (drawing := region.drawing()) is not None:
            sample, samples = drawing
            first = build.apply("multiply", sample, count)
            positions = Tensor(build.elementwise("add", positions.node, first), positions.device)
            count *= samples
    return positions


def is_shared(node: Node, among: Node) -> bool:
    """Whether `vmap` has one value of `node` for all samples, and one of `among` for each."""
    return any(x.withholds(among) and not x.withholds(node) for x in ambient.regions.get())
