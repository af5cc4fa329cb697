"""Lookup tables."""

from __future__ import annotations

import math
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.ops.checks import required
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.indexing import checked, scatter, select, select_along, taken
from lazyml.ops.norms import vector_norm
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import wide
from lazyml.torch.lowering import Result
from lazyml.torch.table import lowers

#: ATen's numbers for the modes of a bag, after the sum's.
_MEAN, _MAX = 1, 2


def _combined(
    count: int, index: Tensor, values: Tensor, how: str = "add", start: float = 0
) -> Tensor:
    """`count` rows, each of which combines the `values` that have its number in a checked index."""
    blank = ops.full((count, *values.shape[index.ndim :]), start, values.dtype)
    return scatter(blank, select(blank, {0: index}, 0), values, how)


def _tally(count: int, index: Tensor) -> Tensor:
    return _combined(count, index, ops.ones(index.shape, dtypes.int32))


@lowers("embedding")
def embedding(table: Tensor, ids: Tensor, *options: Any) -> Tensor:
    if ids.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"an embedding's indices must be Long or Int, not {ids.dtype}")
    return F.embedding(ids, table)


@lowers("embedding_dense_backward")
def embedding_backward(
    gradient: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    ids, rows = checked(ids, count, wrap=False), wide(gradient)
    rows = rows.reshape(*ids.shape, gradient.shape[-1])
    if padding >= 0:
        rows = ops.where(ids[..., None] == padding, 0, rows)
    if by_frequency:
        rows = rows / cast(taken(_tally(count, ids), ids), rows.dtype)[..., None]
    return _combined(count, ids, rows)


@lowers("embedding_renorm_", meta=False)
def embedding_renorm_(table: Tensor, ids: Tensor, limit: float, order: float) -> None:
    rows = wide(table[ids])
    norms = vector_norm(rows, axis=-1, keepdims=True, ord=order)
    table[ids] = ops.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)


# Bags. An entry that is padding, or lies after the last bag, goes to a spare bag that is dropped.


def _spare_if_padding(bags: Tensor, ids: Tensor, count: int, padding: int) -> Tensor:
    return checked(ops.where(ids == padding, count, bags), count + 1, wrap=False)


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
    *,
    result: list[Result],
) -> Any:
    """The bags, each entry's bag, their sizes, and for maxima the ids that gave them."""
    count = result[0].shape[0]
    if not (count and ids.size):
        return tuple(ops.zeros(x.shape, x.dtype) for x in result)
    ordered = (offsets[0] == 0) & ops.all(offsets[1:] >= offsets[:-1]) & (offsets[-1] <= len(ids))
    offsets = required(
        offsets, ordered, "offsets must rise from 0 to at most the number of indices"
    )
    number = iota(ids.shape, 0, ids.device)
    owners = ops.searchsorted(cast(offsets, dtypes.int32), number, side="right") - 1
    bags, rows = _spare_if_padding(owners, ids, count, padding), F.embedding(ids, table)
    rows, sizes = wide(rows), _tally(count + 1, bags)
    winners = ops.zeros(result[3].shape, ids.dtype)
    if mode == _MAX:
        peaks = _combined(count + 1, bags, rows, "maximum", -math.inf)
        places = ops.where(
            (rows == taken(peaks, bags)) | ops.isnan(rows), number[:, None], len(ids)
        )
        first = _combined(count + 1, bags, places, "minimum", len(ids))[:count]
        output = ops.where(sizes[:count, None] > 0, peaks[:count], 0)
        winners = taken(ids, ops.minimum(first, len(ids) - 1))
    else:
        output = _combined(count + 1, bags, rows if weights is None else rows * weights[:, None])
        if mode == _MEAN:
            output = output / cast(ops.maximum(sizes, 1), rows.dtype)[:, None]
    return output[:count], owners, sizes[: result[2].shape[0]], winners


def _of_entries(gradient: Tensor, owners: Tensor, ids: Tensor, padding: int) -> Tensor:
    """Each entry's row of its bag's gradient."""
    spared = ops.pad(wide(gradient), ((0, 1), (0, 0)))
    return taken(spared, _spare_if_padding(owners, ids, len(gradient), padding))


@lowers("_embedding_bag_backward", meta=False)
def embedding_bag_backward(
    gradient: Tensor,
    ids: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    winners: Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    if sparse:
        raise NotImplementedError("aten._embedding_bag_backward: lazyml has no sparse gradients")
    dtype, gradient, sizes = gradient.dtype, wide(gradient), sizes[: len(gradient), None]
    if mode == _MAX:
        blank = ops.zeros((count, gradient.shape[1]), gradient.dtype)
        places = select_along(blank, checked(winners, count), 0)
        return cast(scatter(blank, places, ops.where(sizes > 0, gradient, 0), "add"), dtype)
    if mode == _MEAN:
        gradient = gradient / cast(ops.maximum(sizes, 1), gradient.dtype)
    rows = _of_entries(gradient, owners, ids, padding)
    rows = rows if weights is None else rows * weights[:, None]
    return cast(embedding_backward(rows, ids, count, padding, by_frequency), dtype)


@lowers("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    gradient: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Any,
    owners: Tensor,
    mode: int,
    padding: int,
) -> Tensor:
    return (_of_entries(gradient, owners, ids, padding) * F.embedding(ids, table)).sum(1)
