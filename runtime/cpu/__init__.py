"""The CPU back end: kernels become machine code through `llvmlite`, and run on all the cores."""

from __future__ import annotations

from lazyml.errors import NoDeviceError
from lazyml.runtime.device import Device, DeviceInfo
from lazyml.runtime.settings import usable_cores


def discover() -> list[DeviceInfo]:
    try:
        from lazyml.runtime.cpu.targets import host
    except (ImportError, OSError) as error:
        raise NoDeviceError(
            f"llvmlite does not load. Run `pip install llvmlite` ({error})"
        ) from error
    return [DeviceInfo("cpu", 0, f"{host().processor} through LLVM", "software")]


def open_device(info: DeviceInfo) -> Device:
    from lazyml.runtime.cpu.device import CpuDevice
    from lazyml.runtime.cpu.targets import host

    return CpuDevice(info, host(), usable_cores())
