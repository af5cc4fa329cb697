"""Ranges with equal ratios, and NumPy's shorthands that make grids and join ranges by indexing."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.ops.conversion import TensorLike, asarray, common_device
from lazyml.ops.creation import arange, linspace
from lazyml.ops.joining import concat, stack
from lazyml.ops.operands import alike, lying_along
from lazyml.ops.tiling import atleast_1d, broadcast_arrays, column_stack
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor


def _rounded_once(
    values: Array, dtype: DTypeLike | None, device: DeviceLike | None, *ends: TensorLike
) -> Tensor:
    if any(isinstance(end, Tensor) and end.requires_grad for end in ends):
        raise ValueError("the ends of a range are read on the host, and cannot have a gradient")
    home = common_device(*ends) if device is None else device
    if dtype is None:
        dtype = dtypes.complex64 if values.dtype.kind == "c" else dtypes.float32
    return asarray(values, dtype, device=home)


def _wide(value: TensorLike) -> Array:
    array = np.asarray(value)
    return array.astype(np.result_type(array, np.float64))


def logspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    base: TensorLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`base ** linspace(start, stop, num, endpoint)`, worked out on the host and rounded once.

    The ends may be arrays, and the new axis then has the position `axis`. It is float32 by default.
    """
    values = np.logspace(_wide(start), _wide(stop), num, endpoint, _wide(base), axis=axis)
    return _rounded_once(values, dtype, device, start, stop, base)


def geomspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`num` numbers from `start` to `stop` with equal ratios. It is otherwise like `logspace`."""
    values = np.geomspace(_wide(start), _wide(stop), num, endpoint, axis=axis)
    return _rounded_once(values, dtype, device, start, stop)


def _range(run: slice) -> Tensor:
    """An imaginary step counts the points, and the stop is then the last of them."""
    start, step = 0 if run.start is None else run.start, 1 if run.step is None else run.step
    if isinstance(step, complex):
        return linspace(start, run.stop, int(abs(step)))
    return arange(start, run.stop, step)


class _Grid:
    """Coordinates from slices: `mgrid[0:2, 0:1:5j]` stacks full grids, and `ogrid` gives lines."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __repr__(self) -> str:
        return "lazyml.ogrid" if self._sparse else "lazyml.mgrid"

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _range(key)
        ranges = alike(*map(_range, key))
        lines = tuple(lying_along(line, axis, len(key)) for axis, line in enumerate(ranges))
        return lines if self._sparse else stack(broadcast_arrays(*lines))


class _Joiner:
    """Joins numbers, slices and tensors: `r_[0, 2:5, x]` along axis 0, and `c_` as columns."""

    def __init__(self, as_columns: bool) -> None:
        self._as_columns = as_columns

    def __repr__(self) -> str:
        return "lazyml.c_" if self._as_columns else "lazyml.r_"

    def __getitem__(self, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, str) for item in items):
            raise ValueError("r_ and c_ take no directives in strings; use concat with an axis")
        pieces = alike(*(_range(x) if isinstance(x, slice) else x for x in items))
        if self._as_columns:
            return concat([x if x.ndim > 1 else column_stack([x]) for x in pieces], -1)
        return concat(list(map(atleast_1d, pieces)))


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(as_columns=False), _Joiner(as_columns=True)
