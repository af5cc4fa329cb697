"""The OpenCL back end, through `pyopencl`. It needs OpenCL 1.2."""

from __future__ import annotations

from lazyml.errors import NoDeviceError
from lazyml.runtime.device import Device, DeviceInfo


def discover() -> list[DeviceInfo]:
    try:
        from lazyml.runtime.opencl.platforms import usable_devices
    except ImportError as error:
        raise NoDeviceError(
            f"pyopencl is not installed. Run `pip install pyopencl` ({error})"
        ) from error
    return list(usable_devices())


def open_device(info: DeviceInfo) -> Device:
    from lazyml.runtime.opencl.device import OpenclDevice
    from lazyml.runtime.opencl.platforms import usable_devices

    return OpenclDevice(info, usable_devices()[info])
