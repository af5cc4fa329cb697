"""Describe and test each device, and say what to install for those that are missing."""

from __future__ import annotations

import argparse
import platform
import shutil
import time

import numpy as np

import lazyml as lm
from lazyml.runtime import disk_cache, registry
from lazyml.runtime.device import Device


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("devices", metavar="DEVICE", nargs="*", help="default: all of them")


def run(arguments: argparse.Namespace) -> int:
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"lazyml {lm.__version__}, {versions}, {platform.platform()}")
    print(f"Compiled kernels are kept in {disk_cache.folder()}")
    if not shutil.which("dot"):
        print("Drawing to .svg and .png needs Graphviz: apt install graphviz. .html does not.")
    # Every device is examined, whatever came of those before it.
    results = [_examine(name) for name in arguments.devices or _all_devices()]
    print(f"\n{results.count(True)} of {len(results)} devices work.")
    return int(not all(results))


def _all_devices() -> list[str]:
    names: list[str] = []
    for backend in registry.BACKENDS:
        try:
            names += map(str, registry.discover(backend))
        except lm.NoDeviceError as error:
            print(f"\n{backend}: none. {error}")
    return names


def _examine(name: str) -> bool:
    from lazyml.cli.self_test import self_test

    try:
        device = lm.get_device(name)
    except lm.NoDeviceError as error:
        print(f"\n{name}: FAILED. {error}")
        return False
    print(f"\n{device}: {device.info.model} ({device.info.kind})")
    for label, text in (device.software() | _abilities(device)).items():
        print(f"  {label:14}{text}", flush=True)
    start, outcomes = time.perf_counter(), dict(self_test(device))
    failures = {program: fault for program, fault in outcomes.items() if fault}
    passed = f"{len(outcomes) - len(failures)} of {len(outcomes)} passed"
    print(f"  {'self-test':14}{passed} in {time.perf_counter() - start:.1f} s")
    for program, fault in failures.items():
        print(f"  FAILED {program}: {fault}")
    if failures:
        print("  Do not trust this device. Update its driver, or choose another: LAZYML_BACKEND")
    return not failures


def _abilities(device: Device) -> dict[str, str]:
    limits = device.capabilities
    if not limits.parallel:
        return {}
    units = [f"{x.dtype} {x.rows}x{x.columns}x{x.depth}" for x in limits.matrix_units]
    memory = device.info.memory_bytes
    return {
        "memory": (f"{memory / 2**30:.1f} GiB, " if memory else "")
        + f"at most {limits.max_buffer_bytes / 2**30:.1f} GiB a tensor",
        "workgroups": f"{limits.max_workgroup_size} threads, in subgroups of "
        f"{limits.subgroup_size}, with {limits.max_shared_bytes // 1024} KiB of shared memory",
        "float64": "yes" if lm.float64 in limits.dtypes else "no",
        "matrix units": ", ".join(units) or "none",
    }
