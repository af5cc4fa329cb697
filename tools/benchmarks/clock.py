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


def seconds(run: Callable[[], Any], wait: Callable[[], None], calls: int, warm_up: float) -> float:
    """The median time of one call, with `calls` of them to each synchronisation."""

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    batch()  # compiles
    until = time.perf_counter() + warm_up
    while time.perf_counter() < until:
        batch()
    return statistics.median(batch() for _ in range(_REPEATS))


def time_ours(run: Callable[[], Any], calls: int = 20, warm_up: float = WARM_UP_SECONDS) -> float:
    return seconds(run, lm.synchronize, calls, warm_up)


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
