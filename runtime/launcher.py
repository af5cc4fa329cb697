"""Runs a plan: allocates its buffers, logs its index checks, and starts its executable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lazyml.errors import DeviceError
from lazyml.ir.dtypes import Number
from lazyml.ir.node import Op
from lazyml.runtime import settings, timing
from lazyml.runtime.counters import totals
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.dump import dump_plan
from lazyml.runtime.exchanges import Exchange
from lazyml.runtime.host_steps import HostRoutine, SegmentedPlan, on_host
from lazyml.runtime.memory import Buffer
from lazyml.schedule.plan import Plan


class Launcher:
    """A plan that is ready to run on a device."""

    def __init__(
        self, plan: Plan, device: Device, specialise: bool = False, scalars: Sequence[Number] = ()
    ) -> None:
        """`scalars` are those of the graph that was planned, for LAZYML_DUMP to show."""
        self.plan = plan
        self.device = device
        device.require_room(max(plan.allocations, default=0))  # before any time goes on compiling
        if folder := settings.path("DUMP"):
            dump_plan(plan, device, scalars, folder)
        self.executable = self._prepare(plan, specialise)
        self.runs = 0

    def _prepare(self, plan: Plan, specialise: bool) -> Executable:
        if any(on_host(step.kernel) for step in plan.steps):
            return SegmentedPlan(plan, lambda part: self._prepare_segment(part, specialise))
        return self._prepare_segment(plan, specialise)

    def _prepare_segment(self, plan: Plan, specialise: bool) -> Executable:
        """Kernels of the device, or one step of the host."""
        if plan.steps and on_host((step := plan.steps[0]).kernel):
            if step.kernel.outputs[0].op is Op.HOST:
                return Exchange(step, self.device)
            from lazyml.runtime.numpy.interpreter import Interpreter

            return HostRoutine(step, self.device, Interpreter().prepare(step.kernel))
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
        if self.device.why_lost:
            raise DeviceError(self.device.why_lost)
        self.runs += 1
        if self.runs == self.executable.specialise_after:
            self.executable = self._prepare(plan, specialise=True)
        allocate = self.device.allocate
        if spare:
            sizes = enumerate(plan.allocations, len(inputs))
            slots = [*inputs, *[spare.get(slot) or allocate(nbytes) for slot, nbytes in sizes]]
        else:
            slots = [*inputs, *map(allocate, plan.allocations)]
        faults = self.device.faults
        if plan.lineage.checks or faults.runs or faults.tainted:
            scalars = faults.begin(plan, slots, scalars)
        if timing.is_wanted():
            timing.run(self.device, plan, self.executable, slots, scalars)
        else:
            self.executable.run(slots, scalars)
        totals.kernels_run += len(plan.steps)
        return slots
