"""Gathers and scatters."""

from __future__ import annotations

import numpy as np

from lazyml import ops
from lazyml.onnx.graph import Node, UnsupportedError, Value
from lazyml.onnx.operators.table import (
    choose,
    operator,
)
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.indexing import Selection, as_index, gather, scatter, select, select_along
from lazyml.tensor.tensor import Tensor

_COMBINES = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@operator("Gather")
def take(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray) and not indices.ndim:  # a view, which matmuls read in place
        return x[(*[slice(None)] * as_axis(axis, x.ndim), int(indices))]
    return ops.take(x, indices, axis)


def _elements(x: Tensor, indices: Tensor, axis: int) -> tuple[tuple[slice, ...], Selection]:
    """The corner of `x` that the indices cover, and their selection from it."""
    axis = as_axis(axis, x.ndim)
    corner = tuple(slice(None if at == axis else n) for at, n in enumerate(indices.shape))
    return corner, select_along(x[corner], as_index(indices, x, axis), axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    corner, selection = _elements(x, indices, axis)
    return gather(x[corner], selection)


def _tuples(x: Tensor, indices: Tensor, batch: int = 0) -> Selection:
    """The slices of `x` that the last axis of `indices` names."""
    columns = {at: iota(indices.shape[:-1], at, x.device) for at in range(batch)}
    for at in range(indices.shape[-1]):
        columns[batch + at] = as_index(indices[..., at], x, batch + at)
    if not columns:
        raise UnsupportedError("unsupported: GatherND or ScatterND with empty index tuples")
    return select(x, columns, 0)


@operator("GatherND")
def gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return gather(x, _tuples(x, indices, batch_dims))


def _scattered(x: Tensor, selection: Selection, updates: Tensor, reduction: str) -> Tensor:
    if updates.shape != selection.shape:
        raise ValueError(f"the updates have shape {updates.shape}, not {selection.shape}")
    updates = cast(updates, x.dtype)
    if reduction == "sub":
        return scatter(x, selection, 0 - updates, "add")
    return scatter(x, selection, updates, _COMBINES[reduction])


def _refuses(node: Node) -> str | None:
    reduction = node.attributes.get("reduction", "none")
    known = reduction in (*_COMBINES, "sub")
    return None if known else f"{node.op} with reduction={reduction}"


@operator("ScatterElements", "Scatter", refuses=_refuses)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    corner, selection = _elements(x, indices, axis)
    result = x.copy()
    result[corner] = _scattered(x[corner], selection, updates, reduction)
    return result


@operator("ScatterND", refuses=_refuses)
def scatter_slices(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _tuples(x, indices), updates, reduction)


@operator("TensorScatter")
def write_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = as_axis(axis, cache.ndim)
    positions = iota(update.shape, axis, cache.device)
    if starts is not None:
        positions = positions + starts.reshape(-1, *[1] * (cache.ndim - 1))
    if choose("mode", mode, {"linear": False, "circular": True}):
        positions = positions % cache.shape[axis]
    return scatter_elements(cache, positions, update, axis=axis)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    lengths = lengths.reshape([-1 if at == batch_axis else 1 for at in range(x.ndim)])
    time = iota(x.shape, time_axis, x.device)
    return ops.take_along_axis(x, ops.where(time < lengths, lengths - 1 - time, time), time_axis)
