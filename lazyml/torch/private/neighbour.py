"""Keeps the accelerator that PyTorch was built for, such as CUDA, working beside us.

PyTorch knows one accelerator, and prefers ours as soon as that has its name.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from lazyml.torch import private
from lazyml.torch.private import native

_C: Any = torch._C

#: The CPU, if the build has no accelerator. This is read before we register.
device: torch.device = torch.accelerator.current_accelerator() or torch.device("cpu")


def is_available() -> bool:
    return device.type != "cpu" and torch.get_device_module(device).is_available()


def is_in_use() -> bool:
    if device.type == "cpu":
        return False
    module = torch.get_device_module(device)
    return bool(getattr(module, "is_initialized", module.is_available)())


_lock = threading.Lock()
_passes = 0


@contextlib.contextmanager
def as_accelerator() -> Iterator[None]:
    """Give it back its place for a backward pass, whose steps find their streams only by that."""
    claim = native.accelerator_flag()

    def count(change: int) -> None:
        global _passes
        with _lock:
            _passes += change
            if claim is not None:
                claim.value = not _passes

    count(1)
    try:
        yield
    finally:
        count(-1)


def _cuda(tensor: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A bare index would be taken for one of the accelerator's."""
    device = torch.device("cuda", device) if isinstance(device, int) else device
    return _C.TensorBase.cuda(tensor, device, *args, **kwargs)  # type: ignore[no-any-return]


_is_pinned_for = private.composite_kernel(torch.ops.aten.is_pinned.default)


def _is_pinned(tensor: torch.Tensor, for_device: torch.device | None = None) -> bool:
    if for_device is not None:
        return bool(_is_pinned_for(tensor, for_device))
    return is_in_use() and tensor.is_pinned(device)


def _parallel_device_type() -> str | None:
    """`DataParallel` needs CUDA's scatter. Without a device, it just calls its module."""
    found = torch._utils._get_available_device_type()
    return None if found == private.NAME else found


def install() -> None:
    data_parallel: Any = sys.modules[torch.nn.DataParallel.__module__]
    data_parallel._get_available_device_type = _parallel_device_type
    # `torch.distributed` picks its back end by this. `get_device_module` caches that it is us.
    torch.get_device_module()
    torch.get_device_module(None)
    _C._get_accelerator = lambda check=False: device if is_available() else torch.device("cpu")
    if device.type != "cpu":
        warnings.filterwarnings("ignore", "The argument 'device'", module=__name__)
        private.register_kernel("is_pinned", _is_pinned, "CPU")
    if device.type == "cuda":
        torch.Tensor.cuda = _cuda  # type: ignore[assignment, method-assign]
