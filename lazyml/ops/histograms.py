"""Counting values in bins. Each value finds its bin by bisection, and adds itself there.

Equal bins that span the data need its smallest and largest value, which are read from the device.
With a `range` or with edges, nothing is.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ops import reduction
from lazyml.ops.arguments import is_sequence
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, asarray, cast, common_device
from lazyml.ops.creation import ones, zeros
from lazyml.ops.elementwise import ceil, floor, where
from lazyml.ops.indexing import scatter, select
from lazyml.ops.joining import unstack
from lazyml.ops.movement import flatten, flip, reshape
from lazyml.ops.operands import alike, inexact, lying_along, require_real
from lazyml.ops.quantiles import quantile
from lazyml.ops.searching import searchsorted
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

Range = Sequence[float] | None
#: Edges stay on the host as long as they can, where they are exact for any integers.
Edges = Tensor | Array

_RULES = ("auto", "doane", "fd", "rice", "scott", "sqrt", "sturges")


def _values(x: TensorLike) -> Tensor:
    x = flatten(as_tensor(x)._snapshot())
    require_real("a histogram", x.dtype)
    return cast(x, dtypes.uint8 if x.dtype is dtypes.bool else dtypes.accumulator(x.dtype))


def _ends(x: Tensor, given: Range) -> tuple[float, float]:
    if given is None:
        low, high = asarray([x.min(), x.max()]).tolist() if x.size else (0, 1)
    else:
        low, high = map(float, given)
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        whose = "data's" if given is None else "given"
        raise ValueError(f"the {whose} range [{low}, {high}] is not finite and ascending")
    if low == high:
        return low - 0.5, high + 0.5
    # An integer past 2**53 is rounded outwards, or it would be in no bin.
    return (
        math.nextafter(low, -math.inf) if float(low) > low else low,
        math.nextafter(high, math.inf) if float(high) < high else high,
    )


def _width(x: Tensor, rule: str) -> float:
    """The width of bin that a rule of thumb gives for some values."""
    low, high = asarray([x.min(), x.max()]).tolist()
    size, span = x.size, high - low
    counts = {"sqrt": size**0.5, "sturges": math.log2(size) + 1, "rice": 2 * size ** (1 / 3)}
    if rule in counts or not span:
        return float(span and span / counts[rule])
    x = x - low
    if rule in ("fd", "auto"):
        first, third = quantile(x, [0.25, 0.75]).tolist()
        width = 2 * (third - first) / size ** (1 / 3)
        if rule == "auto":
            width = min(max(width, span / counts["sqrt"] / 2), span / counts["sturges"])
        return float(width)
    deviation = float(x.std())
    if rule == "scott":
        return float((24 * math.sqrt(math.pi) / size) ** (1 / 3) * deviation)
    if size < 3:
        return 0
    skew = float((((x - x.mean()) / deviation) ** 3).mean())
    error = math.sqrt(6 * (size - 2) / ((size + 1) * (size + 3)))
    return float(span / (counts["sturges"] + math.log2(1 + abs(skew) / error)))


def _count_by_rule(x: Tensor, rule: str, low: float, high: float, cropped: bool) -> int:
    if rule not in _RULES:
        raise ValueError(f"{rule!r} is no rule for bins; the rules are {', '.join(_RULES)}")
    x = x[(x >= low) & (x <= high)] if cropped else x
    if not (x.size and (width := _width(x, rule))):
        return 1
    return math.ceil((high - low) / (max(width, 1) if x.dtype.is_integer else width))


def _edges(x: Tensor, bins: Any, ends: Range) -> Edges:
    if is_sequence(bins) and not isinstance(bins, str):
        edges = bins._snapshot() if isinstance(bins, Tensor) else np.asarray(bins)
        if edges.ndim != 1 or not len(edges):
            raise ValueError(f"the edges of bins must be a vector, not of shape {edges.shape}")
        problem = "the edges of bins must ascend"
        if isinstance(edges, Tensor):
            return required(edges, (edges[:-1] <= edges[1:]).all(), problem)
        if (edges[:-1] > edges[1:]).any():
            raise ValueError(problem)
        return as_tensor(bins, x.device) if x.dtype.is_float and edges.dtype == float else edges
    low, high = _ends(x, ends)
    if isinstance(bins, str):
        bins = _count_by_rule(x, bins, low, high, ends is not None)
    if operator.index(bins) < 1:
        raise ValueError(f"there must be at least one bin, not {bins}")
    kind = x.dtype.dtype if x.dtype.is_float else np.float64
    # As in NumPy, ends that come from the data have its dtype, and so has the arithmetic.
    first, last = (low, high) if ends is not None else np.array([low, high], kind)
    equal: Array = np.linspace(first, last, operator.index(bins) + 1, dtype=kind)
    if (equal[:-1] >= equal[1:]).any():
        raise ValueError(f"{x.dtype} cannot tell {bins} bins apart between {low} and {high}")
    return equal


def _as_result(edges: Edges, x: Tensor) -> Tensor:
    if isinstance(edges, Tensor):
        return edges.copy()
    return asarray(edges, inexact(x.dtype) if edges.dtype.kind == "f" else None, device=x.device)


def _saturated(wholes: Edges, like: Tensor) -> Tensor:
    """Whole floats as the nearest 64-bit integers."""
    dtype = dtypes.uint64 if like.dtype is dtypes.uint64 else dtypes.int64
    x = asarray(wholes, device=like.device)
    low, high = x <= float(dtype.lowest), x >= float(dtype.highest)
    inside = cast(where(low | high, 0, x), dtype)
    return where(low, dtype.lowest, where(high, dtype.highest, inside))


def _bin_numbers(x: Tensor, edges: Edges) -> Tensor:
    """The int32 bin of each value, counted from 1. Values outside have 0, or one past the last."""
    lower, top = edges, edges[-1:]
    if x.dtype.is_integer and edges.dtype.kind in ("f", "float"):
        # An integer passes an edge when it passes the next whole number, and needs no rounding.
        up, down = (ceil, floor) if isinstance(edges, Tensor) else (np.ceil, np.floor)
        lower, top = _saturated(up(edges), x), _saturated(down(top), x)
    elif x.dtype is dtypes.uint64:  # which shares no dtype with signed integers
        lower, top = (cast(as_tensor(part, x.device).clip(0), x.dtype) for part in (lower, top))
    x, lower, top = alike(x, lower, top)
    inside = cast(searchsorted(lower[:-1], x, "right"), dtypes.int32)
    return where(x <= top, inside, len(edges))


def _totals(
    columns: Sequence[Tensor], edges: Sequence[Edges], weights: Tensor | None, density: bool
) -> Tensor:
    shape, device = [len(line) + 1 for line in edges], columns[0].device
    values = ones((), dtypes.int32, device=device) if weights is None else flatten(weights)
    dtype = dtypes.int64 if weights is None or values.dtype is dtypes.bool else values.dtype
    values = cast(values, dtypes.int32 if values.dtype is dtypes.bool else dtypes.summand(dtype))
    bins = zeros(shape, dtypes.int32 if weights is None else values.dtype, device=device)
    places = select(bins, dict(enumerate(map(_bin_numbers, columns, edges))), 0)
    totals = scatter(bins, places, cast(values, bins.dtype), "add")[(slice(1, -1),) * len(shape)]
    if not density:
        return cast(totals, dtype).copy()
    dtype = dtypes.promote(inexact(dtype), inexact(columns[0].dtype))
    shares = cast(totals, dtype) / cast(reduction.sum(totals), dtype)
    for axis, line in enumerate(edges):
        widths = asarray(line[1:] - line[:-1], dtype, device=device)
        shares = shares / lying_along(widths, axis, len(shape))
    return shares


def _with_weights(a: TensorLike, bins: Any, weights: TensorLike) -> tuple[Tensor, Tensor | None]:
    x = as_tensor(a, common_device(a, bins, weights))
    if weights is None:
        return _values(x), None
    if isinstance(bins, str):
        raise TypeError("a rule cannot choose the bins for weighted values")
    if (weights := as_tensor(weights, x.device)).shape != x.shape:
        raise ValueError(f"weights of shape {weights.shape} do not fit values of shape {x.shape}")
    return _values(x), weights


def histogram_bin_edges(
    a: TensorLike, bins: Any = 10, range: Range = None, weights: TensorLike = None
) -> Tensor:
    """The edges that `histogram` would use."""
    x, _ = _with_weights(a, bins, weights)
    return _as_result(_edges(x, bins, range), x)


def histogram(
    a: TensorLike,
    bins: Any = 10,
    range: Range = None,
    density: bool | None = None,
    weights: TensorLike = None,
) -> tuple[Tensor, Tensor]:
    """How many elements fall in each bin, and the edges of the bins.

    A bin includes its left edge, and the last one its right edge too.

    Args:
        a: The values, which are flattened.
        bins: A number of equal bins, their ascending edges, or a rule that chooses the number:
            "auto", "doane", "fd", "rice", "scott", "sqrt" or "sturges".
        range: The ends of equal bins. By default they are the smallest and the largest value,
            which are read from the device.
        density: Whether to scale the result so that its integral is 1.
        weights: What each value adds to its bin in place of 1. They get a gradient.

    Examples:
        >>> [part.tolist() for part in lm.histogram([1, 2, 2, 3], bins=2)]
        [[1, 3], [1.0, 2.0, 3.0]]
    """
    x, weights = _with_weights(a, bins, weights)
    edges = _edges(x, bins, range)
    return _totals([x], [edges], weights, bool(density)), _as_result(edges, x)


def histogramdd(
    sample: TensorLike,
    bins: Any = 10,
    range: Sequence[Range] | None = None,
    density: bool | None = None,
    weights: TensorLike = None,
) -> tuple[Tensor, list[Tensor]]:
    """The `histogram` of points in several dimensions, as floats, and the edges along each.

    `sample` has a row for each point, or is a list with the coordinates along each dimension.
    `bins` is one number for all dimensions, or like `range` has an entry for each.
    """
    if isinstance(sample, list | tuple) and sample and is_sequence(sample[0]):
        columns: Sequence[Tensor] = as_tensors(*sample)
    else:
        points = as_tensor(sample, common_device(sample, weights))
        columns = unstack(points, axis=1) if points.ndim > 1 else [reshape(points, -1)]
    weights = None if weights is None else as_tensor(weights, columns[0].device)
    shapes = {x.shape for x in (*columns, weights) if x is not None}
    if len(shapes) != 1 or columns[0].ndim != 1:
        raise ValueError(f"coordinates and weights must be vectors of one length, not {shapes}")
    rank, columns = len(columns), list(map(_values, columns))
    bins, ends = bins if is_sequence(bins) else [bins] * rank, range or [None] * rank
    if len(bins) != rank or len(ends) != rank:
        raise ValueError(f"bins and range need an entry for each of the {rank} dimensions")
    edges = list(map(_edges, columns, bins, ends))
    totals = _totals(columns, edges, weights, bool(density))
    dtype = dtypes.promote(inexact(totals.dtype), inexact(columns[0].dtype))
    return cast(totals, dtype), list(map(_as_result, edges, columns))


def histogram2d(
    x: TensorLike,
    y: TensorLike,
    bins: Any = 10,
    range: Sequence[Range] | None = None,
    density: bool | None = None,
    weights: TensorLike = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `histogramdd` of points `(x, y)`, with `x` along axis 0, and the edges for each.

    `bins` is a number or edges for both dimensions, or a pair of those.
    """
    if is_sequence(bins) and len(bins) > 2:
        bins = (bins, bins)
    totals, (x_edges, y_edges) = histogramdd(as_tensors(x, y), bins, range, density, weights)
    return totals, x_edges, y_edges


def digitize(x: TensorLike, bins: TensorLike, right: bool = False) -> Tensor:
    """For each element, the `i` with `bins[i - 1] <= x < bins[i]`.

    With `right`, a bin includes its right edge instead. The edges may also descend. If they are a
    tensor, their direction is read from the device.
    """
    x, edges = as_tensors(x, bins)
    require_real("digitize", x.dtype)
    if x.dtype is dtypes.uint64 and edges.dtype.kind == "int":
        edges = cast(required(edges, edges >= 0, "edges for uint64 must not be negative"), x.dtype)
    if edges.ndim != 1:
        raise ValueError(f"the edges of bins must be a vector, not of shape {edges.shape}")
    line = bins if isinstance(bins, Tensor) else np.asarray(bins)
    side: Any = "left" if right else "right"
    if not (line[:-1] > line[1:]).any():
        return searchsorted(edges, x, side)
    if (line[:-1] < line[1:]).any():
        raise ValueError("the edges of bins must ascend or descend")
    return len(edges) - searchsorted(flip(edges), x, side)
