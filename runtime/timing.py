"""Runs in which each kernel is timed, for profiles and for LAZYML_DEBUG=2."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazyml.ir.dtypes import Number
from lazyml.runtime import settings
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.memory import Buffer
from lazyml.schedule.cost import bytes_moved
from lazyml.schedule.plan import Plan

#: Called after each run with the device's seconds per step. While there is one, runs are timed.
listeners: list[Callable[[Device, Plan, list[float]], None]] = []

_has_debug = settings.watcher("DEBUG")


def is_wanted() -> bool:
    return bool(listeners or (_has_debug() and settings.level("DEBUG") >= 2))


def run(
    device: Device,
    plan: Plan,
    executable: Executable,
    slots: Sequence[Buffer],
    scalars: Sequence[Number],
) -> None:
    """Run a plan, and report the time of each step."""
    times = executable.run_timed(slots, scalars)
    for listener in listeners:
        listener(device, plan, times)
    for step, seconds in zip(plan.steps, times, strict=True):
        rate = bytes_moved(step.kernel) / max(seconds, 1e-9) / 1e9
        shape = list(step.kernel.outputs[0].shape)
        line = f"{step.kernel.name:36} {shape!s:24} {seconds * 1e6:10.1f} us {rate:8.1f} GB/s"
        settings.debug(2, line)
