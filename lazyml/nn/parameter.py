"""Parameters, and the two ways in which a module's tensors change without changing identity.

Optimisers and captured functions hold the handles, so a new value always goes into the old handle.
"""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ops.creation import TensorLike, as_tensor
from lazyml.tensor.history import grad_enabled
from lazyml.tensor.tensor import Tensor


class Parameter(Tensor):
    """A tensor that a module lists in `parameters()` once it is one of its attributes."""

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        value = as_tensor(data)
        super().__init__(value.node, value.device)
        self.requires_grad_(requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self._snapshot(), self.requires_grad), self.__dict__ or None

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return type(self)(self, self.requires_grad)


def overwrite(tensor: Tensor, value: TensorLike) -> Tensor:
    """`tensor[...] = value`, with no gradient history."""
    token = grad_enabled.set(False)
    try:
        ops.indexing.set_item(tensor, ..., value)
    finally:
        grad_enabled.reset(token)
    return tensor


def replace(tensor: Tensor, value: Tensor) -> None:
    """Make `tensor` a handle on `value`, whose dtype and device may differ."""
    tensor._node, tensor._device, tensor._alias = value.node, value.device, None
