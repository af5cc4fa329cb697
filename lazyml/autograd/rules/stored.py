"""Stores each gradient once, between the backward pass and the optimiser.

Unscaling, clipping and the update then fuse with each other, and not into the epilogue of the
product that computes the gradient.
"""

from __future__ import annotations

from lazyml.ir.node import Op
from lazyml.ops.movement import contiguous
from lazyml.schedule.node_kinds import is_widening_cast
from lazyml.tensor.tensor import Tensor

#: Unscaling and clipping add at most this many nodes.
_MAX_DEPTH = 12
_ELEMENTWISE, _STORED = Op.ELEMENTWISE, (Op.BOUNDARY, Op.BUFFER)


def is_stored(gradient: Tensor) -> bool:
    """Whether it is a value that is stored anyway, scaled or clipped at most."""
    node = gradient.node
    for _ in range(_MAX_DEPTH):
        if node.op is not _ELEMENTWISE or any(source.shape for source in node.inputs[1:]):
            break
        node = node.inputs[0]
    return node.op in _STORED


def stored(gradient: Tensor) -> Tensor:
    return gradient if is_stored(gradient) else contiguous(gradient)


def before_widening(gradient: Tensor) -> Tensor:
    """The same values in half the bytes, if they come from a product under autocast."""
    node = gradient.node
    return Tensor(node.inputs[0], gradient.device) if is_widening_cast(node) else gradient
