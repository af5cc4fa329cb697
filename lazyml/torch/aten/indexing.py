"""Reading by indices and masks.

Brackets, `take`, `put` and `index_fill` count a negative index from the end. For all the others it
is out of range, as in PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.totals import Compact
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.indexing import Selection, checked, gather, require_positions, select, taken
from lazyml.ops.movement import pad_constant
from lazyml.ops.routines import run_routine
from lazyml.tensor.tensor import Tensor
from lazyml.torch import storages
from lazyml.torch.table import kernel, lowered, lowers

Indices = Sequence[torch.Tensor | None]

MASKS = (torch.bool, torch.uint8)


def positions(index: Tensor, extent: int, wrap: bool = False) -> Tensor:
    """A checked index. An empty one may have any dtype."""
    if not index.size:
        return ops.zeros_like(index, dtypes.int32)
    if index.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"Expected dtype int32/int64 for index, but got {index.dtype}")
    return checked(index, extent, wrap)


def with_axis(x: Tensor, axis: int) -> tuple[Tensor, int]:
    """PyTorch lets a tensor without axes stand for a vector."""
    x = ops.atleast_1d(x)
    return x, as_axis(axis, x.ndim)


def slices_at(x: Tensor, axis: int, index: Tensor, wrap: bool = False) -> Selection:
    """What `index_select` selects."""
    if index.ndim > 1:
        raise IndexError(f"Index is supposed to be a vector, but has shape {list(index.shape)}")
    return select(x, {axis: positions(ops.flatten(index), x.shape[axis], wrap)}, axis)


def elements_at(x: Tensor, axis: int, index: Tensor) -> Selection:
    """What `gather` selects. Along the other axes, `index` may be shorter than `x`."""
    index = positions(ops.atleast_1d(index), x.shape[axis])
    axes = tuple(None if at == axis else at for at in range(x.ndim))
    return Selection(axes, [index], index.shape)


def bracketed(x: Tensor, indices: list[Tensor | None]) -> Selection:
    """What `x[indices]` selects, where None takes a whole axis."""
    given = {
        axis: checked(index, x.shape[axis])
        for axis, index in enumerate(indices)
        if index is not None
    }
    if not given:
        raise IndexError("at least one index must be provided")
    return select(x, given, min(given) if max(given) - min(given) < len(given) else 0)


def require_fitting(x: torch.Tensor, indices: Indices) -> None:
    if not storages.is_ours(x):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({x.device})"
        )
    axis = 0
    for index in indices:
        mask = index.shape if index is not None and index.dtype in MASKS else None
        if mask is None and index is not None and index.dtype not in (torch.int64, torch.int32):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        start, axis = axis, axis + (1 if mask is None else len(mask))
        if axis > x.dim():
            raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
        if mask is not None and mask != x.shape[start:axis]:
            raise IndexError(
                f"The shape of the mask {list(mask)} does not match the shape of the indexed "
                f"tensor {list(x.shape)} at index {start}"
            )


def as_integers(x: torch.Tensor, indices: Indices) -> Indices:
    """Indices on the device, none of which is a mask. A mask there has its count read."""
    lines: list[torch.Tensor | None] = []
    for index in indices:
        lines += (
            index.nonzero().unbind(1) if index is not None and index.dtype in MASKS else [index]
        )
    return [line if line is None else _beside(x, axis, line) for axis, line in enumerate(lines)]


def _beside(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    """An index from the host is checked at once."""
    if not index.is_cpu:
        return index
    for value in map(int, index.aminmax()) if index.numel() and x.numel() else ():
        if not -x.shape[axis] <= value < x.shape[axis]:
            raise IndexError(
                f"index {value} is out of bounds for dimension {axis} with size {x.shape[axis]}"
            )
    device = storages.content_of(x.untyped_storage())[1]
    return storages.new_tensor(storages.upload(index, device))


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return gather(x, bracketed(x, indices))


_by_integers = lowered(torch.ops.aten.index.Tensor, _index)


@kernel("index.Tensor _unsafe_index.Tensor")
def index(x: torch.Tensor, indices: Indices) -> Any:
    require_fitting(x, indices)
    return _by_integers(x, as_integers(x, indices))


@lowers("index_select", meta=False)
def index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if not x.ndim and index.size != 1:
        raise RuntimeError(f"Index to scalar can have only 1 value, got {index.size} value(s)")
    source, axis = with_axis(x, axis)
    result = gather(source, slices_at(source, axis, index))
    return result if x.ndim else result.reshape(())


@lowers("gather")
def gather_(x: Tensor, axis: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    if not index.size:
        return ops.zeros(index.shape, x.dtype)
    x, axis = with_axis(x, axis)
    return gather(x, elements_at(x, axis, index)).reshape(index.shape)


@lowers("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return ops.take(x, index)


def require_mask(mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"expected a boolean tensor for the mask, but got {mask.dtype}")


@lowers("masked_select", meta=False)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require_mask(mask)
    x, mask = ops.broadcast_arrays(x, mask)
    return ops.flatten(x)[ops.flatten(mask)]


@kernel("nonzero")
def nonzero(x: torch.Tensor) -> torch.Tensor:
    """The coordinates along one axis lie together, as in PyTorch."""
    if not x.dim():
        return x.new_empty((int(bool(x)), 0), dtype=torch.int64)
    return storages.new_tensor(ops.stack(ops.nonzero(storages.value_of(x)))).T


def _first_nonzero(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`size` flat positions, and whether each is that of a non-zero element. Nothing is read."""
    require_positions(x.size)
    found, count = run_routine(Compact(), cast(ops.flatten(x), dtypes.bool))
    is_found = iota((size,), 0, x.device) < count
    return ops.where(is_found, pad_constant(found, [(0, size - x.size)], 0), 0), is_found


@lowers("nonzero_static", meta=False)
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    if not (x.size and x.ndim and size):
        return ops.full((size, x.ndim), fill_value, dtypes.int64)
    flat, is_found = _first_nonzero(x, size)
    lines = [flat // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)]
    return ops.where(is_found[:, None], cast(ops.stack(lines, 1), dtypes.int64), fill_value)


@lowers("masked_scatter_backward", meta=False)
def masked_scatter_backward(y: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    y, mask = ops.broadcast_arrays(y, mask)
    if not (y.size and math.prod(shape)):
        return ops.zeros(shape, y.dtype)
    flat, is_found = _first_nonzero(mask, math.prod(shape))
    return ops.where(is_found, taken(ops.flatten(y), flat), 0).reshape(shape)
