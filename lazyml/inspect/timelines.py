"""`lm.timeline`: when each device and the host worked, in a run that is otherwise as usual."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lazyml.ir.scope import ModuleNames
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.timeline import Entry, Kernels, logs
from lazyml.schedule.plan import Plan
from lazyml.schedule.reports.attribution import Owner, owners_of

#: How often the clocks of a device and of the host are compared. The closest reading is used.
_READINGS = 16


class Span(NamedTuple):
    """One piece of work on a timeline."""

    name: str
    """`forward and backward`, `backward` or `kernels` for kernels that were submitted together;
    else a copy, or a step on the host such as `all_reduce`."""
    where: str
    """A device, such as `vulkan:0`, or `host`."""
    start: float
    """When it began, on the clock of `time.perf_counter`."""
    stop: float
    """When it ended."""
    modules: tuple[str, ...] = ()
    """The modules that its kernels belong to, in running order."""


class Timeline:
    """The work that was started within a `with lm.timeline()` block."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        """Its pieces, in the order in which the host issued them. The block's end fills it."""

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the spans in the Trace Event format, which ui.perfetto.dev opens."""
        places = dict.fromkeys(span.where for span in self.spans)
        tracks = {where: {"pid": os.getpid(), "tid": n} for n, where in enumerate(places, 1)}
        events: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", **track, "args": {"name": where}}
            for where, track in tracks.items()
        ]
        for name, where, start, stop, modules in self.spans:
            # Whole microseconds, since viewers drop slices that overlap by a rounding error.
            first, last = round(start * 1e6), round(stop * 1e6)
            times = {"ph": "X", "ts": first, "dur": last - first}
            events.append({"name": name, **tracks[where], **times, "args": {"modules": modules}})
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def _host_time_of(device: Device, first: Any) -> float:
    """The host's time at a mark. The host learns of a mark late, so the earliest guess is best."""
    guesses = []
    for _ in range(_READINGS):
        elapsed = device.seconds_between(first, device.mark())
        guesses.append(time.perf_counter() - elapsed)
    return min(guesses)


def _spans(log: Sequence[Entry]) -> Iterator[Span]:
    firsts = {entry.device: entry.start for entry in reversed(log) if entry.device}
    zeros = {device: _host_time_of(device, first) for device, first in firsts.items()}
    owners = functools.cache(functools.partial(owners_of, names=ModuleNames()))
    for work, device, *marks in log:
        if device:
            marks = [zeros[device] + device.seconds_between(firsts[device], x) for x in marks]
        name, modules = (work, ()) if isinstance(work, str) else _described(work, device, owners)
        yield Span(name, str(device or "host"), marks[0], marks[1], modules)


def _described(
    kernels: Kernels, device: Device | None, owners_in: Callable[[Plan], list[Owner]]
) -> tuple[str, tuple[str, ...]]:
    plan, numbers = kernels
    owners = owners_in(plan)[numbers.start : numbers.stop]
    name = "kernels" if device else plan.steps[numbers.start].kernel.name
    if device and any(owner.gradient for owner in owners):
        name = "backward" if owners[0].gradient else "forward and backward"
    return name, tuple(dict.fromkeys(filter(None, map(str, owners))))


@contextlib.contextmanager
def timeline() -> Iterator[Timeline]:
    """Note when the work that starts within the block runs, on each device and on the host.

    Unlike `profile`, it leaves the work to run as usual, so it shows what overlaps and what waits.
    It does not tell the kernels of one submission apart. The end of the block waits for the work.

        >>> x = lm.ones((64, 64)).realize()
        >>> with lm.timeline() as timeline:
        ...     y = (x @ x).realize()
        >>> [(span.name, span.where == x.device) for span in timeline.spans]
        [('kernels', True)]
    """
    result, log = Timeline(), list[Entry]()
    with lock:
        logs.append(log)
    try:
        yield result
    finally:
        with lock:
            logs[:] = [other for other in logs if other is not log]
    with lock:
        result.spans = list(_spans(log))
