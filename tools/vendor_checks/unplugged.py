"""Devices that are not there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import lazyml as lm
from lazyml.codegen.kernel_ir.program import Program
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import Number
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.device import DeviceInfo, Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.memory import Buffer
from lazyml.runtime.numpy.device import NumpyDevice
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan


class Unplugged(CompiledDevice):
    """Plans and compiles as a card with some capabilities would, and runs nothing."""

    def __init__(
        self,
        backend: str,
        capabilities: Capabilities,
        printer: Callable[[Program], str] = repr,
        compiler: Any = None,
    ) -> None:
        super().__init__(DeviceInfo(backend, 0, "none", "discrete"), capabilities)
        self.printer, self.compiler = printer, compiler
        # Its memory is never touched, so the system never has to provide it.
        self.pool = NumpyDevice(lm.get_device("numpy").info).pool

    def print(self, program: Program) -> str:
        return self.printer(program)

    def compile(self, source: str, needs: None) -> Any:
        return self.compiler.compile(source)

    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        raise AssertionError("nothing runs here")

    def _nothing(self, *arguments: object) -> None:
        pass

    _upload = _download = _synchronize = _clear_faults = _nothing

    def _read_faults(self, count: int) -> Iterable[int]:
        return ()

    def binaries(self, programs: Iterable[Program]) -> list[Any]:
        built = self.build(dict(enumerate(programs))).values()
        assert not [str(error) for error in built if isinstance(error, lm.CompileError)]
        return [dispatch.binary for dispatch in built]


class _Skipped(Executable):
    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        pass

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        raise AssertionError("nothing runs here")


class _Planner(Unplugged):
    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__("vulkan", capabilities)
        self.kernels: list[Kernel] = []

    def _prepare(self, plan: Plan, specialise: bool) -> Executable:
        self.kernels += [step.kernel for step in plan.steps]
        return _Skipped()


def kernels_of(work: Callable[[], Iterable[lm.Tensor]], capabilities: Capabilities) -> list[Kernel]:
    """The kernels that a card would run for `work` and its results. Nothing is compiled.

    Unlike `lm.schedule`, this includes what the work starts by itself, as an optimiser's step does.
    """
    planner = _Planner(capabilities)
    with lm.default_device(planner):
        lm.realize(*work())
    return planner.kernels
