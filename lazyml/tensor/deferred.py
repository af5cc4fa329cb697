"""Lists tensors that each training step writes and no loss needs, such as running statistics.

Left pending, they would keep each step's activations alive. So an optimiser's step computes them
along with the weights.
"""

from __future__ import annotations

import weakref

from lazyml import ambient
from lazyml.ir.node import Node, Op
from lazyml.runtime.lock import lock
from lazyml.tensor.tensor import Tensor

#: By id: each tensor, and the value that it had when it was listed, if that was pending. Entries
#: have no callback, in which a Ctrl-C would be swallowed.
_waiting: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Node] | None]] = {}


def compute_with_next_step(tensor: Tensor) -> None:
    """List a tensor that is about to be written."""
    if ambient.trace.get() is None:
        with lock:
            if (entry := _waiting.get(id(tensor))) is None or entry[0]() is not tensor:
                start = None if tensor._node.op is Op.BUFFER else weakref.ref(tensor._node)
                _waiting[id(tensor)] = weakref.ref(tensor), start


def pending_starts() -> list[Tensor]:
    """The values that the listed tensors had before, of those that were pending."""
    with lock:
        pairs = [(known(), start()) for known, start in _waiting.values() if start]
    return [Tensor(node, x._device) for x, node in pairs if x is not None and node is not None]


def take_waiting() -> list[Tensor]:
    if not _waiting or ambient.trace.get() is not None:
        return []
    with lock:
        tensors = [tensor for known, _ in _waiting.values() if (tensor := known()) is not None]
        _waiting.clear()
    return tensors
