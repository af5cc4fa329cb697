"""Measures how fast a device copies and multiplies, for comparison with profiled kernels.

No API reports a GPU's bandwidth or arithmetic. Each figure is measured when it is first needed,
once in a process, and bypasses the launcher, so that no profile, dump or counter sees it.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

from lazyml.errors import DeviceLimitError
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.stopwatch import stopwatch
from lazyml.runtime.workloads import Workload, uncounted
from lazyml.schedule.reports import cost

#: The sides of the largest matrix that is copied, and of those that are multiplied.
_SIDES = {"discrete": (8192, 4096), "software": (2048, 256)}
_OTHER_SIDES = (4096, 1024)
_SMALLEST_SIDE = 8
#: The best of this many runs counts, or of as many as start in this time after the first. With
#: only four, a CPU that other programs used too came out a quarter too slow.
_RUNS, _SECONDS = 32, 0.2


def _sides(device: Device) -> tuple[int, int]:
    kind = "" if device.capabilities.processor else device.info.kind  # it is no slow software
    return _SIDES.get(kind, _OTHER_SIDES)


def launch_seconds(device: Device) -> float:
    """The time of a kernel that has next to nothing to do."""
    return _measured(device, _SMALLEST_SIDE, False, dtypes.float32)[1]


def bandwidth(device: Device, traffic: int) -> float:
    """The bytes a second of the faster of the copies just below and above `traffic` bytes.

    Data that fits in a cache moves several times as fast as a large copy, and a warm loop finds
    it there. Copies are square matrices whose sides are powers of two.
    """
    largest = _sides(device)[0]
    side = math.isqrt(traffic // (2 * dtypes.float32.itemsize))
    above = 1 << side.bit_length()
    sides = {min(max(side, _SMALLEST_SIDE), largest) for side in (above // 2, above)}
    return max(_rate(device, side, False, dtypes.float32) for side in sides)


def flop_rate(device: Device, dtype: DType) -> float:
    """The operations a second of a large matmul in `dtype`."""
    return _rate(device, _sides(device)[1], True, dtype)


def best_seconds(timed_run: Callable[[], float]) -> float:
    """The least of the times that a function returns, over several calls."""
    times = [timed_run()]
    until = time.perf_counter() + _SECONDS
    while len(times) < _RUNS and time.perf_counter() < until:
        times.append(timed_run())
    return max(min(times), 1e-9)


def _rate(device: Device, side: int, product: bool, dtype: DType) -> float:
    amount, seconds = _measured(device, side, product, dtype)
    return amount / seconds


@functools.cache
def _measured(device: Device, side: int, product: bool, dtype: DType) -> tuple[int, float]:
    """The operations of a matmul or the bytes of a copy, and its best time."""
    while side**2 * dtype.itemsize > device.capabilities.max_buffer_bytes:
        side //= 2
    with lock, uncounted():
        try:
            load = Workload(device, side, product, dtype)
            slots = load.allocate(filled=True)
        except DeviceLimitError:
            if side <= _SMALLEST_SIDE:
                raise
            return _measured(device, side // 2, product, dtype)
        seconds = best_seconds(lambda: sum(stopwatch(device).time(load.executable, slots, ())))
        slots.clear()
    amount = cost.flops if product else cost.bytes_moved
    return sum(amount(step.kernel) for step in load.plan.steps), seconds
