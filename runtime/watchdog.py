"""Divides a long plan into submissions, since a desktop resets a GPU that is busy for about 2 s.

The rates are well below what devices of each kind reach, so the estimates err toward too long.
"""

from __future__ import annotations

from collections.abc import Hashable

from lazyml.ir import dtypes
from lazyml.runtime.device import Device
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan
from lazyml.schedule.reports.cost import bytes_moved, flops

SUBMISSION_SECONDS = 0.5
#: A submission is a noticeable part of work that is estimated to take no longer than this.
BRIEF_SECONDS = 5e-4
#: Operations and bytes a second: of one compute unit of a discrete card, and of any other GPU.
_UNIT_RATES = (1e11, 5e9)
_SMALL_GPU_RATES = (1e11, 1e10)
_MATRIX_UNIT_GAIN = 4
_LAUNCH_SECONDS = 1e-5


def estimated_seconds(kernel: Kernel, device: Device) -> float:
    """A pessimistic estimate of a kernel's running time."""
    capabilities, leader = device.capabilities, kernel.leader
    arithmetic, bandwidth = _SMALL_GPU_RATES
    if device.info.kind == "discrete":
        arithmetic, bandwidth = (rate * capabilities.compute_units for rate in _UNIT_RATES)
    if leader is not None and capabilities.matrix_unit(leader.inputs[0].dtype):
        arithmetic *= _MATRIX_UNIT_GAIN
    if any(node.dtype is dtypes.float64 for node in kernel.outputs):
        arithmetic /= 32
    return max(flops(kernel) / arithmetic, bytes_moved(kernel) / bandwidth, _LAUNCH_SECONDS)


def brief_seconds(plan: Plan, device: Device) -> float | None:
    """The estimated time of a plan that is brief, and None for any other."""
    seconds = 0.0
    for step in plan.steps:
        seconds += estimated_seconds(step.kernel, device)
        if seconds > BRIEF_SECONDS:
            return None
    return seconds


def submissions(plan: Plan, device: Device) -> list[range]:
    """The steps of each submission. There is always one, and a kernel is never divided."""
    starts, seconds = [0], 0.0
    known: dict[Hashable, float] = {}
    for number, step in enumerate(plan.steps if device.info.kind != "software" else ()):
        if (own := known.get(step.kernel.signature)) is None:
            own = known[step.kernel.signature] = estimated_seconds(step.kernel, device)
        if number and seconds + own > SUBMISSION_SECONDS:
            starts.append(number)
            seconds = 0
        seconds += own
    return list(map(range, starts, [*starts[1:], len(plan.steps)]))
