"""Runs in which each kernel is timed, for profiles and LAZYML_DEBUG=2, and runs on a timeline."""

from __future__ import annotations

import statistics
import weakref
from collections.abc import Callable, Sequence

from lazyml.ir.dtypes import Number
from lazyml.runtime import settings, timeline
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.host_steps import HostStep, SegmentedPlan
from lazyml.runtime.memory import Buffer, bytes_in_use
from lazyml.runtime.rehearsal import rehearse
from lazyml.runtime.stopwatch import stopwatch
from lazyml.schedule.plan import Plan
from lazyml.schedule.reports.cost import bytes_moved

#: Called after each run with the device's seconds per step, the bytes that were in use, and the
#: plan's scalars. While there is one, runs are timed.
listeners: list[Callable[[Device, Plan, list[float], int, Sequence[Number]], None]] = []
#: The executables that have had their warm-up runs. Each profile starts by clearing it.
rehearsed: weakref.WeakSet[Executable] = weakref.WeakSet()

_has_debug = settings.watcher("DEBUG")


def is_wanted() -> bool:
    """Whether runs are to be timed now, in either way."""
    return bool(listeners or timeline.logs or (_has_debug() and settings.level("DEBUG") >= 2))


def run(
    device: Device,
    plan: Plan,
    executable: Executable,
    slots: Sequence[Buffer],
    scalars: Sequence[Number],
) -> None:
    """Run a plan, and report its times to whoever wants them."""
    each_kernel = bool(listeners) or settings.level("DEBUG") >= 2
    times: list[float] = []

    def run_part(part: Executable, numbers: range) -> None:
        is_host = isinstance(part, HostStep)
        with timeline.noted(timeline.Kernels(plan, numbers), None if is_host else device):
            if not each_kernel:
                part.run(slots, scalars)
            elif is_host:  # it runs exactly once
                times.extend(part.run_timed(slots, scalars))
            else:
                times.extend(in_warm_loop(part, numbers))

    def in_warm_loop(part: Executable, numbers: range) -> list[float]:
        steps = plan.steps[numbers.start : numbers.stop]
        runs = [] if part in rehearsed else rehearse(device, steps, part, slots, scalars)
        rehearsed.add(part)
        runs.append(stopwatch(device).time(part, slots, scalars))
        return list(map(statistics.median_low, zip(*runs, strict=True)))

    in_use = bytes_in_use()
    if isinstance(executable, SegmentedPlan):
        executable.run_each(slots, run_part, overlap=not each_kernel)
    else:
        run_part(executable, range(len(plan.steps)))
    for listener in listeners:
        listener(device, plan, times, in_use, scalars)
    if settings.level("DEBUG") >= 2:
        for step, seconds in zip(plan.steps, times, strict=True):
            rate = bytes_moved(step.kernel) / max(seconds, 1e-9) / 1e9
            shape = list(step.kernel.outputs[0].shape)
            line = f"{step.kernel.name:36} {shape!s:24} {seconds * 1e6:10.1f} us {rate:8.1f} GB/s"
            settings.debug(2, line)
