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


@dataclass
class Result:
    ours: float
    reference: float
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.reference / self.ours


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


def keeping_bytecode(folder: str) -> dict[str, str]:
    """The variables with which a new Python finds bytecode, as it does after `pip install`."""
    return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
