"""Allocating and copying, on the device and across to the host."""

from __future__ import annotations

from typing import Any

import torch

from lazyml import ops
from lazyml.ir import views
from lazyml.ir.dtypes import DType
from lazyml.tensor.tensor import Tensor
from lazyml.torch import layouts, storages
from lazyml.torch.lowering import Result, require_writable
from lazyml.torch.recipes import repeatable
from lazyml.torch.table import kernel, lowers


@lowers("empty.memory_format empty_strided")
def empty(*sizes: Any, dtype: DType, result: Result) -> Tensor:
    return ops.zeros(result.shape, dtype)


@lowers("clone")
def clone(x: Tensor) -> Tensor:
    return x


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    require_writable(target)
    storages.write(target, storages.value_of(source.expand_as(target)))
    return target


def _convert(x: torch.Tensor, dtype: torch.dtype, memory_format: Any) -> torch.Tensor:
    value = storages.converted(storages.value_of(x), dtype)
    return storages.new_tensor(value, _strides_like(x, memory_format))


_copy_on_device = repeatable(_copy, "aten.copy_")
_convert_on_device = repeatable(_convert, "aten._to_copy")


def _strides_like(x: torch.Tensor, memory_format: Any) -> tuple[int, ...]:
    memory_format = memory_format or torch.preserve_format
    return torch.empty_like(x, device="meta", memory_format=memory_format).stride()


def _uploaded(x: torch.Tensor, strides: tuple[int, ...], device: Any = None) -> torch.Tensor:
    """The host puts the elements in their order, so that they need no kernel."""
    order = layouts.memory_order(strides)
    value = storages.upload(x.permute(order), device)
    return storages.new_tensor(layouts.permuted(value, views.inverse_order(order)), strides)


@kernel("copy_")
def copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not storages.is_ours(target):
        return target.copy_(storages.download(source))
    if not storages.is_ours(source):
        source = source.to("cpu", target.dtype)
        device = storages.content_of(target.untyped_storage())[1]
        source = _uploaded(source, _strides_like(source, None), device)
    return _copy_on_device(target, source)  # type: ignore[no-any-return]


@kernel("_to_copy")
def to_copy(
    x: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the lazyml device has no {layout} tensors")
    dtype, source = dtype or x.dtype, x.device
    if device is None or device == source or (device.type == source.type and not device.index):
        return _convert_on_device(x, dtype, memory_format)  # type: ignore[no-any-return]
    strides = _strides_like(x, memory_format)
    if device.type != "lazyml":
        return torch.empty_strided(x.shape, strides, dtype=dtype, device=device).copy_(x)
    storages.require_our_device(device)
    return _uploaded(x.to("cpu", dtype), strides)


@kernel("_local_scalar_dense")
def item(x: torch.Tensor) -> Any:
    return storages.download(x).item()


@kernel("record_stream")
def record_stream(x: torch.Tensor, stream: torch.Stream) -> None:
    """All streams are one, so memory is never reused too early."""
    storages.require_our_device(stream.device)
