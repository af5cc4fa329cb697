"""The plan cache, and the running of a plan on buffers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence

from lazyml.errors import DeviceError
from lazyml.ir.dtypes import Number
from lazyml.ir.node import source_line
from lazyml.runtime import settings
from lazyml.runtime.counters import totals
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.dump import dump_plan
from lazyml.runtime.host_steps import InterruptedPlan, on_host
from lazyml.runtime.memory import Buffer
from lazyml.schedule.cost import bytes_moved
from lazyml.schedule.plan import Plan
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import Snapshot

#: The cache's bounds, in plans and in their graphs' nodes.
_MAX_PLANS = 512
_MAX_NODES = 400_000

#: Called after each run with the device's seconds per step. While there is one, runs are timed.
listeners: list[Callable[[Device, Plan, list[float]], None]] = []

_has_debug, _has_check = settings.watcher("DEBUG"), settings.watcher("CHECK")


class Launcher:
    """A plan that is ready to run on a device."""

    def __init__(self, plan: Plan, device: Device, specialise: bool = False) -> None:
        self.plan = plan
        self.device = device
        device.require_room(max(plan.allocations, default=0))  # before any time goes on compiling
        if folder := settings.path("DUMP"):
            dump_plan(plan, device, folder)
        self.executable = self._prepare(plan, specialise)
        self.runs = 0

    def _prepare(self, plan: Plan, specialise: bool) -> Executable:
        if any(on_host(step.kernel) for step in plan.steps):
            return InterruptedPlan(plan, self.device, lambda part: self._prepare(part, specialise))
        if settings.level("CHECK"):
            from lazyml.runtime.checking import CheckedPlan

            return CheckedPlan(plan, self.device)
        return self.device.prepare(plan, specialise)

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[Number],
        spare: Mapping[int, Buffer] | None = None,
    ) -> list[Buffer]:
        """Start the plan, and return the buffers of all its slots.

        `spare` has buffers of the right size for some of the slots that would be allocated.
        """
        plan = self.plan
        if self.device.refusal:
            raise DeviceError(self.device.refusal)
        self.runs += 1
        if self.runs == self.executable.specialise_after:
            self.executable = self._prepare(plan, specialise=True)
        allocate = self.device.allocate
        if spare:
            sizes = enumerate(plan.allocations, len(inputs))
            slots = [*inputs, *[spare.get(slot) or allocate(nbytes) for slot, nbytes in sizes]]
        else:
            slots = [*inputs, *map(allocate, plan.allocations)]
        if listeners or (_has_debug() and settings.level("DEBUG") >= 2):
            self._report(self.executable.run_timed(slots, scalars))
        else:
            self.executable.run(slots, scalars)
        totals.kernels_run += len(plan.steps)
        return slots

    def _report(self, times: list[float]) -> None:
        for listener in listeners:
            listener(self.device, self.plan, times)
        for step, seconds in zip(self.plan.steps, times, strict=True):
            rate = bytes_moved(step.kernel) / max(seconds, 1e-9) / 1e9
            shape = list(step.kernel.outputs[0].shape)
            line = f"{step.kernel.name:36} {shape!s:24} {seconds * 1e6:10.1f} us {rate:8.1f} GB/s"
            settings.debug(2, line)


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
