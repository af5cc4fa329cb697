"""The host's processor behind lazyml's device interface."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lazyml.codegen.kernel_builder import MAX_ELEMENTS
from lazyml.codegen.kernel_ir.program import Program
from lazyml.codegen.printers.llvm import ENTRY_POINT, print_llvm
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities, Processor
from lazyml.ir.node import Op
from lazyml.ir.printer import format_graph
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.cpu.compiler import VERSION, Compiler
from lazyml.runtime.cpu.jobs import Jobs
from lazyml.runtime.cpu.memory import ALIGNMENT, allocate
from lazyml.runtime.cpu.targets import Target
from lazyml.runtime.cpu.workers import SCRATCH_BYTES, Workers
from lazyml.runtime.device import Bytes, DeviceInfo, Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.faults import TABLE_WORDS
from lazyml.runtime.host_steps import SegmentedPlan
from lazyml.runtime.memory import Buffer, MemoryPool
from lazyml.runtime.numpy.device import InterpretedPlan
from lazyml.runtime.numpy.interpreter import Interpreter
from lazyml.runtime.numpy.memory import first_bytes, host_memory
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan


def capabilities(target: Target, cores: int) -> Capabilities:
    return Capabilities(
        frozenset(dtypes.ALL),
        processor=Processor(cores, *target.vectors),
        # The scheduler cuts sums by this. Were it the cores, results would depend on their number.
        compute_units=16,
        max_workgroups=1 << 31,
        max_shared_bytes=SCRATCH_BYTES,
        max_buffer_bytes=host_memory(),
        alignment=ALIGNMENT,
    )


def _is_left_to_numpy(kernel: Kernel) -> bool:
    """NumPy's sorts, transforms and LAPACK are compiled already, and custom kernels are Python.

    It also takes the tensors that are too large for a kernel's indices, except in attention.
    """
    op = kernel.leader and kernel.leader.op
    is_huge = any(node.size > MAX_ELEMENTS for node in (*kernel.inputs, *kernel.outputs))
    is_numpys = op in (Op.ROUTINE, Op.CUSTOM)
    return is_numpys or (is_huge and op not in (Op.ATTENTION, Op.ATTENTION_GRAD))


class CpuDevice(CompiledDevice):
    """Compiles kernels for `target`, and runs them on `cores` threads."""

    source_suffix = "ll"
    rough_rates = 1e10, 5e10

    def __init__(self, info: DeviceInfo, target: Target, cores: int) -> None:
        super().__init__(info, capabilities(target, cores))
        self.driver = target, VERSION, cores
        self.compiler, self._cores = Compiler(target), cores
        self.pool = MemoryPool(allocate, lambda _: None, ALIGNMENT)
        self._fault_table = np.zeros(TABLE_WORDS, np.uint32)
        self._interpreter = Interpreter()

    @functools.cached_property
    def _workers(self) -> Workers:
        return Workers(self.compiler, self._cores)

    def software(self) -> dict[str, str]:
        bits = 8 * self.compiler.target.vectors[0]
        return {"compiler": f"LLVM {VERSION}, for {self._cores} threads and {bits}-bit vectors"}

    def _upload(self, buffer: Buffer, data: Bytes) -> None:
        first_bytes(buffer, data.size)[:] = data

    def _download(self, buffer: Buffer, out: Bytes) -> None:
        out[:] = first_bytes(buffer, out.size)

    def _synchronize(self) -> None:
        """There is nothing to wait for: a run has finished by the time that it returns."""

    def _read_faults(self, count: int) -> Iterable[int]:
        return {*self._fault_table[:count].nonzero()[0].tolist(), *self._interpreter.faults}

    def _clear_faults(self) -> None:
        self._fault_table[:], self._interpreter.faults = 0, set()

    def compiles(self, kernel: Kernel) -> bool:
        is_own = self.capabilities.processor is not None  # and not part of a plan for a GPU
        return is_own and super().compiles(kernel) and not _is_left_to_numpy(kernel)

    def source(self, kernel: Kernel) -> str:
        return super().source(kernel) if self.compiles(kernel) else format_graph(kernel.outputs)

    def print(self, program: Program) -> str:
        return print_llvm(program)

    def compile(self, source: str, needs: None) -> Any:
        return self.compiler.load(source, [ENTRY_POINT], {})

    def _prepare(self, plan: Plan, specialise: bool) -> Executable:
        kinds = {_is_left_to_numpy(step.kernel) for step in plan.steps}
        if len(kinds) > 1:
            prepare = functools.partial(self._prepare, specialise=specialise)
            return SegmentedPlan(plan, prepare, apart=_is_left_to_numpy)
        if True in kinds:
            return InterpretedPlan(plan, self._interpreter)
        return super()._prepare(plan, specialise)

    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        seconds = [self.rough_seconds(step.kernel) for step in plan.steps]
        return Jobs(self._workers, plan, dispatches, seconds, self._fault_table.ctypes.data)
