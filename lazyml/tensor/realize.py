"""Running pending work, and moving values between the host and a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lazyml import ambient
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.numpy import formats
from lazyml.tensor import pending
from lazyml.tensor.launching import launch, pending_roots

Array = np.ndarray[Any, np.dtype[Any]]


def realize_nodes(nodes: Iterable[Node], device: Device) -> None:
    """Start the work that these nodes need, as a read does."""
    if ambient.trace.get() is not None:
        return  # a captured function is one plan, which runs when it returns
    for region in ambient.regions.get():
        nodes = [node for node in nodes if not region.withholds(node)]
    with lock:
        if roots := pending_roots(nodes):
            launch(roots, device)
            pending.backlogs[device].restart()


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
    if (trace := ambient.trace.get()) is not None:
        trace.note_upload(node, data)
    return node


def announce_read(node: Node) -> None:
    """Raise if a running transform has no value for `node`. A trace ends here."""
    for region in reversed(ambient.regions.get()):
        if reason := region.withholds(node):
            raise RuntimeError(reason)
    if (trace := ambient.trace.get()) is not None:
        trace.give_up("it reads the value of a tensor")


def download(node: Node, device: Device) -> Array:
    """Compute a node, wait for it, and copy it to the host. An index fault is raised here."""
    announce_read(node)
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


def start_download(node: Node, device: Device) -> Callable[[], Array]:
    """Begin to read a few numbers of a NumPy dtype, and return the function that gives them.

    Work that is started in between keeps the device busy, and does not hold the numbers up.
    """
    announce_read(node)
    with lock:
        realize_nodes([node], device)
        result = np.empty(node.shape, node.dtype.storage.dtype)
        data = result.reshape(-1).view(np.uint8)
        finish = device.start_download(under_reshapes(node).value, data)

    @functools.cache
    def read(held: Node = node) -> Array:  # no plan overwrites the buffer of a node that is held
        with lock:
            finish()
        return result

    return read
