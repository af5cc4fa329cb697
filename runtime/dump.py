"""A plan with what its device makes of it, and LAZYML_DUMP, which writes each new one to files."""

from __future__ import annotations

import itertools
import json
import os
import re
from pathlib import Path

from lazyml.runtime.device import Device
from lazyml.runtime.host_steps import on_host
from lazyml.runtime.progress import with_progress
from lazyml.schedule.export import LaunchSize, Record, plan_record, to_dot
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan

_numbers = itertools.count()


def _printed(kernel: Kernel, device: Device) -> tuple[str, LaunchSize | None]:
    from lazyml.runtime.compiled import CompiledDevice  # the code generator is slow to import

    if not isinstance(device, CompiledDevice) or on_host(kernel):
        return device.source(kernel), None
    program = device.lower(kernel)
    return device.text_of(program), LaunchSize(program.grid, program.workgroup_size)


def record_of(plan: Plan, device: Device) -> Record:
    kernels = {step.kernel.signature: step.kernel for step in plan.steps}
    distinct = with_progress(kernels.items(), len(kernels), "printing kernels")
    printed = {signature: _printed(kernel, device) for signature, kernel in distinct}
    steps = [printed[step.kernel.signature] for step in plan.steps]
    record = plan_record(
        plan, [text for text, _ in steps], [size for _, size in steps], str(device)
    )
    return {**record, "model": device.info.model}


def dump_plan(plan: Plan, device: Device, folder: Path) -> None:
    stem = f"plan-{os.getpid()}-{next(_numbers):04}"
    record = record_of(plan, device)
    files = {f"{stem}.dot": to_dot(plan), f"{stem}.json": json.dumps(record)}
    for number, kernel in enumerate(record["kernels"]):
        name = re.sub(r"\W", "_", kernel["name"], flags=re.ASCII)[:80]
        files[f"{stem}-{number:03}-{name}.{device.source_suffix}"] = kernel["source"]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
