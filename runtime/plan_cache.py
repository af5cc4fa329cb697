"""The cache of plans, keyed by the structure of their graphs.

A graph is looked up twice: by its own key, and then by a key that ignores the holders that make no
difference to the plan, which takes longer to work out. A large graph that is new to this process
may still have a plan on disk: see `stored.py`.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Hashable

from lazyml.ir.collector import collector_paused
from lazyml.ir.node import source_line
from lazyml.runtime import settings, stored
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.launcher import Launcher
from lazyml.runtime.lru import LruCache
from lazyml.runtime.timing import listeners
from lazyml.schedule.plan import Plan
from lazyml.schedule.reports.attribution import Origins
from lazyml.schedule.retention import plainly_held
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import Snapshot

#: The cache's bounds, in plans and in their graphs' nodes.
_MAX_PLANS = 512
_MAX_NODES = 400_000

_has_check = settings.watcher("CHECK")


@dataclasses.dataclass(eq=False)
class _Entry:
    #: The key with only the holders that matter.
    key: Hashable
    #: The own key of the latest graph that used this plan.
    latest_key: Hashable
    launcher: Launcher
    #: The plan as it was made. The launcher's copy may name the source lines of a later graph.
    plan: Plan
    origins: Origins


class _PlanCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        #: Decides what to evict. It is keyed by entry because a graph's key takes long to hash.
        self._recent: LruCache[_Entry, None] = LruCache(_MAX_PLANS, _MAX_NODES)

    def launcher(self, snapshot: Snapshot, device: Device) -> Launcher:
        """The launcher for a graph that is about to run, planned now if it is new.

        While a profile is active, its plan is relabelled with this graph's source lines.
        """
        entry = self._entry(snapshot, device)
        if listeners:
            entry.launcher.plan = entry.origins.applied(entry.plan, snapshot.nodes)
        return entry.launcher

    def own_launcher(self, snapshot: Snapshot, device: Device) -> Launcher:
        """A launcher for the caller to keep, labelled for good with this graph's source lines."""
        entry = self._entry(snapshot, device)
        launcher = copy.copy(entry.launcher)
        launcher.plan = entry.origins.applied(entry.plan, snapshot.nodes)
        return launcher

    def _entry(self, snapshot: Snapshot, device: Device) -> _Entry:
        key = _key(snapshot, device)
        if entry := self._entries.get(key):
            self._recent.touch(entry)
            return entry
        snapshot = plainly_held(snapshot)
        plain = _key(snapshot, device)
        if entry := self._entries.get(plain):
            with Uninterrupted():
                if entry.key is not entry.latest_key:
                    del self._entries[entry.latest_key]
                entry.latest_key, self._entries[key] = key, entry
                self._recent.touch(entry)
            return entry
        with collector_paused():
            origins = Origins(snapshot.nodes)
            plan = stored.plan_for(snapshot, device.capabilities, make_plan)
            launcher = Launcher(plan, device, scalars=plan.scalar_values(snapshot.nodes))
        entry = _Entry(plain, plain if key == plain else key, launcher, plan, origins)
        with Uninterrupted():  # a Ctrl-C would be swallowed by the finalisers of evicted plans
            self._add(entry, len(snapshot.nodes))
        return entry

    def _add(self, entry: _Entry, nodes: int) -> None:
        self._entries[entry.key] = self._entries[entry.latest_key] = entry
        for evicted in self._recent.put(entry, None, weight=nodes):
            del self._entries[evicted.key]
            self._entries.pop(evicted.latest_key, None)

    def clear(self) -> None:
        with Uninterrupted():
            self._entries.clear()
            self._recent.clear()


def _key(snapshot: Snapshot, device: Device) -> Hashable:
    key = (device, snapshot.structure, snapshot.held)
    if _has_check() and settings.level("CHECK"):
        # A checked plan names lines, so it serves only graphs that the same lines built.
        return key, *(source_line(node.origin) for node in snapshot.nodes)
    return key


plan_cache = _PlanCache()
