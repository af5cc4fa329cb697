"""Bounds the work, and the memory, that a tensor can have pending.

A clock ticks once per operation and once per 16 KiB that is allocated for an input, and each node
knows the reading at which its oldest pending ancestor was built. That age costs one comparison per
operation and is an upper bound, so the graph is only measured when the age passes the limit.
"""

from __future__ import annotations

import math
from contextvars import ContextVar

from lazyml.ir.node import Node, Op, has_several_results
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.schedule.snapshot import take_snapshot

LIMIT = 24_000
BYTES_PER_TICK = 1 << 14
#: Inputs that would be freed if the work ran are worth running it for once they pass this.
_MAX_PINNED_BYTES = 128 << 20
#: On a device with less memory than this, bytes weigh more in proportion.
_AMPLE_MEMORY = 2 << 30

clock: float = 0
#: True while a graph must stay whole, as it must while a function is traced.
suspended: ContextVar[bool] = ContextVar("flush_suspended", default=False)


def note_input(nbytes: int, device: Device) -> None:
    global clock
    clock += _weight(nbytes, device) // BYTES_PER_TICK


def _weight(nbytes: int, device: Device) -> int:
    memory = device.info.memory_bytes
    return nbytes * _AMPLE_MEMORY // memory if 0 < memory < _AMPLE_MEMORY else nbytes


def bound(node: Node, device: Device) -> None:
    """Run the work under `node` if there is too much of it, and otherwise correct its age."""
    from lazyml.tensor.realize import realize_nodes

    if suspended.get() or node.op in (Op.VIEW, Op.SORT) or has_several_results(node):
        return
    with lock:
        if _too_much(node, device):
            realize_nodes([node], device)


def _too_much(root: Node, device: Device) -> bool:
    snapshot = take_snapshot([root])
    operations = [node for node in snapshot.nodes if node.born != math.inf]
    pinned = sum(
        node.nbytes
        for node, held in zip(snapshot.nodes, snapshot.held, strict=True)
        if node.op is Op.BUFFER and not held
    )
    for node in operations:
        node.born = clock - len(operations)
    # A result that is larger than what it frees is better left to fuse with its reader.
    frees_much = pinned > 4 * root.nbytes and _weight(pinned, device) > _MAX_PINNED_BYTES
    return len(operations) > LIMIT // 2 or frees_much
