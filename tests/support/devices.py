"""The devices that tests run on."""

import dataclasses
import functools
import os
from unittest import mock

import pytest

import lazyml as lm
from lazyml.runtime import registry

#: Tests that take the `device` fixture run on each of these.
BACKENDS = os.environ.get("LAZYML_TEST_BACKENDS", "numpy,cpu,vulkan").split(",")
#: For the few tests that are about back ends. CUDA has no software driver, so it must be asked for.
EVERY_BACKEND = ["numpy", "cpu", "vulkan", "opencl", "webgpu", *({"cuda"} & set(BACKENDS))]

#: Lower than any real device's, so that small tensors meet every limit.
LOW_LIMITS = {
    "max_workgroup_size": 32,
    "max_workgroups": 48,
    "max_shared_bytes": 2048,
    "max_bindings": 8,
    "max_buffer_bytes": 1 << 24,
    "subgroup_size": 1,
    "float_atomics": False,
    "matrix_units": (),
    "workgroup_tiles": frozenset(),
}


def require(name):
    """A device by name. Without its driver the test is skipped, except in CI, where it fails."""
    if name == "limited":
        return variant("vulkan", **LOW_LIMITS)
    if name == "avx2":
        return lesser_cpu()
    try:
        registry.discover(name.partition(":")[0])  # or "cpu" might be NumPy
        return lm.get_device(name)
    except lm.NoDeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def open_cpu(cores, target=None):
    from lazyml.runtime.cpu.device import CpuDevice  # which needs llvmlite

    first = require("cpu")
    return CpuDevice(first.info, target or first.compiler.target, cores)


@functools.cache
def lesser_cpu():
    """This processor as the oldest that kernels run on, and with an odd number of threads."""
    target = require("cpu").compiler.target
    if target.architecture != "x86_64":
        pytest.skip("needs an x86-64 processor")
    return open_cpu(3, target._replace(processor="haswell", features=""))


_vulkan_handles = {}


def open_vulkan(physical):
    """A device that shares its VkDevice with others, as NVIDIA's driver gives a process few."""
    from lazyml.runtime.vulkan import device  # which needs the Vulkan loader

    key = physical.info.index, *physical.extensions
    if key not in _vulkan_handles:
        _vulkan_handles[key] = device._create_device(physical)
    with mock.patch.object(device, "_create_device", return_value=_vulkan_handles[key]):
        return device.VulkanDevice(physical)


def reopened(name, **capabilities):
    """A second handle on a device, which claims other capabilities."""
    first = require(name)
    if first.info.backend == "vulkan":
        device = open_vulkan(first.physical)
    elif first.info.backend == "cpu":
        device = open_cpu(first.capabilities.processor.cores, first.compiler.target)
    else:
        device = registry.backend_module(first.info.backend).open_device(first.info)
    device.capabilities = dataclasses.replace(device.capabilities, **capabilities)
    return device


#: Tests share these, so only a `reopened` device may be changed.
variant = functools.cache(reopened)


def without_doubles(name, wide_integers=True):
    offered = require(name).capabilities
    if offered.processor and not wide_integers:
        pytest.skip("every CPU has 64-bit integers")
    return variant(
        name,
        dtypes=offered.dtypes - {lm.float64},
        wide_integers=wide_integers and offered.wide_integers,
    )


#: For a test of `device` that compiles many kernels: only NumPy's run of it is a default test.
slow_if_compiled = pytest.mark.parametrize(
    "device",
    [x if x == "numpy" else pytest.param(x, marks=pytest.mark.slow) for x in BACKENDS],
    indirect=True,
)
