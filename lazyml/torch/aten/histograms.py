"""Counting values in bins."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.ops.indexing import scatter, select
from lazyml.ops.operands import alike
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.assertions import asserted
from lazyml.torch.aten.promotion import wide
from lazyml.torch.table import lowers


@lowers("histc")
def histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    """Equal ends stand for those of the data, which are not read from the device."""
    x = (wide(x) if x.dtype.is_float else cast(x, dtypes.int64)).reshape(-1)
    if low == high and x.size:
        low, high = ops.min(x), ops.max(x)
    elif x.dtype.is_integer:
        low, high = int(low), int(high)
    x, low, high = alike(x, low, high)
    low, high = ops.where(low == high, low - 1, low), ops.where(low == high, high + 1, high)
    scaled = (x - low) * bins
    place = scaled / (high - low) if x.dtype.is_float else scaled // (high - low)
    place = ops.clip(cast(place, dtypes.int32), 0, bins - 1)
    counts = ops.zeros(bins, dtypes.int32)
    is_inside = cast((x >= low) & (x <= high), dtypes.int32)
    counts = scatter(counts, select(counts, {0: place}, 0), is_inside, "add")
    return asserted(counts, ops.isfinite(low) & ops.isfinite(high), "the range is not finite")


# PyTorch has the rest only for the CPU. Without a range, the data's is read from the device.


def _histogram(
    points: Tensor, bins: list[Any], ends: list[float] | None, weight: Tensor | None, density: bool
) -> tuple[Tensor, list[Tensor]]:
    if not points.dtype.is_float or (weight is not None and weight.dtype is not points.dtype):
        raise RuntimeError("a histogram needs values and weights of one floating-point dtype")
    pairs = None if ends is None else list(zip(ends[::2], ends[1::2], strict=True))
    weight = None if weight is None else weight.reshape(-1)
    rows = points.reshape(-1, points.shape[-1])
    counts, edges = ops.histogramdd(rows, bins, pairs, density, weight)
    return cast(counts, points.dtype), [cast(line, points.dtype) for line in edges]


@lowers("histogram.bin_ct histogram.bins_tensor", meta=False)
def histogram(
    x: Tensor, bins: Any, *, range: Any = None, weight: Tensor | None, density: bool
) -> tuple[Tensor, Tensor]:
    counts, (edges,) = _histogram(x[..., None], [bins], range, weight, density)
    return counts, edges


@lowers("_histogramdd_from_bin_cts _histogramdd_from_bin_tensors", meta=False)
def histogramdd(
    x: Tensor, bins: list[Any], *, range: Any = None, weight: Tensor | None, density: bool
) -> Tensor:
    return _histogram(x, bins, range, weight, density)[0]


@lowers("_histogramdd_bin_edges", meta=False)
def bin_edges(
    x: Tensor, bins: list[int], *, range: Any, weight: Tensor | None, density: bool
) -> list[Tensor]:
    return _histogram(x, bins, range, weight, density)[1]
