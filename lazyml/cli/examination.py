"""The parts of `lazyml doctor` that load drivers. They print each finding at once."""

from __future__ import annotations

import time

import lazyml as lm
from lazyml.cli.benchmark import MEASUREMENTS
from lazyml.cli.self_test import self_test
from lazyml.runtime import registry
from lazyml.runtime.device import Device
from lazyml.runtime.vulkan.shaderc import find_compiler


def find(backend: str) -> list[str]:
    """The names of a back end's devices. If it has none, say what to install."""
    try:
        return [str(info) for info in registry.discover(backend)]
    except Exception as error:
        print(f"\n{backend}: none. {_described(error)}")
    if backend == "vulkan":
        try:
            find_compiler(set(), 2)  # so that one round of installing is enough
        except lm.NoDeviceError as error:
            print(f"  Also, {error}")
    return []


def examine(name: str, measure: bool) -> bool:
    """Describe a device, test it, and perhaps measure it. Returns whether all went well."""
    try:
        device = lm.get_device(name)
        _row("device", f"{device.info.model} ({device.info.kind})")
        for label, text in (device.software() | _abilities(device)).items():
            _row(label, text)
        passed = _test(device)
    except Exception as error:
        print(f"  FAILED. {_described(error)}")
        return False
    if measure and device.info.backend != "numpy":
        for label, measurement in MEASUREMENTS.items():
            try:
                _row(label, measurement(device))
            except Exception as error:
                _row(label, f"FAILED. {_described(error)}")
                passed = False
    return passed


def _row(label: str, text: str) -> None:
    print(f"  {label:13} {text}")


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, lm.NoDeviceError) else f"{type(error).__name__}: {error}"


def _test(device: Device) -> bool:
    start, outcomes = time.perf_counter(), dict(self_test(device))
    failures = {program: fault for program, fault in outcomes.items() if fault}
    passed = f"{len(outcomes) - len(failures)} of {len(outcomes)} passed"
    _row("self-test", f"{passed} in {time.perf_counter() - start:.1f} s")
    for program, fault in failures.items():
        print(f"  FAILED {program}: {fault}")
    if failures:
        print("  Do not trust this device. Update its driver, or choose another: LAZYML_BACKEND")
    return not failures


def _abilities(device: Device) -> dict[str, str]:
    limits = device.capabilities
    if not limits.is_gpu:
        return {}
    units = [f"{x.dtype} {x.rows}x{x.columns}x{x.depth}" for x in limits.matrix_units]
    memory = device.info.memory_bytes
    budgets = {"a thread": limits.registers, "a workgroup": limits.workgroup_registers}
    registers = [f"{count} {holder}" for holder, count in budgets.items() if count]
    return {
        "memory": (f"{memory / 2**30:.1f} GiB, " if memory else "")
        + f"at most {limits.max_buffer_bytes / 2**30:.1f} GiB a tensor",
        "workgroups": f"{limits.max_workgroup_size} threads, "
        f"with {limits.max_shared_bytes // 1024} KiB of shared memory",
        "subgroups": f"{limits.subgroup_size} threads" if limits.subgroup_size > 1 else "not used",
        "registers": ", ".join(registers) or "no budget",
        "float64": "yes" if lm.float64 in limits.dtypes else "no",
        "matrix units": ", ".join(units) or "none",
    }
