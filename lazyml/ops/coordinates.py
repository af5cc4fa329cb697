"""Tensors of indices: grids, diagonals and triangles, and the way to flat positions and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.ops.arguments import ShapeLike, as_shape
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, asarray, cast, common_device
from lazyml.ops.creation import arange, ones, zeros
from lazyml.ops.elementwise import clip, where
from lazyml.ops.indexing import nonzero
from lazyml.ops.joining import stack
from lazyml.ops.operands import integers, lying_along
from lazyml.ops.tiling import broadcast_arrays
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.tensor import Tensor

Mode = Literal["raise", "wrap", "clip"]
Order = Literal["C", "F"]


def in_range(index: TensorLike, extent: int, mode: str, device: Device) -> Tensor:
    """Integers as int64 in [0, extent). Where a tensor's are not, "raise" does so at a read."""
    x = cast(integers("an index", as_tensor(index, device)), dtypes.int64)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if x.size and not extent:
        raise ValueError("an empty axis has no positions")
    if mode != "raise":
        return x % max(extent, 1) if mode == "wrap" else clip(x, 0, extent - 1)
    problem = f"an index is outside [0, {extent})"
    if isinstance(index, Tensor):
        inside = (x >= 0) & (x < extent)
        return required(where(inside, x, 0), inside, problem)
    if x.size and not 0 <= np.min(index) <= np.max(index) < extent:
        raise ValueError(problem)
    return x


def _slowest_first(items: Sequence[Any], order: str) -> Sequence[Any]:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    return items if order == "C" else items[::-1]


def ravel_multi_index(
    multi_index: Sequence[TensorLike],
    dims: ShapeLike,
    mode: Mode | Sequence[Mode] = "raise",
    order: Order = "C",
) -> Tensor:
    """The flat positions, in a tensor of shape `dims`, of the coordinates along each axis.

    `mode` says for all axes, or for each, what becomes of a coordinate out of range: "raise",
    "wrap" or "clip". With `order="F"`, the first axis runs fastest.
    """
    shape, lines = as_shape(dims), list(multi_index)
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    if not len(lines) == len(modes) == len(shape) or math.prod(shape) > dtypes.int64.highest:
        raise ValueError(f"{len(lines)} coordinates have no int64 positions in shape {shape}")
    position = zeros((), dtypes.int64, device=common_device(*lines))
    for line, extent, how in _slowest_first(list(zip(lines, shape, modes, strict=True)), order):
        position = position * extent + in_range(line, extent, how, position.device)
    return position


def unravel_index(indices: TensorLike, shape: ShapeLike, order: Order = "C") -> tuple[Tensor, ...]:
    """The coordinates along each axis of flat positions in a tensor of `shape`.

    >>> [int(at) for at in lm.unravel_index(7, (3, 4))]
    [1, 3]
    """
    shape = as_shape(shape)
    position, lines = in_range(indices, math.prod(shape), "raise", common_device(indices)), []
    for extent in reversed(_slowest_first(shape, order)):
        lines.append(position % max(extent, 1))
        position = position // max(extent, 1)
    return tuple(_slowest_first(lines[::-1], order))


def indices(
    dimensions: Sequence[int],
    dtype: DTypeLike = int,
    sparse: bool = False,
    *,
    device: DeviceLike | None = None,
) -> Any:
    """The coordinates of each element in a shape, along a new first axis.

    With `sparse`, it is a tuple of tensors that each have only one long axis, and broadcast.
    """
    shape = as_shape(dimensions)
    lines = [
        lying_along(arange(extent, dtype=dtype, device=device), axis, len(shape))
        for axis, extent in enumerate(shape)
    ]
    if sparse:
        return tuple(lines)
    return stack(broadcast_arrays(*lines)) if lines else zeros(0, dtype, device=device)


def fromfunction(
    function: Callable[..., Any],
    shape: Sequence[int],
    *,
    dtype: DTypeLike = dtypes.float32,
    device: DeviceLike | None = None,
    **kwargs: Any,
) -> Any:
    """Call `function` once, with a tensor of coordinates for each axis of `shape`."""
    return function(*indices(shape, dtype, device=device), **kwargs)


def ix_(*args: TensorLike) -> tuple[Tensor, ...]:
    """Indices for the block where the given rows, columns and so on cross: `x[ix_(rows, cols)]`.

    A vector of booleans stands for the positions where it is true.
    """
    lines = []
    for axis, line in enumerate(as_tensors(*args)):
        if line.ndim != 1:
            raise ValueError(f"ix_ needs vectors, not shape {line.shape}")
        if line.dtype is dtypes.bool or not line.size:
            (line,) = nonzero(line)
        lines.append(lying_along(line, axis, len(args)))
    return tuple(lines)


def diag_indices(n: int, ndim: int = 2, *, device: DeviceLike | None = None) -> tuple[Tensor, ...]:
    """The indices of the main diagonal, where `ndim` axes all have the extent `n`."""
    return tuple(arange(n, device=device) for _ in range(ndim))


def diag_indices_from(arr: TensorLike) -> tuple[Tensor, ...]:
    """The indices of the main diagonal of a tensor whose axes are equally long."""
    x = as_tensor(arr)
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise ValueError(f"a diagonal needs two or more equal axes, not shape {x.shape}")
    return diag_indices(len(x), x.ndim, device=x.device)


def tril_indices(
    n: int, k: int = 0, m: int | None = None, *, device: DeviceLike | None = None
) -> tuple[Tensor, ...]:
    """The rows and columns of the elements at and below diagonal `k` of an `n` by `m` matrix."""
    return tuple(asarray(line, dtypes.int64, device=device) for line in np.tril_indices(n, k, m))


def triu_indices(
    n: int, k: int = 0, m: int | None = None, *, device: DeviceLike | None = None
) -> tuple[Tensor, ...]:
    """The rows and columns of the elements at and above diagonal `k` of an `n` by `m` matrix."""
    return tuple(asarray(line, dtypes.int64, device=device) for line in np.triu_indices(n, k, m))


def _matrix(arr: TensorLike) -> Tensor:
    x = as_tensor(arr)
    if x.ndim != 2:
        raise ValueError(f"a triangle needs a matrix, not shape {x.shape}")
    return x


def tril_indices_from(arr: TensorLike, k: int = 0) -> tuple[Tensor, ...]:
    """`tril_indices` for the shape and the device of a matrix."""
    x = _matrix(arr)
    return tril_indices(x.shape[0], k, x.shape[1], device=x.device)


def triu_indices_from(arr: TensorLike, k: int = 0) -> tuple[Tensor, ...]:
    """`triu_indices` for the shape and the device of a matrix."""
    x = _matrix(arr)
    return triu_indices(x.shape[0], k, x.shape[1], device=x.device)


def mask_indices(
    n: int,
    mask_func: Callable[[Tensor, int], TensorLike],
    k: int = 0,
    *,
    device: DeviceLike | None = None,
) -> tuple[Tensor, ...]:
    """The rows and columns that a function such as `triu` keeps of an `n` by `n` matrix."""
    return nonzero(mask_func(ones((n, n), dtypes.int32, device=device), k))
