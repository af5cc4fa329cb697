"""Keeps plans and the sources of kernels in the disk cache, so that later processes start sooner.

An entry's key has all that the value is made from: the graph or the kernel, the device, and the
files of the compiler itself. LAZYML_CACHE_PLANS=0 is for programs that patch the compiler.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lazyml import edition
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Composite, Node, Op, topological
from lazyml.runtime import disk_cache, settings
from lazyml.schedule.encoding import EncodingError, Table
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan
from lazyml.schedule.snapshot import Snapshot

#: A smaller graph is planned in a few milliseconds, and storing its plan would not pay.
_MIN_NODES = 200

#: A plan whose equal kernels are one kernel. With it, for each node of each step, the position in
#: the snapshot of the node whose origin it has, or -1.
Packed = tuple[Plan, list[tuple[int, ...]]]


class Entry:
    """The place in the disk cache for what is made from a subject."""

    def __init__(self, kind: str, subject: Any, *context: object) -> None:
        """The reprs of `context` complete the key."""
        self._table = Table(subject)
        self._kind, self._key = kind, (json.dumps(self._table.rows), *context)

    def read(self) -> Any:
        """The value, or None."""
        if data := disk_cache.read(self._kind, *self._key):
            with _tolerating(ValueError, RecursionError):
                return self._table.decode(json.loads(data))
        return None

    def write(self, value: Any) -> None:
        with _tolerating():
            rows = json.dumps(self._table.encode(value), separators=(",", ":"))
            disk_cache.write(rows.encode(), self._kind, *self._key)


@contextlib.contextmanager
def _tolerating(*others: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (EncodingError, *others)
    try:
        yield
    except errors as error:
        settings.debug(1, f"the disk cache is passed over: {error}")


def entry(kind: str, subject: Any, capabilities: Capabilities, *context: object) -> Entry | None:
    """The entry for what a device makes of `subject`, or None if that is not to be stored."""
    if edition.FILES and (not settings.text("CACHE_PLANS") or settings.level("CACHE_PLANS")):
        with _tolerating():
            return Entry(kind, subject, _compiler(capabilities), *context)
    return None


@functools.lru_cache(maxsize=16)
def _compiler(capabilities: Capabilities) -> str:
    parts = edition.FILES, sys.version, np.__version__, Table(capabilities).rows
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def plan_for(
    snapshot: Snapshot, capabilities: Capabilities, make: Callable[[Snapshot, Capabilities], Plan]
) -> Plan:
    """The stored plan of a graph, or else that of `make`. The graph's origins have been marked."""
    is_large = _size(snapshot.nodes) >= _MIN_NODES
    place = entry("plans", subject_of(snapshot), capabilities) if is_large else None
    if place and (packed := place.read()):
        return unpack(packed, snapshot)
    plan = make(snapshot, capabilities)
    if place:
        with _tolerating():
            place.write(pack(plan, snapshot))
    return plan


def _size(nodes: list[Node]) -> int:
    """How many nodes there are once composites have been opened."""
    return len(nodes) + sum([_body_size(node.arg) for node in nodes if node.op is Op.COMPOSITE])


@functools.lru_cache(maxsize=256)
def _body_size(body: Composite) -> int:
    return _size(topological(body.results))


def subject_of(snapshot: Snapshot) -> Any:
    """All that planning reads of a graph. Of an origin, that is whether it is of a gradient."""
    gradients = [node.origin and node.origin[3] for node in snapshot.nodes]
    return snapshot.structure, snapshot.held, gradients


def pack(plan: Plan, snapshot: Snapshot) -> Packed:
    position = {id(node.origin): at for at, node in enumerate(snapshot.nodes)} | {id(None): -1}
    kernels: dict[object, Kernel] = {}
    steps = [
        replace(x, kernel=kernels.setdefault(x.kernel.signature, x.kernel)) for x in plan.steps
    ]
    try:
        origins = [
            tuple([position[id(x.origin)] for x in step.kernel.nodes]) for step in plan.steps
        ]
    except KeyError:
        raise EncodingError("a kernel has an origin that no node of its graph has") from None
    return replace(plan, steps=tuple(steps)), origins


def unpack(packed: Packed, snapshot: Snapshot) -> Plan:
    """The plan, with the source lines and modules of this graph."""
    plan, positions = packed
    origin_at = [*(node.origin for node in snapshot.nodes), None].__getitem__
    steps = (
        replace(step, kernel=step.kernel.with_origins(map(origin_at, some)))
        for step, some in zip(plan.steps, positions, strict=True)
    )
    return replace(plan, steps=tuple(steps))
