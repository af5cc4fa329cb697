"""Tells PyTorch of the device. The public way takes a C++ extension."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lazyml.torch.private import KEY, NAME, engine

_C: Any = torch._C
_library = torch.library.Library("aten", "IMPL")


def register_device(module: ModuleType) -> None:
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=engine.Guard())
    engine.install()
    for key in (KEY, f"Autograd{KEY}"):
        _library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)


def _can_swap_data(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether `old.data = new` is allowed. If not, `Module.to` unties parameters."""
    return _C._dispatch_keys(old) == _C._dispatch_keys(new) or (_is_plain(old) and _is_plain(new))


def _is_plain(x: torch.Tensor) -> bool:
    if x.is_meta or x.is_nested or x.is_quantized or x.layout != torch.strided:
        return False
    keys, key = _C._dispatch_keys(x), _C.DispatchKey
    wrappers = key.Python, key.Functionalize, key.FuncTorchBatched, key.FuncTorchGradWrapper
    return not any(map(keys.has, wrappers))
