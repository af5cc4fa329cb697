"""Our values under PyTorch's tensors.

A tensor of our device is a plain `torch.Tensor`, and its *storage* carries the value. PyTorch so
keeps the books of views, aliases and versions, and a write is a new value for the storage.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np
import torch

from lazyml import ops
from lazyml.ir.collector import untrack
from lazyml.ir.node import Node
from lazyml.ops.conversion import cast, expand
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device
from lazyml.tensor import realize, tracing
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.tensor import Tensor
from lazyml.torch import layouts, private, verdicts
from lazyml.torch.dtypes import ours, theirs
from lazyml.torch.layouts import Growth, Layout
from lazyml.torch.pending import recording, work

Storage = Any


#: What a storage carries, as its attribute `content`. A plain tuple is the quickest to make.
Content = tuple[Node, Device, Growth | None]

#: Libraries tell shared and overlapping tensors by `data_ptr()`, so each storage has a range of
#: numbers. They lie where no processor has memory.
_FIRST_ADDRESS, _ADDRESSES = 1 << 62, 1 << 61
_used = 0
#: PyTorch's own name for the device, which stands before and after we have given it ours.
_DEVICE = torch.device("privateuseone", 0)


def new_storage(content: Content, nbytes: int) -> Storage:
    """A storage of our device. The caller lists it in `work` if its node is pending."""
    global _used
    _used = start = (_used + (nbytes | 511) + 1) % _ADDRESSES
    storage = private.storage_at(_FIRST_ADDRESS + _ADDRESSES - start, _DEVICE, nbytes)
    storage.content = content
    return storage


def holding(value: Tensor) -> Storage:
    """A new storage whose bytes are those of `value`."""
    storage = new_storage((value.node, value.device, None), value.node.nbytes)
    note_pending(storage)
    return storage


def note_pending(storage: Storage) -> None:
    if not recording.get():
        work.storages.append(reference := weakref.ref(storage))
        untrack(reference)


def is_ours(tensor: torch.Tensor) -> bool:
    return tensor.device.type == private.NAME


def require_our_device(device: torch.device | str | int | None) -> None:
    if device is None or (isinstance(device, int) and device < 0):  # both mean the current one
        return
    device = torch.device(private.NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type != private.NAME:
        raise ValueError(f"expected the lazyml device, but got {device}")
    if device.index:
        raise RuntimeError(f"there is no device {device}; LAZYML_BACKEND picks the GPU of lazyml:0")


def content_of(storage: Storage) -> Content:
    try:
        return storage.content  # type: ignore[no-any-return]
    except AttributeError:
        if storage.device == _DEVICE:
            raise RuntimeError(
                "this tensor lost its storage when another on it was resized; PyTorch 2.13 keeps it"
            ) from None
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {_DEVICE} and "
            f"{storage.device}"
        ) from None


def growth_of(tensor: torch.Tensor) -> Growth | None:
    return content_of(tensor.untyped_storage())[2]


def whole_value(storage: Storage) -> Tensor:
    """All that a storage holds, in any shape and dtype."""
    tracing.give_up("it uses PyTorch's tensors")
    node, device, growth = content_of(storage)
    whole = Tensor(node, device)
    if growth is None:
        return whole
    return whole[(slice(None),) * growth.axis + (slice(growth.length),)]._snapshot()


def assign(storage: Storage, value: Tensor) -> None:
    """Give a storage a new value with as many bytes."""
    storage.content = value.node, value.device, None
    note_pending(storage)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _with_lazy_signs(value: Tensor, tensor: torch.Tensor) -> Tensor:
    value = ops.conj(value) if tensor.is_conj() else value
    return ops.negative(value) if tensor.is_neg() else value


def value_of(tensor: torch.Tensor) -> Tensor:
    """The present value of a tensor of our device. Later writes to either leave the other alone."""
    if found := in_padded_value(tensor):
        whole, layout, _ = found
    else:
        whole = layouts.as_elements_of(whole_value(tensor.untyped_storage()), ours(tensor.dtype))
        layout = layout_of(tensor)
    return _with_lazy_signs(layouts.read(whole, layout), tensor)._snapshot()


def in_padded_value(tensor: torch.Tensor) -> tuple[Tensor, Layout, int | None] | None:
    """For a tensor on a growing storage: its padded value, and `layouts.around_padding`."""
    node, device, growth = content_of(tensor.untyped_storage())
    if growth is None or node.dtype is not ours(tensor.dtype) or not tensor.numel():
        return None
    found = layouts.around_padding(layout_of(tensor), node.shape, growth)
    return found and (Tensor(node, device), *found)


def new_tensor(value: Tensor, strides: tuple[int, ...] | None = None) -> torch.Tensor:
    """A tensor with a storage of its own. It is row-major unless it is given strides."""
    layout = layouts.row_major(value.shape) if strides is None else Layout(value.shape, strides)
    zeros = ops.zeros(layout.reach, value.dtype, device=value.device)
    storage = holding(layouts.written(zeros, layout, value))
    return private.tensor_on(storage, theirs(value.dtype), *layout)


def converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's cast, which drops an imaginary part."""
    if value.dtype.is_complex and not dtype.is_complex:
        value = value != 0 if dtype is torch.bool else ops.real(value)
    return cast(value, ours(dtype))


def write(tensor: torch.Tensor, value: Tensor) -> None:
    """Write to the elements that a tensor shows. `value` is cast and broadcast to it."""
    layout, storage = layout_of(tensor), tensor.untyped_storage()
    value = expand(_with_lazy_signs(converted(value, tensor.dtype), tensor), layout.shape)
    before = whole_value(storage)
    if value.device is not before.device:
        raise RuntimeError(f"one operation got tensors on {value.device} and {before.device}")
    after = layouts.written(layouts.as_elements_of(before, value.dtype), layout, value)
    if spare := before.nbytes - after.nbytes:  # the bytes that do not fill a last element
        flat = reshaped(before, (before.size,))
        after = layouts.as_elements_of(after, before.dtype)
        after = ops.concat([reshaped(after, (after.size,)), flat[-spare // flat.itemsize :]])
    assign(storage, after)


def resize(tensor: torch.Tensor, layout: Layout) -> None:
    """Give a tensor another layout, and if that needs one, a longer storage with the same start."""
    storage, dtype = tensor.untyped_storage(), ours(tensor.dtype)
    if layout.reach * dtype.itemsize > storage.nbytes():
        old = layouts.as_elements_of(whole_value(storage), dtype)
        rest = ops.zeros(layout.reach - old.size, dtype, device=old.device)
        value = ops.concat([reshaped(old, (old.size,)), rest]) if old.size else rest
        storage = _lengthened(storage, value)
    private.set_storage(tensor, storage, layout.offset, layout.shape, layout.strides)


def _lengthened(storage: Storage, value: Tensor) -> Storage:
    """Other tensors on the storage must see later writes, or else refuse to be used."""
    longer = holding(value)
    if recording.get():
        return longer
    if private.swap_extents:
        private.swap_extents(storage, new_storage(longer.content, 0))
        private.swap_extents(storage, longer)
        assign(storage, value)
        return storage
    if storage.nbytes():
        work.run_unasked()  # which forgets the storage
        del storage.content
    return longer


def upload(tensor: torch.Tensor, device: Device | None = None) -> Tensor:
    """A copy of a CPU tensor's value."""
    dtype, device = ours(tensor.dtype), get_device(device)
    device.require(dtype)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # one element has any stride
    work.before_upload(data.size)
    array = data.view(dtype.storage.dtype).reshape(tuple(tensor.shape))
    return Tensor(realize.upload(array, dtype, device), device)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous CPU tensor with the value of one of ours. All pending work is started."""
    work.run_unasked()
    verdicts.read_all()
    found, shape = in_padded_value(tensor), tuple(tensor.shape)
    if found and found[2] is not None and not (tensor.is_conj() or tensor.is_neg()):
        # The padding comes along, since dropping it would take a plan for each length.
        whole, layout, _ = found
        return download(new_tensor(whole)).as_strided(*layout).contiguous()
    array = value_of(tensor).numpy()
    if not math.prod(shape):
        return torch.empty(shape, dtype=tensor.dtype, device="cpu")
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(tensor.dtype).view(shape)
