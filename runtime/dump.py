"""Describes a plan with its kernels' sources, for the viewer and for LAZYML_DUMP's files."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lazyml.ir.dtypes import Number
from lazyml.runtime.device import Device
from lazyml.runtime.memory import block_size, bytes_in_use
from lazyml.runtime.progress import with_progress
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan
from lazyml.schedule.reports.export import LaunchSize, Record, add_scalars, plan_record, to_dot

_numbers = itertools.count()


def _printed(kernel: Kernel, device: Device) -> tuple[str, LaunchSize | None]:
    from lazyml.runtime.compiled import CompiledDevice  # the code generator is slow to import

    if not isinstance(device, CompiledDevice) or not device.compiles(kernel):
        return device.source(kernel), None
    program = device.lower(kernel)
    return device.text_of(program), LaunchSize(program.grid, program.workgroup_size)


def _allocated(plan: Plan, device: Device) -> int:
    """The bytes of a run's allocations, rounded up as a pool does."""
    limits = device.capabilities
    return sum(block_size(n, limits.alignment, limits.max_buffer_bytes) for n in plan.allocations)


def peak_of(plan: Plan, device: Device) -> int:
    """The bytes that would be in use if the plan started now. The caller holds the lock."""
    return bytes_in_use() + _allocated(plan, device)


def record_of(plan: Plan, device: Device, peak: int) -> Record:
    """A plan's description for the viewer. `peak` is all the bytes in use while it runs."""
    kernels = {step.kernel.signature: step.kernel for step in plan.steps}
    distinct = with_progress(kernels.items(), len(kernels), "printing kernels")
    printed = {signature: _printed(kernel, device) for signature, kernel in distinct}
    steps = [printed[step.kernel.signature] for step in plan.steps]
    record = plan_record(
        plan, [text for text, _ in steps], [size for _, size in steps], str(device)
    )
    memory = record["memory"]
    memory.update(peak=peak, others=max(peak - memory["inputs"] - _allocated(plan, device), 0))
    return {**record, "model": device.info.model}


def dump_plan(plan: Plan, device: Device, scalars: Sequence[Number], folder: Path) -> None:
    """Write a plan to `folder`: a Graphviz file, a JSON file, and each kernel's source."""
    stem = f"plan-{os.getpid()}-{next(_numbers):04}"
    record = record_of(plan, device, peak_of(plan, device))
    add_scalars(record, plan, [scalars])
    files = {f"{stem}.dot": to_dot(plan, [scalars]), f"{stem}.json": json.dumps(record)}
    for number, kernel in enumerate(record["kernels"]):
        name = re.sub(r"\W", "_", kernel["name"], flags=re.ASCII)[:80]
        files[f"{stem}-{number:03}-{name}.{device.source_suffix}"] = kernel["source"]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
