"""A plan as a table of jobs for the threads. A run has finished by the time that it returns."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

import numpy as np

from lazyml.codegen.printers.llvm import ENTRY_POINT
from lazyml.ir.dtypes import Number
from lazyml.ir.sizes import ceil_div
from lazyml.runtime.arguments import ArgumentBlock, ArgumentLayout
from lazyml.runtime.counters import totals
from lazyml.runtime.cpu.workers import Workers
from lazyml.runtime.device import Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.memory import Buffer, lose
from lazyml.schedule.plan import Plan

#: Python sees a Ctrl-C only between calls, so a call is given about this much work for one core.
_CALL_SECONDS = 0.1
_JOB_BYTES = 32


class Jobs(Executable):
    """The steps of a plan, with one block of arguments. A long step is cut into several jobs."""

    def __init__(
        self,
        workers: Workers,
        plan: Plan,
        dispatches: Sequence[Dispatch],
        seconds: Sequence[float],
        fault_address: int,
    ) -> None:
        """`seconds` is roughly what each step takes on one core."""
        self._workers, self._plan = workers, plan
        #: Their machine code is unloaded when nothing holds them.
        self._dispatches = dispatches
        layout = ArgumentLayout(plan, dispatches, fault_address)
        words = np.zeros(layout.nbytes, np.uint8)
        self._arguments = ArgumentBlock(layout, words.data)
        jobs, ends, clock = [], [], [0.0]
        for dispatch, span, cost in zip(dispatches, layout.spans, seconds, strict=True):
            kernel, count = dispatch.binary[ENTRY_POINT], dispatch.extents[0][0]
            most = max(
                ceil_div(count, int(cost / _CALL_SECONDS / workers.count) + 1), workers.count
            )
            for first in range(0, count, most):
                jobs.append(
                    (kernel, words.ctypes.data + span.start, first, min(most, count - first))
                )
                clock.append(clock[-1] + cost / workers.count * jobs[-1][3] / count)
            ends.append(len(jobs))
        self._table = np.array(jobs, np.uint64)
        ticks = [elapsed // _CALL_SECONDS for elapsed in clock]
        pauses = [n for n in range(1, len(jobs)) if ticks[n] > ticks[n - 1]]
        self._steps, self._calls = self._ranges(ends), self._ranges([*pauses, len(jobs)])

    def _ranges(self, ends: Sequence[int]) -> list[tuple[int, int]]:
        addresses = (self._table.ctypes.data + _JOB_BYTES * end for end in (0, *ends))
        return [(begin, stop) for begin, stop in itertools.pairwise(addresses) if begin < stop]

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        self._run(self._calls, slots, scalars)

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        clock = self._run(self._steps, slots, scalars)
        return [stop - start for start, stop in itertools.pairwise(clock)]

    def _run(
        self, calls: list[tuple[int, int]], slots: Sequence[Buffer], scalars: Sequence[Number]
    ) -> list[float]:
        self._arguments.set_buffers([slot.handle.address + slot.offset for slot in slots])
        self._arguments.set_scalars(scalars)
        clock = [time.perf_counter()]
        try:
            for begin, stop in calls:
                self._workers.run(begin, stop)
                clock.append(time.perf_counter())
        except BaseException:
            lose(slots[place.slot] for step in self._plan.steps for place in step.writes)
            raise
        totals.submits += 1
        return clock
