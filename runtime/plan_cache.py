"""The plans that have been made, by the structure of their graphs."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from lazyml.ir.node import source_line
from lazyml.runtime import settings
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.launcher import Launcher
from lazyml.runtime.timing import listeners
from lazyml.schedule.attribution import Origins
from lazyml.schedule.plan import Plan
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import Snapshot

#: The cache's bounds, in plans and in their graphs' nodes.
_MAX_PLANS = 512
_MAX_NODES = 400_000

_has_check = settings.watcher("CHECK")


@dataclass(eq=False)
class _Entry:
    key: Hashable
    launcher: Launcher
    size: int
    #: As it was made. The launcher's may name the lines of a later graph.
    plan: Plan
    origins: Origins


class _PlanCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        #: The least recently used first. It is kept apart because a key takes long to hash.
        self._order: OrderedDict[_Entry, None] = OrderedDict()
        self._nodes = 0

    def launcher(self, snapshot: Snapshot, device: Device) -> Launcher:
        """For a graph that runs now. Within a profile, its plan names this graph's lines."""
        entry = self._entry(snapshot, device)
        if listeners:
            entry.launcher.plan = entry.origins.applied(entry.plan, snapshot.nodes)
        return entry.launcher

    def own_launcher(self, snapshot: Snapshot, device: Device) -> Launcher:
        """For a caller that keeps it. Its plan names this graph's lines for good."""
        entry = self._entry(snapshot, device)
        launcher = copy.copy(entry.launcher)
        launcher.plan = entry.origins.applied(entry.plan, snapshot.nodes)
        return launcher

    def _entry(self, snapshot: Snapshot, device: Device) -> _Entry:
        key: Hashable = (device, snapshot.structure, snapshot.held)
        if _has_check() and settings.level("CHECK"):
            # A checked plan names lines, so it serves only graphs that the same lines built.
            key = (key, *(source_line(node.origin) for node in snapshot.nodes))
        if entry := self._entries.get(key):
            self._order.move_to_end(entry)
            return entry
        origins = Origins(snapshot.nodes)
        plan = make_plan(snapshot, device.capabilities)
        entry = _Entry(key, Launcher(plan, device), len(snapshot.nodes), plan, origins)
        with Uninterrupted():  # a Ctrl-C would be swallowed by the finalisers of evicted plans
            self._entries[key], self._order[entry] = entry, None
            self._nodes += entry.size
            while len(self._order) > _MAX_PLANS or (self._nodes > _MAX_NODES and self._order):
                self._nodes -= self._entries.pop(self._order.popitem(last=False)[0].key).size
        return entry

    def clear(self) -> None:
        with Uninterrupted():
            self._entries.clear()
            self._order.clear()
            self._nodes = 0


plan_cache = _PlanCache()
