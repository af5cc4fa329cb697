"""New tensors: constants, ranges and the positions of triangles."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.indexing import require_positions, taken
from lazyml.runtime.registry import get_device
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import as_element
from lazyml.torch.lowering import Result
from lazyml.torch.table import in_one_step, lowers

in_one_step("zeros ones full scalar_tensor zeros_like ones_like full_like fill.Scalar fill.Tensor")
in_one_step("new_zeros new_ones new_full")


@lowers("fill_.Scalar fill_.Tensor", meta=False)
def fill_(x: Tensor, value: Any) -> None:
    x[...] = as_element(value, x)


@lowers("zero_", meta=False)
def zero_(x: Tensor) -> None:
    x[...] = ops.zeros_like(x)


@lowers("_efficientzerotensor")
def absent_tangent(shape: list[int], *, dtype: DType) -> Tensor:
    """Forward mode's zeros. Ours take no memory either."""
    return ops.zeros(shape, dtype)


@lowers("eye eye.m")
def eye(rows: int, columns: int | None = None, *, dtype: DType) -> Tensor:
    return ops.eye(rows, columns, dtype=dtype)


@lowers("arange arange.start arange.start_step range.step")
def arange(*numbers: Any, dtype: DType, result: Result) -> Tensor:
    start, _, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    (count,) = result.shape
    if dtype.is_inexact and not all(x == int(x) and abs(x) < 2**31 for x in (start, step)):
        return cast(iota((count,), 0, get_device()), dtypes.accumulator(dtype)) * step + start
    start, step = int(start), int(step)
    if not step:
        return ops.full(count, start, dtype)
    return ops.arange(start, start + count * step, step, dtype)


def _spaced(start: Any, end: Any, count: int, dtype: DType) -> Tensor:
    """Each half counts from its own end, which makes both ends exact."""
    device, wide = get_device(), dtypes.accumulator(dtype)
    if not dtype.is_inexact:
        wide = dtypes.float64 if dtypes.float64 in device.capabilities.dtypes else dtypes.float32
    start, end = (ops.asarray(x, wide) for x in (start, end))
    step, place = (end - start) / max(count - 1, 1), iota((count,), 0, device)
    rising = start + step * cast(place, wide.real)
    falling = end - step * cast(count - 1 - place, wide.real)
    return ops.where(place < max(count // 2, 1), rising, falling)


@lowers("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(start: Any, end: Any, count: int, *, dtype: DType) -> Tensor:
    if dtype.is_integer:
        start, end = (cast(x, dtype) if isinstance(x, Tensor) else int(x) for x in (start, end))
    return _spaced(start, end, count, dtype)


@lowers("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def logspace(start: Any, end: Any, count: int, base: float, *, dtype: DType) -> Tensor:
    return ops.pow(base, linspace(start, end, count, dtype=dtype))


@lowers("kaiser_window kaiser_window.periodic kaiser_window.beta")
def kaiser_window(count: int, periodic: bool = True, beta: float = 12, *, dtype: DType) -> Tensor:
    """PyTorch's kernel for every device calls one that only its own devices have."""
    if count < 2:
        return ops.ones(count, dtype)
    places = _spaced(-1, 1, count + periodic, dtype)[:count]
    return ops.i0(ops.sqrt(1 - places * places) * beta) / ops.i0(ops.full((), beta, places.dtype))


def run_numbers(ends: Tensor, total: int) -> Tensor:
    """For each of `total` places, the number of its run, where the runs stop before `ends`."""
    require_positions(total)
    return ops.searchsorted(ends, iota((total,), 0, ends.device), "right")


def _rows_of_positions(rows: range, starts: Any, stops: Any, total: int) -> Tensor:
    """The coordinates of the columns from `starts` to `stops` in each of some rows."""
    if not total:
        return ops.zeros((2, 0), dtypes.int64)
    ends = ops.cumsum(stops - starts)
    run = run_numbers(ends, total)
    return ops.stack([run + rows.start, ops.arange(total) + taken(stops - ends, run)])


@lowers("tril_indices")
def tril_indices(height: int, width: int, offset: int, *, dtype: DType, result: Result) -> Tensor:
    rows = range(max(-offset, 0), height if width else 0)
    stops = ops.minimum(ops.arange(rows.start, rows.stop) + offset + 1, width)
    return _rows_of_positions(rows, 0, stops, result.shape[1])


@lowers("triu_indices")
def triu_indices(height: int, width: int, offset: int, *, dtype: DType, result: Result) -> Tensor:
    rows = range(min(height, width - offset))
    starts = ops.maximum(ops.arange(len(rows)) + offset, 0)
    return _rows_of_positions(rows, starts, width, result.shape[1])
