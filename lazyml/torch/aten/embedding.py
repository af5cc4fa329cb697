"""Lookup tables."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.nn.functional.operands import widened
from lazyml.ops.conversion import cast
from lazyml.ops.indexing import checked, scatter, select, taken
from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers


def _sums(count: int, index: Tensor, values: Tensor) -> Tensor:
    """`count` rows, each the sum of the `values` that have its number. The index is checked."""
    blank = ops.zeros((count, *values.shape[index.ndim :]), values.dtype)
    return scatter(blank, select(blank, {0: index}, 0), values, "add")


def _tally(count: int, index: Tensor) -> Tensor:
    return _sums(count, index, ops.ones(index.shape, dtypes.int32))


@lowers("embedding")
def embedding(table: Tensor, ids: Tensor, *options: Any) -> Tensor:
    if ids.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"an embedding's indices must be Long or Int, not {ids.dtype}")
    return F.embedding(ids, table)


@lowers("embedding_dense_backward")
def embedding_backward(
    gradient: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    ids, rows = checked(ids, count, wrap=False), widened(gradient)[0]
    rows = rows.reshape(*ids.shape, gradient.shape[-1])
    if padding >= 0:
        rows = ops.where(ids[..., None] == padding, 0, rows)
    if by_frequency:
        rows = rows / cast(taken(_tally(count, ids), ids), rows.dtype)[..., None]
    return _sums(count, ids, rows)
