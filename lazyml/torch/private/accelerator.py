"""Makes `torch.accelerator`, generators and pinned memory work for our device.

C++ asks a device's hooks and allocator for these, and Python can fill in neither.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from lazyml.torch import module, private, storages
from lazyml.torch.generators import Generator
from lazyml.torch.private import NAME, neighbour

_C: Any = torch._C

#: What the functions of `torch.accelerator` call.
_ANSWERS = {
    "synchronizeDevice": module.synchronize,
    "setDeviceIndex": module.set_device,
    "getStream": module.current_stream,
    "isAllocatorInitialized": module.is_initialized,
    "emptyCache": module.empty_cache,
    "emptyHostCache": lambda: None,  # we pin nothing, and C++ would use an allocator that is null
    "getDeviceStats": module.memory_stats,
    "getMemoryInfo": module.mem_get_info,
    "resetPeakStats": module.reset_peak_memory_stats,
    "resetAccumulatedStats": storages.require_our_device,  # no figure accumulates
}


class _LikeGenerator(type(_C.Generator)):  # type: ignore[misc]
    """`torch.Generator` is a C++ class that cannot be changed, so another stands in for it."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _AnyGenerator:
            return super().__call__(*args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if device is not None and torch.device(device).type == NAME:
            storages.require_our_device(device)
            return Generator()
        return _C.Generator(*args, **kwargs)

    def __instancecheck__(cls, x: Any) -> bool:
        return issubclass(type(x), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return type.__subclasscheck__(_C.Generator if cls is _AnyGenerator else cls, other)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is _AnyGenerator and other is _C.Generator)

    def __hash__(cls) -> int:
        return hash(_C.Generator)


_AnyGenerator = _LikeGenerator("Generator", (_C.Generator,), {"__module__": "torch"})
_fork_rng = torch.random.fork_rng


@functools.wraps(_fork_rng)
@contextlib.contextmanager
def _fork_both(*args: Any, **kwargs: Any) -> Iterator[None]:
    """PyTorch forks one kind of device, which by default would leave out either us or CUDA."""
    given = inspect.signature(_fork_rng).bind(*args, **kwargs).arguments
    forks = [given]
    if given.get("device_type") is None:
        devices = None if given.get("devices") is None else list(given["devices"])
        theirs = devices and [x for x in devices if NAME not in str(x)]
        forks = [given | {"devices": devices and [0], "device_type": NAME}]
        if neighbour.is_available():
            forks.append(given | {"devices": theirs, "device_type": neighbour.device.type})
    with contextlib.ExitStack() as stack:
        for fork in forks:
            stack.enter_context(_fork_rng(**fork))
        yield


_pin = private.composite_kernel(torch.ops.aten._pin_memory.default)


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """Our uploads gain nothing from pinning. It is done for another GPU, if that is in use."""
    if (device is None or device.type == NAME) and not neighbour.is_in_use():
        return tensor.clone()
    return _pin(tensor, device or neighbour.device)  # type: ignore[no-any-return]


def install() -> None:
    for name, answer in _ANSWERS.items():
        setattr(_C, f"_accelerator_{name}", answer)
    torch.Generator = _AnyGenerator  # type: ignore[misc]
    private.replace_everywhere(_fork_rng, _fork_both, "fork_rng")
    private.register_kernel("_pin_memory", _pin_memory, "CPU")
