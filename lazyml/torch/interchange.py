"""Passes values between PyTorch's tensors on our device and `lm.Tensor`, without a copy.

Each library has its own autograd, and gradients do not cross. A tensor whose gradient would be lost
is refused. To join the two, call these inside a `torch.autograd.Function`.
"""

from __future__ import annotations

import torch

from lazyml import ambient
from lazyml.ops import conversion
from lazyml.tensor import tracing
from lazyml.tensor.tensor import Tensor
from lazyml.torch import storages


def as_lazyml(tensor: torch.Tensor) -> Tensor:
    """The present value of a tensor on `"lazyml"`. Later writes to either leave the other alone."""
    if not isinstance(tensor, torch.Tensor) or not storages.is_ours(tensor):
        found = f"one on {tensor.device}" if isinstance(tensor, torch.Tensor) else type(tensor)
        raise TypeError(f"as_lazyml takes a PyTorch tensor on the lazyml device, and got {found}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("gradients do not pass from lazyml to PyTorch; detach() the tensor")
    return storages.value_of(tensor)


def as_torch(tensor: Tensor) -> torch.Tensor:
    """A contiguous tensor on `"lazyml"` with this value. Later writes are not shared."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"as_torch takes an lm.Tensor, and got {type(tensor)}")
    if tensor.requires_grad and ambient.grad_enabled.get():
        raise RuntimeError("gradients do not pass from PyTorch to lazyml; detach() the tensor")
    tracing.give_up("it uses PyTorch's tensors")
    return storages.new_tensor(tensor.detach()._snapshot())


def install() -> None:
    conversion.holders[torch.Tensor] = lambda x: as_lazyml(x) if storages.is_ours(x) else x
