"""What `pickle` and `copy.deepcopy` do with a tensor. A copy shares no writes with its original."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from lazyml.errors import NoDeviceError
from lazyml.ir.dtypes import DType
from lazyml.runtime.registry import get_device
from lazyml.tensor.realize import Array, upload
from lazyml.tensor.tensor import Tensor


def pickled(x: Tensor) -> tuple[Any, ...]:
    """The value, the device and the gradient. History stays behind, so the copy is a leaf."""
    return restore, (x.numpy(), x.dtype, str(x.device), x.requires_grad, x.grad)


def restore(
    array: Array, dtype: DType, device_name: str, requires_grad: bool, grad: Tensor | None
) -> Tensor:
    """Pickles name this function, so it must keep its place and its arguments."""
    try:
        device = get_device(device_name)
    except NoDeviceError:
        device = get_device()
        warnings.warn(f"tensors pickled on {device_name} are loaded on {device}", stacklevel=2)
    device.require(dtype)
    result = Tensor(upload(array, dtype, device), device).requires_grad_(requires_grad)
    result.grad = grad
    return result


def deep_copy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    """A new handle on the same value, so no memory is taken until one of the two is written."""
    if not x.is_leaf:
        raise RuntimeError(
            "a tensor with gradient history cannot be deep-copied; use detach(), or copy()"
        )
    result = x.detach().requires_grad_(x.requires_grad)
    result.grad = copy.deepcopy(x.grad, memo)
    return result
