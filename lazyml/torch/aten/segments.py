"""Reductions over runs of varying length."""

from __future__ import annotations

import math
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast, expand
from lazyml.ops.indexing import Selection, gather, scatter
from lazyml.ops.movement import pad_constant
from lazyml.ops.operands import part
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.assertions import asserted
from lazyml.torch.aten.indexing import elements_at
from lazyml.torch.aten.scattering import COMBINERS, neutral
from lazyml.torch.table import lowers


def _offsets(x: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> Tensor:
    given = lengths if offsets is None else offsets
    if given is None:
        raise RuntimeError("segment_reduce(): Either lengths or offsets must be defined.")
    if given.ndim != axis + 1 or given.shape[:-1] != x.shape[:axis] or not given.dtype.is_integer:
        raise RuntimeError(
            f"segment_reduce(): data of shape {list(x.shape)} needs integer segments with the "
            f"first axes {list(x.shape[:axis])} and one more, but got {list(given.shape)}"
        )
    if offsets is None:
        return pad_constant(ops.cumsum(given, -1), [(0, 0)] * axis + [(1, 0)], 0)
    return offsets


def _segments(x: Tensor, offsets: Tensor, axis: int) -> Selection:
    """Each element's segment, among which one more at each end takes those outside all."""
    marks = ops.zeros((*x.shape[:axis], x.shape[axis] + 1), dtypes.int32)
    marks = scatter(marks, elements_at(marks, axis, offsets), ops.ones((), dtypes.int32), "add")
    numbers = _lined_up(ops.cumsum(marks[..., :-1], -1, dtypes.int32), x)
    axes = tuple(None if at == axis else at for at in range(x.ndim))
    return Selection(axes, [expand(numbers, x.shape)], x.shape)


def _lined_up(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def _with_outer_segments(x: Tensor, axis: int) -> Tensor:
    return pad_constant(x, [(at == axis,) * 2 for at in range(x.ndim)], 0)


@lowers("segment_reduce", meta=False)
def segment_reduce(
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Any,
) -> Tensor:
    if indices is not None or how not in COMBINERS or not x.dtype.is_float:
        raise NotImplementedError(f"segment_reduce has no {how} of {x.dtype}, nor takes indices")
    axis, combine = as_axis(axis, x.ndim), COMBINERS[how]
    bounds, wide = _offsets(x, lengths, offsets, axis), dtypes.accumulator(x.dtype)
    counts = _lined_up(ops.diff(bounds), x)
    shape = (*x.shape[:axis], bounds.shape[-1] + 1, *x.shape[axis + 1 :])
    totals = ops.full(shape, neutral(combine, wide) if initial is None else initial, wide)
    if x.size:
        totals = scatter(totals, _segments(x, bounds, axis), cast(x, wide), combine)
    result = part(totals, axis, 1, -1)
    if how == "mean":
        result = ops.where(counts > 0, result / counts, math.nan if initial is None else initial)
    holds = (counts >= 0).all()
    if offsets is None and not unsafe:
        holds = holds & (bounds[..., -1] == x.shape[axis]).all()
    problem = "the segments' lengths must not be negative, and must add up to the data's"
    return asserted(cast(result, x.dtype), holds, problem)


@lowers("_segment_reduce_backward", meta=False)
def segment_reduce_backward(
    y: Tensor,
    output: Tensor,
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: Any,
) -> Tensor:
    if not x.size:
        return x
    axis, wide = as_axis(axis, x.ndim), dtypes.accumulator(x.dtype)
    places = _segments(x, _offsets(x, lengths, offsets, axis), axis)
    spread, values = _with_outer_segments(cast(y, wide), axis), cast(x, wide)

    def total(terms: Tensor, combine: str = "add", start: Any = 0) -> Tensor:
        """Of each element's segment."""
        terms = cast(terms, wide)
        return gather(scatter(ops.full_like(spread, start), places, terms, combine), places)

    share = gather(spread, places)
    if how == "mean":
        share = share / total(ops.ones_like(x))
    elif how == "prod":  # zeros are counted, not divided by
        factors = ops.where(x == 0, 1, values)
        others = total(factors, "multiply", 1 if initial is None else initial) / factors
        share = ops.where(total(x == 0) > (x == 0), 0, share * others)
    elif how != "sum":
        chosen = ops.isnan(x) | (x == gather(_with_outer_segments(output, axis), places))
        share = ops.where(chosen, share / total(chosen), 0)
    return cast(share, x.dtype)
