"""Plans that stop for work on the host, such as an exchange with other processes, or LAPACK.

The kernels between two host steps are recorded together, like those of any other plan.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from lazyml.ir.dtypes import Number
from lazyml.ir.node import Op, under_reshapes
from lazyml.runtime.device import Device, Executable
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


class SegmentedPlan(Executable):
    """A plan that runs as segments of kernels, with host steps between them."""

    def __init__(
        self,
        plan: Plan,
        prepare: Callable[[Plan], Executable],
        apart: Callable[[Kernel], bool] = on_host,
    ) -> None:
        """A segment ends where `apart` changes its answer. `prepare` gets each host step alone."""
        self._parts: list[tuple[Executable, Sequence[Step]]] = []
        for _, group in itertools.groupby(plan.steps, lambda step: apart(step.kernel)):
            steps = tuple(group)
            for some in [(step,) for step in steps] if on_host(steps[0].kernel) else [steps]:
                self._parts.append((prepare(dataclasses.replace(plan, steps=some)), some))
        limits = (part.specialise_after for part, _ in self._parts)
        self.specialise_after = min(filter(None, limits), default=None)

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        self._each(slots, lambda part, _: part.run(slots, scalars))

    def run_timed(
        self,
        slots: Sequence[Buffer],
        scalars: Sequence[Number],
        time_kernels: Callable[[Executable, Sequence[Step]], list[float]] | None = None,
    ) -> list[float]:
        """Time each step. If given, `time_kernels` runs and times each segment of kernels.

        It may repeat a segment. A host step always runs exactly once.
        """
        times: list[float] = []

        def run(part: Executable, steps: Sequence[Step]) -> None:
            if time_kernels is None or isinstance(part, HostStep):
                times.extend(part.run_timed(slots, scalars))
            else:
                times.extend(time_kernels(part, steps))

        self._each(slots, run)
        return times

    def _each(
        self, slots: Sequence[Buffer], run: Callable[[Executable, Sequence[Step]], None]
    ) -> None:
        done: list[Step] = []
        try:
            for part, steps in self._parts:
                run(part, steps)
                done += steps
        except BaseException:
            # What only later parts overwrite, as an optimiser does its parameters, is still whole.
            lose(slots[place.slot] for step in done for place in step.writes)
            raise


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


class Exchange(HostStep):
    """Downloads a value, lets a Python function change it, and uploads the result."""

    def __init__(self, step: Step, device: Device) -> None:
        (self._node,), (self._target,) = step.kernel.outputs, step.writes
        self._source = step.reads[under_reshapes(self._node.inputs[0]).arg]
        self._device = device
        #: Kept between runs: touching fresh pages takes as long as the copy itself.
        self._array = np.empty(self._node.shape, self._node.dtype.dtype)

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        work, data = self._node.arg, self._array.reshape(-1).view(np.uint8)
        self._device.download(buffer_at(self._source, slots), data)
        work.function(self._array, *work.arguments)
        self._device.upload(buffer_at(self._target, slots), data)
