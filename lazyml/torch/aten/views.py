"""Views and resizing. PyTorch makes all its other views from these."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.torch import private, storages
from lazyml.torch.dtypes import ours
from lazyml.torch.layouts import Layout, as_elements_of
from lazyml.torch.table import kernel, operators

kernel("as_strided _reshape_alias")(private.as_strided)
kernel("view")(private.view)
for _name in ("unfold", "view_as_real", "view_as_complex", "is_set_to"):
    kernel(_name)(private.host_kernel(*operators(_name)))


@kernel("resize_")
def resize_(
    x: torch.Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if list(x.shape) != list(size) or memory_format is not None:
        like = torch.empty(size, device="meta", memory_format=memory_format)
        storages.resize(x, Layout(tuple(size), like.stride(), int(x.storage_offset())))
    return x


@kernel("set_.source_Storage_storage_offset")
def set_layout(
    x: torch.Tensor,
    storage: storages.Storage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> torch.Tensor:
    node, _, _ = storages.content_of(storage)  # which refuses that of another device
    if node.dtype is dtypes.uint8 and x.element_size() > 1 and not node.nbytes % x.element_size():
        # Bytes from a file get their dtype once, and not in each operation that reads them.
        storages.assign(storage, as_elements_of(storages.whole_value(storage), ours(x.dtype)))
    if offset < 0 or min(stride, default=0) < 0:
        raise RuntimeError(f"set_ got a negative offset or stride: {offset}, {list(stride)}")
    strides = tuple(stride) or torch.empty(size, device="meta").stride()
    layout = Layout(tuple(size), strides, offset)
    private.set_storage(x, storage, 0, (0,), (1,))
    storages.resize(x, layout)
    return x


@kernel("set_.source_Storage")
def set_storage(x: torch.Tensor, storage: storages.Storage) -> torch.Tensor:
    return set_layout(x, storage, 0, (storage.nbytes() // x.element_size(),))


@kernel("set_.source_Tensor")
def set_tensor(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    shape, strides, offset = storages.layout_of(source)
    return set_layout(x, source.untyped_storage(), offset, shape, strides)


@kernel("set_")
def set_nothing(x: torch.Tensor) -> torch.Tensor:
    return set_storage(x, storages.holding(ops.zeros(0, dtypes.uint8)))
