"""The plans that have been made, by the structure of their graphs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from lazyml.ir.node import source_line
from lazyml.runtime import settings
from lazyml.runtime.device import Device
from lazyml.runtime.launcher import Launcher
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import Snapshot

#: The cache's bounds, in plans and in their graphs' nodes.
_MAX_PLANS = 512
_MAX_NODES = 400_000

_has_check = settings.watcher("CHECK")


class _PlanCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Hashable, Launcher, int]] = OrderedDict()
        self._nodes = 0

    def launcher(self, snapshot: Snapshot, device: Device) -> Launcher:
        key: Hashable = (device, snapshot.structure, snapshot.held)
        if _has_check() and settings.level("CHECK"):
            # A checked plan names lines, so it serves only graphs that the same lines built.
            key = (key, *(source_line(node.origin) for node in snapshot.nodes))
        if entry := self._entries.get(key):
            self._entries.move_to_end(entry[0])  # the stored key compares by identity
            return entry[1]
        launcher = Launcher(make_plan(snapshot, device.capabilities), device)
        self._entries[key] = (key, launcher, len(snapshot.nodes))
        self._nodes += len(snapshot.nodes)
        while len(self._entries) > _MAX_PLANS or (self._nodes > _MAX_NODES and self._entries):
            self._nodes -= self._entries.popitem(last=False)[1][2]
        return launcher

    def clear(self) -> None:
        self._entries.clear()
        self._nodes = 0


plan_cache = _PlanCache()
