"""Notes when work begins and ends, for `lm.timeline`. Unlike a timed run, it waits for nothing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lazyml.runtime.device import Device
from lazyml.schedule.plan import Plan


class Kernels(NamedTuple):
    """Steps of a plan that are submitted together."""

    plan: Plan
    numbers: range


class Entry(NamedTuple):
    """A piece of work, with the marks of its device, or with the host's times if it has none."""

    work: Kernels | str
    device: Device | None
    start: Any
    stop: Any


#: Those of the open timelines. Entries are listed in the order in which the host issued them.
logs: list[list[Entry]] = []


@contextlib.contextmanager
def noted(work: Kernels | str, device: Device | None = None) -> Iterator[None]:
    """Note the work that the block gives to `device`, or else the block's own time."""
    if not logs:
        yield
        return
    mark: Callable[[], Any] = device.mark if device else time.perf_counter
    start = mark()
    yield
    entry = Entry(work, device, start, mark())
    for log in logs:
        log.append(entry)
