"""Compiles the workloads for one chip, in a process that has that chip's driver."""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lazyml as lm
from lazyml.codegen.kernel_ir.program import Program
from lazyml.ir.node import Op
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.variants import variants
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.vector_products import vector_side
from tools.vendor_checks import validation
from tools.vendor_checks.chips import CHIPS
from tools.vendor_checks.metal import Metal
from tools.vendor_checks.results import GRADIENT, Result, Row
from tools.vendor_checks.reuse import reuse
from tools.vendor_checks.unplugged import kernels_of
from tools.vendor_checks.workloads import WORKLOADS

#: After this much processor time on one kernel, the process ends with SIGPROF.
PATIENCE_SECONDS = 120
_KINDS = {
    Op.MATMUL: "matmul",
    Op.ATTENTION: "attention",
    Op.ATTENTION_GRAD: GRADIENT,
    Op.REDUCE: "rows",
    Op.SCAN: "scan",
    Op.ROUTINE: "routine",
}
_MULTIPLYING = ("matmul", "matrix-vector", "attention", GRADIENT)


class Job(NamedTuple):
    chip: str
    workloads: list[str]
    #: Whether to compile each variant that tuning would try.
    variants: bool
    #: Whether to keep each kernel's source.
    sources: bool
    #: The command that runs SPIRV-Cross.
    spirv_cross: str


class _Driver:
    """A chip's own driver, under the validation layer."""

    def __init__(self, job: Job, result: Result) -> None:
        self._log = validation.Log()
        self.device = device = lm.get_device("vulkan")
        result.description = f"{device.info.model}, {device.software()['driver']}"
        result.errors += self._log.news()
        if not self._log.is_live(device.handle):
            result.errors.append("the validation layer is not active")
        recorded = CHIPS[job.chip].capabilities
        for name in (field.name for field in dataclasses.fields(recorded)):
            if (found := getattr(device.capabilities, name)) != (kept := getattr(recorded, name)):
                result.errors.append(f"the driver gives {name}={found}, and chips.py has {kept}")

    def check(self, program: Program, row: Row) -> None:
        start = time.process_time()
        built = self.device.build({0: program})[0]
        row.seconds = time.process_time() - start
        row.errors += self._log.news()
        if isinstance(built, lm.CompileError):
            row.errors.append(str(built))
        elif statistics := built.binary.statistics:
            row.registers, row.spills = statistics.registers, statistics.spills
            row.instructions = statistics.instructions
        else:
            row.errors.append("the driver gave no statistics")


def _kind(kernel: Kernel) -> str:
    if kernel.leader is None:
        return "pointwise"
    if kernel.leader.op is Op.MATMUL and vector_side(kernel.leader) is not None:
        return "matrix-vector"
    return _KINDS.get(kernel.leader.op, "pointwise")


def _programs(lower: Callable[[Any], Program], every: bool) -> Iterator[tuple[str, Program]]:
    """A kernel's first choice and perhaps its other variants, each with its name."""
    chosen = []

    def note(default: Any, others: Callable[[], Iterable[Any]]) -> Any:
        chosen.append(repr(default))
        return default

    program = lower(note)
    yield "".join(chosen), program
    if every:
        yield from variants(lower)


def _kernels(job: Job, device: CompiledDevice) -> Iterator[tuple[Row, Program]]:
    """The programs whose sources differ, each with the row that it is to fill."""
    signatures, sources = set(), set()
    for name in job.workloads:
        work, dtype, generic = WORKLOADS[name]
        if dtype not in device.capabilities.dtypes:
            continue
        for kernel in kernels_of(work, device.capabilities):
            if (kernel.signature, generic) in signatures:
                continue
            signatures.add((kernel.signature, generic))
            lower = functools.partial(device.lower, kernel, generic, ())
            for number, (variant, program) in enumerate(_programs(lower, job.variants)):
                if (source := device.print(program)) in sources:
                    continue
                sources.add(source)
                row = Row(name, kernel.name, _kind(kernel), variant, is_default=not number)
                row.threads, row.source = program.workgroup_size, source * job.sources
                if row.kind in _MULTIPLYING:
                    row.reuse = reuse(program, device.capabilities.subgroup_size)
                yield row, program


def _work(job: Job, result: Result, save: Callable[[], None]) -> None:
    target = _Driver(job, result) if CHIPS[job.chip].driver else Metal(job.spirv_cross, result)
    for row, program in _kernels(job, target.device):
        # What is saved stands if the driver crashes.
        result.rows.append(dataclasses.replace(row, errors=["the process ended in this kernel"]))
        save()
        signal.setitimer(signal.ITIMER_PROF, PATIENCE_SECONDS)
        target.check(program, row)
        signal.setitimer(signal.ITIMER_PROF, 0)
        result.rows[-1] = row


def main() -> None:
    """Read a job from standard input, and write its result to the file that the argument names."""
    job = Job(*pickle.load(sys.stdin.buffer))
    result = Result(job.chip)

    def save() -> None:
        Path(sys.argv[1]).write_bytes(pickle.dumps(result))

    try:
        _work(job, result, save)
    except Exception:
        result.errors.append(traceback.format_exc().rstrip())
    save()
    os._exit(0)  # at exit, lazyml would wait for a GPU that never answers


if __name__ == "__main__":
    main()
