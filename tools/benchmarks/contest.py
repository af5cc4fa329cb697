"""One row in one process: each way of running it is built and checked, and later timed."""

from __future__ import annotations

import gc

import torch

from tools.benchmarks.clock import WARM_UP_SECONDS, seconds
from tools.benchmarks.rows import (
    CAPTURED,
    COMPILED,
    COMPILED_GRAPH,
    EAGER,
    GRAPH,
    Outcome,
    Row,
    Way,
)
from tools.benchmarks.side import Side, Step
from tools.benchmarks.torch_side import check, results_of

#: A graph keeps all of a step's memory, so it is recorded from another way only when it is timed.
_RECORDED_FROM = {GRAPH: EAGER, COMPILED_GRAPH: COMPILED}
#: The warm-up of a side's later ways, which find the card at speed.
_SETTLING_SECONDS = 0.1


class Contest:
    """Making it does the slow work, for which the machine need not be quiet."""

    def __init__(self, row: Row, tiny: bool = False) -> None:
        self._row, self._tiny = row, tiny
        self._theirs = row.theirs if torch.cuda.is_available() else (EAGER,)
        self._steps: dict[Way, tuple[Side, Step]] = {}
        self._expected: list[torch.Tensor] = []
        self._peaks: dict[Way, int] = {}
        for way in (*self._theirs, *row.ours):
            if way not in _RECORDED_FROM:
                self._build(way)
                release_memory()

    def _build(self, way: Way) -> None:
        side = way.side()
        step = self._row.step(side, self._tiny)
        if way is EAGER:
            self._expected = results_of(step)
        else:
            self._check(way, step)
        self._steps[way], self._peaks[way] = (side, step), side.peak_bytes(step)

    def _check(self, way: Way, step: Step) -> None:
        check(way.value, results_of(step), self._expected, self._row.tolerance)

    def time(self) -> Outcome:
        times = {}
        for way in (*self._row.ours, *self._theirs):
            side, step = self._steps[_RECORDED_FROM.get(way, way)]
            if way in _RECORDED_FROM:
                self._check(way, step := side.graphed(step))
            warm_up = WARM_UP_SECONDS if way in (self._row.ours[0], EAGER) else _SETTLING_SECONDS
            times[way] = seconds(step, side.synchronize, 0 if self._tiny else warm_up)
        return Outcome(times, self._memory_note())

    def _memory_note(self) -> str:
        """For models that take enough of it to matter."""
        ours, eager = self._peaks.get(CAPTURED, 0), self._peaks[EAGER]
        if self._row.ours != (CAPTURED,) or max(ours, eager) < 1 << 30:
            return ""
        each = (f"{self._peaks[way] / 2**30:.1f} {way.value}" for way in self._peaks)
        return f"peak GiB: {', '.join(each)}"


def release_memory() -> None:
    """PyTorch's spare memory. `lm.empty_cache` would also drop the plans of rows that wait."""
    gc.collect()
    torch.cuda.empty_cache()
