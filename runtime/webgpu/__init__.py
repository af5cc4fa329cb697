"""The WebGPU back end, through `wgpu`, which runs on Vulkan, Metal or Direct3D 12."""

from __future__ import annotations

from lazyml.errors import NoDeviceError
from lazyml.runtime.device import Device, DeviceInfo


def discover() -> list[DeviceInfo]:
    try:
        from lazyml.runtime.webgpu.adapters import usable_adapters
    except (ImportError, OSError) as error:
        raise NoDeviceError(
            f'wgpu is not installed. Run `pip install "wgpu>=0.33,<0.34"` ({error})'
        ) from error
    return list(usable_adapters())


def open_device(info: DeviceInfo) -> Device:
    from lazyml.runtime.webgpu.adapters import usable_adapters
    from lazyml.runtime.webgpu.device import WebgpuDevice

    return WebgpuDevice(info, usable_adapters()[info])
