"""Running pending work, and moving values between the host and a device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.launcher import Launcher
from lazyml.runtime.lock import lock
from lazyml.runtime.numpy import formats
from lazyml.runtime.plan_cache import plan_cache
from lazyml.schedule.snapshot import take_snapshot
from lazyml.tensor import pending, tracing

Array = np.ndarray[Any, np.dtype[Any]]
_VIEW, _STORED = Op.VIEW, (Op.BUFFER, Op.DEQUANTIZE)


def pending_roots(nodes: Iterable[Node]) -> list[Node]:
    """What has to be computed for `nodes`. A reshape of a buffer is free, and stays a view.

    A quantised tensor is as computed as it will ever be.
    """
    bare = [under_reshapes(node) if node.op is _VIEW else node for node in nodes]
    return [node for node in bare if node.op not in _STORED]


def realize_nodes(nodes: Iterable[Node], device: Device) -> None:
    if tracing.active.get() is not None:
        return  # a captured function is one plan, which runs when it returns
    with lock:
        if roots := pending_roots(nodes):
            _realize(roots, device)
            pending.backlogs[device].restart()


def run_unasked(nodes: Iterable[Node], device: Device) -> None:
    """Run work that no read has asked for, and that therefore reports no index fault."""
    if roots := pending_roots(nodes):
        muted = device.faults.muted
        try:
            device.faults.muted = True
            _realize(roots, device)
        finally:
            device.faults.muted = muted


def _realize(roots: list[Node], device: Device) -> None:
    snapshot = take_snapshot(roots)
    launcher = plan_cache.launcher(snapshot, device)
    if launcher.plan.overwritten:
        with Uninterrupted():
            _run(launcher, snapshot.nodes)
    else:  # it can simply run again
        _run(launcher, snapshot.nodes)


def _run(launcher: Launcher, graph: list[Node]) -> None:
    plan = launcher.plan
    slots = launcher.run(
        [graph[at].value for at in plan.inputs], [graph[at].value for at in plan.scalars]
    )
    for at, slot in plan.results:
        graph[at].settle(slots[slot])
    for at in plan.dropped:
        graph[at].recomputed = True


def upload(array: Array, dtype: DType, device: Device) -> Node:
    """A buffer node with a copy of `array`, which has the host type of `dtype`."""
    if dtype.is_format:
        array = formats.encode(array, dtype)
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    with lock:
        buffer = device.allocate(data.size)
        if data.size:
            device.upload(buffer, data)
    node = Node(Op.BUFFER, (), array.shape, dtype, None, buffer)
    if (trace := tracing.active.get()) is not None:
        trace.note_upload(node, data)
    return node


def download(node: Node, device: Device) -> Array:
    if (trace := tracing.active.get()) is not None:
        trace.refuse_read()
    if under_reshapes(node).op is Op.DEQUANTIZE:
        node = Node(Op.ELEMENTWISE, (node,), node.shape, node.dtype, "cast")  # a passing copy
    with lock:
        realize_nodes([node], device)
        result = np.empty(node.shape, node.dtype.storage.dtype)
        buffer = under_reshapes(node).value
        if result.size:
            device.download(buffer, result.reshape(-1).view(np.uint8))
        device.faults.check(buffer)
    return formats.decode(result, node.dtype) if node.dtype.is_format else result
