"""Pooling, and its inverse. An index is a row-major position among the pooled axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.views import Shape
from lazyml.nn.functional import pooling
from lazyml.nn.functional.operands import batched, channels_last
from lazyml.ops.conversion import cast, expand
from lazyml.ops.creation import iota
from lazyml.ops.indexing import checked, gather, scatter, select_along
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gradients import pulled_back
from lazyml.torch.aten.promotion import wide
from lazyml.torch.lowering import assign_out
from lazyml.torch.table import kernel, lowers

Sizes = Sequence[int]


def _max_pool(rank: int, x: Tensor, size: Sizes, stride: Sizes, *options: Any) -> Any:
    return pooling.max_pool(x, rank, size, stride or None, *options, return_indices=True)  # type: ignore[misc]


def _max_pool_backward(
    rank: int, gradient: Tensor, x: Tensor, size: Sizes, stride: Sizes, *rest: Any
) -> Tensor:
    """Each pixel looks at the windows that cover it, so nothing is scattered."""
    *options, indices = rest
    grid = pooling.Grid(channels_last(batched(x, rank)).shape, size, stride or None, *options)
    gradient, chosen = (
        ops.expand_dims(channels_last(batched(part, rank)), axis=grid.axes)
        for part in (gradient, cast(indices, dtypes.int32))
    )
    is_chosen = chosen == grid.position(grid.places(x.device), chosen)
    return pooling.like_input(grid.spread(ops.where(is_chosen, gradient, 0)), x)


def _avg_pool(rank: int, x: Tensor, size: Sizes, stride: Sizes, *options: Any) -> Tensor:
    if x.dtype.is_float:
        return pooling.average_pool(x, rank, size, stride or None, *options)
    raise NotImplementedError(f"aten.avg_pool{rank}d takes floating-point tensors, not {x.dtype}")


def _avg_pool_backward(rank: int, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    return pulled_back(lambda x: _avg_pool(rank, x, *options), gradient, x)[0]


def _adaptive_avg_pool(rank: int, x: Tensor, counts: Sizes) -> Tensor:
    if 0 in counts:
        return ops.zeros((*x.shape[:-rank], *counts), x.dtype)
    return pooling.adaptive_pool(x, counts, rank, maximum=False)


def _adaptive_avg_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    counts = gradient.shape[-rank:]
    return pulled_back(lambda x: _adaptive_avg_pool(rank, x, counts), gradient, x)[0]


def _flat(x: Tensor, rank: int) -> Tensor:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _irregular_maxima(x: Tensor, lines: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Maxima and indices, given coordinates (..., windows, places) along each pooled axis."""
    rank, kept = len(lines), x.shape[: -len(lines)]
    positions = ops.zeros((), dtypes.int32)
    for axis, line in enumerate(lines):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = line.shape[-2:]
        positions = positions * x.shape[axis - rank] + line.reshape(*line.shape[:-2], *shape)
    positions = expand(positions, (*kept, *positions.shape[-2 * rank :]))
    source = _flat(x, rank).reshape(*kept, *(1,) * (2 * rank - 1), math.prod(x.shape[-rank:]))
    windows = gather(source, select_along(source, positions, source.ndim - 1))
    axes = tuple(range(x.ndim, windows.ndim))
    peak = reduce(windows, "maximum", axes)
    chosen = pooling.chosen_place(windows, windows == peak, positions, source.shape[-1], axes)
    return peak.squeeze(axes), chosen.squeeze(axes)


def _adaptive_max_pool(rank: int, x: Tensor, counts: Sizes) -> Any:
    pairs = list(zip(x.shape[-rank:], counts, strict=True))
    if 0 in counts:
        return (ops.zeros((*x.shape[:-rank], *counts), x.dtype),) * 2
    if not any(extent % count for extent, count in pairs):
        return _max_pool(rank, x, [extent // count for extent, count in pairs], ())
    return _irregular_maxima(x, [pooling.adaptive_windows(*pair, x.device)[0] for pair in pairs])


def _fractional_max_pool(rank: int, x: Tensor, size: Sizes, counts: Sizes, draws: Tensor) -> Any:
    """Each channel's draws shift its evenly spaced windows. The last window ends with the axis."""
    draws = wide(draws[: len(x)] if x.ndim == rank + 2 else draws[0])
    lines = []
    for axis, (extent, length, count) in enumerate(zip(x.shape[-rank:], size, counts, strict=True)):
        draw = draws[..., 1 - axis if rank == 2 else axis, None, None]
        step = ops.divide(ops.full((), extent - length, draws.dtype), max(count - 1, 1))
        number = iota((count, 1), 0, x.device)
        start = cast((number + draw) * step, dtypes.int32) - cast(draw * step, dtypes.int32)
        start = ops.where(number == count - 1, extent - length, start.clip(0, extent - length))
        lines.append(start + iota((length,), 0, x.device))
    return _irregular_maxima(x, lines)


def _placed(values: Tensor, indices: Tensor, shape: Shape, rank: int, combine: str) -> Tensor:
    blank = _flat(ops.zeros(shape, values.dtype), rank)
    index = checked(_flat(indices, rank), blank.shape[-1], wrap=False)
    places = select_along(blank, index, blank.ndim - 1)
    return scatter(blank, places, _flat(values, rank), combine).reshape(shape)


def _irregular_backward(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return cast(_placed(wide(gradient), rest[-1], x.shape, rank, "add"), gradient.dtype)


@lowers("max_unpool2d max_unpool3d", meta=False)
def max_unpool(x: Tensor, indices: Tensor, size: Sizes, *unused: Sizes) -> Tensor:
    rank = len(size)
    if indices.shape != x.shape or x.ndim not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"max_unpool{rank}d needs an input of {rank + 1} or {rank + 2} axes and indices of "
            f"its shape, not {x.shape} and {indices.shape}"
        )
    return _placed(x, indices, (*x.shape[:-rank], *size), rank, "set")


@kernel("adaptive_avg_pool2d.out adaptive_avg_pool3d.out")
def adaptive_avg_pool_into(x: torch.Tensor, counts: Sizes, *, out: torch.Tensor) -> torch.Tensor:
    return assign_out(out, getattr(torch.ops.aten, f"_adaptive_avg_pool{len(counts)}d")(x, counts))


def _enter(name: str, function: Callable[..., Any], meta: bool = True) -> None:
    for rank in (2, 3):
        lowers(name.format(rank), meta=meta)(functools.partial(function, rank))


_enter("max_pool{}d_with_indices", _max_pool)
_enter("max_pool{}d_with_indices_backward", _max_pool_backward)
_enter("avg_pool{}d", _avg_pool)
_enter("avg_pool{}d_backward", _avg_pool_backward)
_enter("_adaptive_avg_pool{}d", _adaptive_avg_pool)
_enter("_adaptive_avg_pool{}d_backward", _adaptive_avg_pool_backward)
_enter("adaptive_max_pool{}d", _adaptive_max_pool)
_enter("adaptive_max_pool{}d_backward", _irregular_backward)
_enter("fractional_max_pool{}d", _fractional_max_pool)
_enter("fractional_max_pool{}d_backward", _irregular_backward, meta=False)
