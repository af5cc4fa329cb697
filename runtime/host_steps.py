"""Plans that stop for work on the host, such as an exchange with other processes, or LAPACK.

The kernels between two host steps are recorded together, like those of any other plan. An
exchange is started in its turn, and finished only when a later step needs it.
"""

from __future__ import annotations

import abc
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from lazyml.ir.dtypes import Number
from lazyml.ir.node import Op, under_reshapes
from lazyml.runtime.device import Device, Executable
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.memory import Buffer, lose
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Place, Plan, Step


class _Tail(NamedTuple):
    handle: object
    offset: int
    nbytes: int


def buffer_at(place: Place, slots: Sequence[Buffer]) -> Buffer:
    """A stand-in for a buffer that starts at `place`. It serves only to upload and download."""
    slot = slots[place.slot]
    return cast(Buffer, _Tail(slot.handle, slot.offset + place.offset, slot.nbytes))


def on_host(kernel: Kernel) -> bool:
    """Whether Python runs this step, and not the device."""
    node = kernel.leader
    return node is not None and (node.op is Op.HOST or (node.op is Op.ROUTINE and node.arg.on_host))


def sources(step: Step) -> Sequence[Place]:
    """The places whose bytes a step needs. A HOST node's other inputs only come before it."""
    node = step.kernel.leader
    if node is None or node.op is not Op.HOST:
        return step.reads
    return [step.reads[under_reshapes(x).arg] for x in node.inputs[: len(node.arg.starts)]]


def _waits(plan: Plan) -> Iterator[bool]:
    """For each step, whether the exchanges that have been started must finish before it.

    They must if it touches one of their results. They also must if it overwrites an input of the
    plan, so that an exchange that fails leaves the weights whole.
    """
    awaited: list[Place] = []
    for step in plan.steps:
        waits = bool(awaited) and (
            any(place.slot < len(plan.inputs) for place in step.writes)
            or any(_overlap(x, y) for x in (*sources(step), *step.writes) for y in awaited)
        )
        if waits:
            awaited.clear()
        if step.kernel.outputs[0].op is Op.HOST:
            awaited += step.writes
        yield waits


def _overlap(x: Place, y: Place) -> bool:
    return x.slot == y.slot and x.offset < y.offset + y.nbytes and y.offset < x.offset + x.nbytes


class _Segment(NamedTuple):
    executable: Executable
    #: Which of the plan's steps it runs.
    numbers: range
    waits: bool


class SegmentedPlan(Executable):
    """A plan that runs as segments of kernels, with host steps between them."""

    def __init__(
        self,
        plan: Plan,
        prepare: Callable[[Plan], Executable],
        apart: Callable[[Kernel], bool] = on_host,
    ) -> None:
        """A segment ends where `apart` changes its answer. `prepare` gets each host step alone."""
        self._steps = steps = plan.steps
        waits, kinds = list(_waits(plan)), [apart(step.kernel) for step in steps]
        starts = [
            at
            for at, step in enumerate(steps)
            if not at or waits[at] or kinds[at] != kinds[at - 1] or on_host(step.kernel)
        ]
        self._segments = [
            _Segment(prepare(dataclasses.replace(plan, steps=steps[a:b])), range(a, b), waits[a])
            for a, b in itertools.pairwise([*starts, len(steps)])
        ]
        limits = (segment.executable.specialise_after for segment in self._segments)
        self.specialise_after = min(filter(None, limits), default=None)

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        self.run_each(slots, lambda part, _: part.run(slots, scalars))

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        times: list[float] = []
        self.run_each(slots, lambda part, _: times.extend(part.run_timed(slots, scalars)), False)
        return times

    def run_each(
        self,
        slots: Sequence[Buffer],
        run: Callable[[Executable, range], None],
        overlap: bool = True,
    ) -> None:
        """Have `run` run each segment. With `overlap`, exchanges are started here instead."""
        unfinished: list[Callable[[], None]] = []
        done = 0
        try:
            for part, numbers, waits in self._segments:
                if waits:
                    _finish(unfinished)
                if overlap and isinstance(part, Overlapping):
                    unfinished.append(part.start(slots))
                else:
                    run(part, numbers)
                done = numbers.stop
            _finish(unfinished)
        except BaseException:
            # What only later parts overwrite, as an optimiser does its parameters, is still whole.
            lose(slots[place.slot] for step in self._steps[:done] for place in step.writes)
            raise


def _finish(unfinished: list[Callable[[], None]]) -> None:
    if unfinished:
        with Uninterrupted():  # or other processes would be left in the middle of an exchange
            while unfinished:
                unfinished.pop(0)()


class HostStep(Executable):
    """A step that Python runs."""

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        start = time.perf_counter()
        self.run(slots, scalars)
        return [time.perf_counter() - start]


class HostRoutine(HostStep):
    """Downloads a kernel's inputs, lets `function` fill its outputs, and uploads those."""

    def __init__(self, step: Step, device: Device, function: Callable[..., None]) -> None:
        self._step, self._device, self._function = step, device, function

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        step, kernel = self._step, self._step.kernel
        inputs, outputs = (
            [np.empty(node.shape, node.dtype.dtype) for node in nodes]
            for nodes in (kernel.inputs, kernel.outputs)
        )
        for array, place in zip(inputs, step.reads, strict=True):
            self._device.download(buffer_at(place, slots), array.reshape(-1).view(np.uint8))
        self._function(inputs, [scalars[at] for at in step.scalars], outputs)
        for array, place in zip(outputs, step.writes, strict=True):
            self._device.upload(buffer_at(place, slots), array.reshape(-1).view(np.uint8))


class Overlapping(HostStep):
    """A host step beside which the device can go on with later work."""

    @abc.abstractmethod
    def start(self, slots: Sequence[Buffer]) -> Callable[[], None]:
        """Queue the reading of its inputs, and return the function that writes its result."""

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        _finish([self.start(slots)])
