"""The functions that run work and report on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from lazyml.ir.node import Node
from lazyml.runtime.counters import Stats, totals
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.memory import bytes_in_use, pools
from lazyml.runtime.plan_cache import plan_cache
from lazyml.runtime.registry import opened_devices
from lazyml.tensor.realize import realize_nodes
from lazyml.tensor.tensor import Tensor


def nodes_by_device(tensors: Iterable[Tensor]) -> dict[Device, list[Node]]:
    result: dict[Device, list[Node]] = {}
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected tensors, one per argument, and got {type(tensor).__name__}")
        result.setdefault(tensor.device, []).append(tensor.node)
    return result


def realize(*tensors: Tensor) -> None:
    """Start computing the tensors together, so that they share kernels. It does not wait."""
    for device, nodes in nodes_by_device(tensors).items():
        realize_nodes(nodes, device)


def synchronize() -> None:
    """Wait until all work that has been started, on any device, has finished."""
    with lock:
        for device in opened_devices():
            device.synchronize()
            device.faults.check_unreported()


def empty_cache() -> None:
    """Give the memory that no tensor uses back to the drivers."""
    with lock:
        plan_cache.clear()
        for pool in pools():
            pool.trim()


def stats() -> Stats:
    """A snapshot of the counters, which cover all devices since the process began."""
    with lock:
        return dataclasses.replace(totals, bytes_in_use=bytes_in_use())


def reset_peak_bytes() -> None:
    """Start `stats().peak_bytes` again from the bytes now in use."""
    totals.peak_bytes = stats().bytes_in_use
