"""Host memory behind the device interface."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lazyml.errors import OutOfMemoryError
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import Number
from lazyml.ir.node import Node
from lazyml.ir.printer import format_graph
from lazyml.ir.views import Shape
from lazyml.runtime.counters import totals
from lazyml.runtime.device import Bytes, Device, DeviceInfo, Executable
from lazyml.runtime.memory import Buffer, MemoryPool, lose
from lazyml.runtime.numpy.conversion import Array
from lazyml.runtime.numpy.interpreter import Interpreter
from lazyml.runtime.numpy.memory import acquire, first_bytes, host_memory
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Place, Plan

#: An array's shape and dtype, the slot that it lies in, and its offset there.
_Layout = tuple[Shape, np.dtype[Any], int, int]


class NumpyDevice(Device):
    """The host as a device: buffers are NumPy arrays, and kernels are interpreted."""

    def __init__(self, info: DeviceInfo) -> None:
        capabilities = Capabilities(
            frozenset(dtypes.ALL), parallel=False, max_bindings=256, max_buffer_bytes=host_memory()
        )
        super().__init__(info, capabilities)
        self.pool = MemoryPool(acquire, lambda _: None, alignment=64, slab_bytes=0)
        self.interpreter = Interpreter()

    def _upload(self, buffer: Buffer, data: Bytes) -> None:
        first_bytes(buffer, data.size)[:] = data

    def _download(self, buffer: Buffer, out: Bytes) -> None:
        out[:] = first_bytes(buffer, out.size)

    def _prepare(self, plan: Plan, specialise: bool) -> Executable:
        return InterpretedPlan(plan, self.interpreter)

    def source(self, kernel: Kernel) -> str:
        return format_graph(kernel.outputs)

    def _synchronize(self) -> None:
        """There is nothing to wait for: a run has finished by the time that it returns."""

    def _read_faults(self, count: int) -> Iterable[int]:
        return self.interpreter.faults

    def _clear_faults(self) -> None:
        self.interpreter.faults = set()


class InterpretedPlan(Executable):
    """A plan that NumPy runs, on buffers in the host's memory."""

    def __init__(self, plan: Plan, interpreter: Interpreter) -> None:
        self._plan = plan
        self._steps = [
            (
                interpreter.prepare(step.kernel),
                _layouts(step.kernel.inputs, step.reads),
                step.scalars,
                _layouts(step.kernel.outputs, step.writes),
            )
            for step in plan.steps
        ]

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        self.run_timed(slots, scalars)

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        times: list[float] = []
        try:
            for function, reads, places, writes in self._steps:
                start = time.perf_counter()
                numbers = [scalars[at] for at in places]
                function(_arrays(reads, slots), numbers, _arrays(writes, slots))
                times.append(time.perf_counter() - start)
        except BaseException as error:
            # A step stores its results last, so one that ran out of memory has changed nothing.
            lose(slots[p.slot] for step in self._plan.steps[: len(times)] for p in step.writes)
            if isinstance(error, MemoryError):
                raise OutOfMemoryError(f"the host ran out of memory: {error}") from error
            raise
        totals.submits += 1
        return times


def _layouts(nodes: Sequence[Node], places: Sequence[Place]) -> list[_Layout]:
    return [
        (node.shape, node.dtype.storage.dtype, place.slot, place.offset)
        for node, place in zip(nodes, places, strict=True)
    ]


def _arrays(layouts: Sequence[_Layout], slots: Sequence[Buffer]) -> list[Array]:
    return [
        np.ndarray(shape, dtype, slots[slot].handle, slots[slot].offset + at)
        for shape, dtype, slot, at in layouts
    ]
