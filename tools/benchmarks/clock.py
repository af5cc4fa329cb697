"""How a workload is timed. This needs no PyTorch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lazyml as lm

#: A GPU idles at a low clock, and short kernels measure over twice too slow until it has risen.
WARM_UP_SECONDS = 0.25
#: Long enough that the wait at a batch's end does not count.
_BATCH_SECONDS = 0.015
_REPEATS = 7

Run = Callable[[], Any]


@dataclass
class Result:
    ours: float
    reference: float
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.reference / self.ours

    @property
    def milliseconds(self) -> str:
        """Both times, as two cells of a table."""
        return f"{self.ours * 1e3:.4g} ms | {self.reference * 1e3:.4g} ms"


def seconds(
    run: Run, wait: Callable[[], None], warm_up: float = WARM_UP_SECONDS, least_calls: int = 3
) -> float:
    """The median time of one call, over batches of calls with one synchronisation after each."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    batch(1)  # may compile
    until, each = time.perf_counter() + warm_up, batch(least_calls)
    while True:
        calls = max(least_calls, round(_BATCH_SECONDS / each))
        if time.perf_counter() >= until:
            return statistics.median(batch(calls) for _ in range(_REPEATS))
        each = batch(calls)


def time_ours(run: Run) -> float:
    return seconds(run, lm.synchronize)


def in_turns(ours: Run, theirs: Run, turns: int = _REPEATS) -> Result:
    """The median times of two functions that finish their work before they return.

    They take turns, since a CPU's speed drifts. A turn starts with untimed calls, during which the
    other library's threads stop spinning.
    """

    def turn(run: Run) -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < WARM_UP_SECONDS / 2:
            run()
            calls += 1
        return elapsed / calls

    times = [[(turn(run), turn(run))[1] for run in (ours, theirs)] for _ in range(turns)]
    return Result(*map(statistics.median, zip(*times, strict=True)))


def keeping_bytecode(folder: str) -> dict[str, str]:
    """The variables with which a new Python finds bytecode, as it does after `pip install`."""
    return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
