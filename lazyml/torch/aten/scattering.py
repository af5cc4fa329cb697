"""Writing by indices and masks. Of several writes to one place, the last stays, as on the CPU."""

from __future__ import annotations

from typing import Any

import torch

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, Number
from lazyml.ir.views import Shape
from lazyml.ops.arguments import broadcasts_to
from lazyml.ops.conversion import cast
from lazyml.ops.indexing import Selection, require_positions, scatter, taken
from lazyml.ops.reduction import scan
from lazyml.tensor.building import constant
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.assertions import asserted
from lazyml.torch.aten.indexing import (
    MASKS,
    Indices,
    as_integers,
    bracketed,
    elements_at,
    require_fitting,
    require_mask,
    slices_at,
    with_axis,
)
from lazyml.torch.aten.promotion import as_element, wide
from lazyml.torch.table import in_one_step, kernel, lowered, lowers

#: PyTorch's names for reductions, and the functions that they combine by.
COMBINERS = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "multiply"),
    **dict.fromkeys(("amax", "max"), "maximum"),
    **dict.fromkeys(("amin", "min"), "minimum"),
}

in_one_step("masked_scatter index_fill.int_Scalar index_fill.int_Tensor")


def neutral(combine: str, dtype: DType) -> Number:
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype.is_inexact:
        return float("-inf" if combine == "maximum" else "inf")
    return dtype.lowest if combine == "maximum" else dtype.highest


def _scattered(x: Tensor, places: Selection, values: Tensor, combine: str) -> Tensor:
    if values.dtype is not x.dtype:
        raise RuntimeError(
            f"the source and the destination must have one dtype, but got {values.dtype} for the "
            f"source and {x.dtype} for the destination"
        )
    if x.dtype is dtypes.bool:
        combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
    if combine == "set" and values.size == 1:
        combine = "store"  # which need not find the last write
    return x if 0 in places.shape else scatter(x, places, values, combine)


def _reduced(x: Tensor, places: Selection, values: Tensor, how: str, include_self: bool) -> Tensor:
    combine = COMBINERS[how]
    if not include_self:
        x = _scattered(x, places, constant(neutral(combine, x.dtype), x.dtype, x.device), "store")
    if how != "mean":
        return _scattered(x, places, values, combine)
    counts = ops.full_like(x, int(include_self), dtypes.int32)
    counts = ops.maximum(_scattered(counts, places, ops.ones((), dtypes.int32), "add"), 1)
    total = _scattered(wide(x), places, wide(values), "add")
    return total / cast(counts, total.dtype) if x.dtype.is_inexact else total // counts


# Brackets


def _fitted(values: Tensor, shape: Shape) -> Tensor:
    if not broadcasts_to(values.shape, shape):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(shape)}"
        )
    return values


def _put_by_integers(x: Tensor, indices: list[Tensor | None], values: Tensor, add: bool) -> None:
    places = bracketed(x, indices)
    x[...] = _scattered(x, places, _fitted(values, places.shape), "add" if add else "set")


def _put_by_mask(x: Tensor, indices: list[Any], values: Tensor, add: bool) -> None:
    *before, mask = indices
    after = x.shape[len(before) + mask.ndim :]
    values = _fitted(values.reshape(values.shape[max(values.ndim - len(after), 0) :]), after)
    mask = cast(mask, dtypes.bool).reshape(mask.shape + (1,) * len(after))
    x[...] = ops.where(mask, x + values if add else values, x)


_by_integers = lowered(torch.ops.aten.index_put_.default, _put_by_integers, meta=False)
_by_mask = lowered(torch.ops.aten.index_put_.default, _put_by_mask, meta=False)


@kernel("index_put_ _index_put_impl_")
def index_put_(
    x: torch.Tensor, indices: Indices, values: torch.Tensor, add: bool = False, unsafe: bool = False
) -> Any:
    """A lone mask whose places all get the same needs no count of them, so nothing is read."""
    require_fitting(x, indices)
    given = [(at, index) for at, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in MASKS:
        at, mask = given[0]
        if values.is_cpu and values.numel() == 1 and not add:
            values = values.reshape(()).to(x.dtype)
        leading = values.dim() - (x.dim() - at - mask.dim())
        is_alike = leading <= at + 1 and values.shape[: max(leading, 0)].numel() == 1
        if is_alike and values.dtype == x.dtype and not mask.is_cpu:
            return _by_mask(x, indices[: at + 1], values, add)
    return _by_integers(x, as_integers(x, indices), values, add)


@lowers("put_", meta=False)
def put_(x: Tensor, index: Tensor, values: Tensor, add: bool) -> None:
    if index.size != values.size:
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, but got "
            f"{values.size} and {index.size}"
        )
    flat = ops.flatten(x)
    places = slices_at(flat, 0, ops.flatten(index), wrap=True)
    x[...] = _scattered(flat, places, ops.flatten(values), "add" if add else "set").reshape(x.shape)


@lowers("masked_scatter_")
def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> None:
    require_mask(mask)
    require_positions(x.size)
    if not x.size:
        return
    mask = ops.flatten(ops.broadcast_to(mask, x.shape))
    seen = scan(cast(mask, dtypes.int32), "add", 0)
    result = ops.flatten(x)
    if source.size:
        values = taken(ops.flatten(source), ops.clip(seen - 1, 0, source.size - 1))
        result = ops.where(mask, values, result)
    problem = "the source has fewer elements than the mask has ones"
    x[...] = asserted(result, seen <= source.size, problem).reshape(x.shape)


# An index for each element


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter_(x: Tensor, axis: int, index: Tensor, values: Any, *, reduce: str = "") -> Tensor:
    return scatter_reduce(x, axis, index, values, reduce, include_self=True)


@lowers("scatter_add")
def scatter_add(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    return scatter_reduce(x, axis, index, values, "sum", include_self=True)


@lowers("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, axis: int, index: Tensor, values: Any, how: str, *, include_self: bool
) -> Tensor:
    if not index.size:
        return x
    base, axis = with_axis(x, axis)
    places = elements_at(base, axis, index)
    if isinstance(values, Tensor):
        values = ops.atleast_1d(values)[tuple(map(slice, places.shape))]
    else:
        values = as_element(values, x)
    if not how:
        return _scattered(base, places, values, "set").reshape(x.shape)
    return _reduced(base, places, values, how, include_self).reshape(x.shape)


# An index for each slice


def _slices(
    x: Tensor, axis: int, index: Tensor, values: Tensor
) -> tuple[Tensor, Selection, Tensor]:
    base, axis = with_axis(x, axis)
    places, values = slices_at(base, axis, index), ops.atleast_1d(values)
    if values.shape != places.shape:
        raise RuntimeError(
            f"source tensor must have the shape {list(places.shape)}, for self {list(x.shape)} and "
            f"{index.size} indices at dimension {axis}, but has {list(values.shape)}"
        )
    return base, places, values


@lowers("index_copy", meta=False)
def index_copy(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    return _scattered(*_slices(x, axis, index, values), "set").reshape(x.shape)


@lowers("index_add", meta=False)
def index_add(x: Tensor, axis: int, index: Tensor, values: Tensor, *, alpha: Any) -> Tensor:
    values = values if alpha == 1 else values * as_element(alpha, values)
    return _scattered(*_slices(x, axis, index, values), "add").reshape(x.shape)


@lowers("index_reduce")
def index_reduce(
    x: Tensor, axis: int, index: Tensor, values: Tensor, how: str, *, include_self: bool
) -> Tensor:
    if how not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"Expected reduce to be one of prod, mean, amax or amin but got {how}")
    return _reduced(*_slices(x, axis, index, values), how, include_self).reshape(x.shape)


@lowers("index_fill_.int_Scalar index_fill_.int_Tensor", meta=False)
def index_fill_(x: Tensor, axis: int, index: Tensor, value: Any) -> None:
    base, axis = with_axis(x, axis)
    places = slices_at(base, axis, index, wrap=True)
    x[...] = _scattered(base, places, as_element(value, x), "store").reshape(x.shape)
