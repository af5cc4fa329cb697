"""The NumPy back end: runs plans on the host, kernel by kernel. It is the others' reference."""

from __future__ import annotations

from lazyml.runtime.device import Device, DeviceInfo


def discover() -> list[DeviceInfo]:
    return [DeviceInfo("numpy", 0, "NumPy on the host", "software")]


def open_device(info: DeviceInfo) -> Device:
    from lazyml.runtime.numpy.device import NumpyDevice

    return NumpyDevice(info)
