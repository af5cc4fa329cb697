"""Times kernels with the GPU at its full clock speed, as it is in a busy loop.

A GPU with little to do lowers its clock, and a profile waits for every plan, which leaves it little
to do. Under Vulkan an H200 falls from 1,980 to 345 MHz after 1.8 s of that, and takes up to 0.35 s
of steady work to come back. The clock rises in steps with long pauses, so times that have stopped
falling prove nothing. Instead a reference matmul measures the clock: the device runs it until it is
as fast as it has ever been.
"""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Sequence

from lazyml.errors import DeviceLimitError, OutOfMemoryError
from lazyml.ir.dtypes import Number
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.memory import Buffer
from lazyml.runtime.workloads import Workload, uncounted

#: The longest that a clock is given to rise.
_RISE_SECONDS = 0.7
#: How long a measurement of the clock stays valid.
_TRUSTED_SECONDS = 0.01
#: The matmul may take this much longer than its best before the clock counts as low.
_SLACK = 1.08
#: Work is sent in pieces of about this length, so that the device is hardly ever idle.
_BURST_SECONDS = 0.005
#: How many of the smallest kernels are run in a row to learn what a timestamp costs.
_CHAIN = 256


class Stopwatch:
    """Times runs on one device. It raises the clock first, and subtracts the cost of timing."""

    def __init__(self, device: Device) -> None:
        self._device = device
        #: The matmul's seconds at the full clock, and when the clock was last seen to be full.
        self._best: float | None = None
        self._seen = -math.inf

    def time(
        self, executable: Executable, slots: Sequence[Buffer], scalars: Sequence[Number]
    ) -> list[float]:
        """Run once, and return the seconds of each step."""
        is_gpu = self._device.info.kind != "software"
        if is_gpu and time.perf_counter() > self._seen + _TRUSTED_SECONDS:
            with uncounted(), contextlib.suppress(OutOfMemoryError):
                self._raise_clock()
            self._seen = time.perf_counter()
        times = executable.run_timed(slots, scalars)
        overhead = least = 0.0
        with uncounted(), contextlib.suppress(OutOfMemoryError):
            overhead, least = self._timestamp_cost
        return [max(seconds - overhead, min(seconds, least)) for seconds in times]

    @functools.cached_property
    def _load(self) -> Workload:
        side = 1024 if self._device.info.kind == "discrete" else 512
        for smaller in (side, side // 2):  # a device may allow few workgroups
            with contextlib.suppress(DeviceLimitError):
                return Workload(self._device, smaller, product=True, count=2)
        return Workload(self._device, side // 4, product=True, count=2)

    def _raise_clock(self) -> None:
        matmul, slots = self._load.executable, self._load.allocate()
        if self._best is None:
            matmul.run(slots, ())  # a driver may only now finish compiling it
        self._device.synchronize()
        until = time.perf_counter() + _RISE_SECONDS
        recent: list[float] = []
        while time.perf_counter() < until or len(recent) < 2:
            times = matmul.run_timed(slots, ())
            recent.append(sum(times[len(times) // 2 :]))  # the first product fills the caches
            if self._best is not None and recent[-1] <= self._best * _SLACK:
                self._best = min(self._best, recent[-1] * _SLACK)
                return
            for _ in range(min(int(_BURST_SECONDS / max(sum(times), 1e-9)), 64)):
                matmul.run(slots, ())
        # The device gets no faster now, perhaps because it is hot or shared with another program.
        self._best = statistics.median_high(recent[-5:])

    @functools.cached_property
    def _timestamp_cost(self) -> tuple[float, float]:
        """The seconds that timing adds to a kernel, and those of the smallest kernel untimed.

        On an H200, timing adds about 1 us under Vulkan and 3 us under CUDA.
        """
        if not self._device.capabilities.is_gpu:
            return 0.0, 0.0
        chain = Workload(self._device, 8, product=False, count=_CHAIN)
        executable, slots = chain.executable, chain.allocate()

        def untimed(runs: int = 4) -> float:
            start = time.perf_counter()
            for _ in range(runs):
                executable.run(slots, ())
            self._device.synchronize()
            return (time.perf_counter() - start) / (runs * _CHAIN)

        least = min(untimed() for _ in range(4))
        timed = min(statistics.median(executable.run_timed(slots, ())) for _ in range(3))
        return max(timed - least, 0.0), least


stopwatch = functools.cache(Stopwatch)
