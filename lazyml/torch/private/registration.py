"""Tells PyTorch of the device. The public way takes a C++ extension."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lazyml.torch import module, private
from lazyml.torch.private import (
    KEY,
    NAME,
    Operator,
    accelerator,
    checkpointing,
    engine,
    memory,
    neighbour,
    tracers,
)

_C: Any = torch._C
#: Other kinds of tensors have dispatch keys of their own.
_KINDS = {
    "Sparse": "sparse",
    "SparseCsr": "sparse",
    "Quantized": "quantized",
    "NestedTensor": "strided nested",
}


def require_free_place() -> None:
    holder = _C._get_privateuse1_backend_name()
    if holder != "privateuseone" or hasattr(torch, holder):
        raise ImportError(
            f"PyTorch has room for one device from another package, and {holder!r} has taken it. "
            "Do not import that package. If PyTorch loads it by itself, set "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )


def register_device() -> None:
    # Without the first, checkpointing skips our random state. Without the second, seeding does.
    vars(module).update(_initialized=True, _is_in_bad_fork=lambda: False)
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=engine.Guard())
    for part in (engine, memory, accelerator, neighbour, tracers, checkpointing):
        part.install()
    for key in (KEY, f"Autograd{KEY}"):
        private.register_kernel("_has_compatible_shallow_copy_type", _can_swap_data, key)
    for prefix, kind in _KINDS.items():
        private.register_fallback(functools.partial(_refuse, kind), prefix + KEY)
    wrap = torch.ops.aten._sparse_compressed_tensor_unsafe.default  # which needs no other kernel
    private.register_kernel(wrap, functools.partial(_refuse, "sparse", wrap), f"SparseCsr{KEY}")


def _refuse(kind: str, op: Operator, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"the lazyml device has no {kind} tensors, which {op} needs")


def _can_swap_data(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether `old.data = new` is allowed. If not, `Module.to` unties parameters."""
    return _C._dispatch_keys(old) == _C._dispatch_keys(new) or (_is_plain(old) and _is_plain(new))


def _is_plain(x: torch.Tensor) -> bool:
    if x.is_meta or x.is_nested or x.is_quantized or x.layout != torch.strided:
        return False
    keys, key = _C._dispatch_keys(x), _C.DispatchKey
    wrappers = key.Python, key.Functionalize, key.FuncTorchBatched, key.FuncTorchGradWrapper
    return not any(map(keys.has, wrappers))
