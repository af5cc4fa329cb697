"""Turns PyTorch's sizes, strides and offset into our views of the value that a storage holds.

That value has any shape: its elements, in row-major order, are the storage's.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from lazyml import ops
from lazyml.ir import dtypes, views
from lazyml.ir.dtypes import DType
from lazyml.ir.strides import Strides
from lazyml.ir.views import Shape
from lazyml.ops.bits import reinterpreted
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import expand
from lazyml.ops.creation import iota
from lazyml.ops.indexing import require_positions, scatter, select, taken
from lazyml.tensor.aliasing import reshaped, view_of
from lazyml.tensor.tensor import Tensor


class Layout(NamedTuple):
    """Where a tensor's elements are in its storage, counted in elements."""

    shape: Shape
    strides: Strides
    offset: int = 0

    @property
    def reach(self) -> int:
        """The elements that a storage must have."""
        if 0 in self.shape:
            return 0
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((extent - 1) * stride for extent, stride in pairs)

    @property
    def repeats(self) -> bool:
        """Whether it shows an element more than once along some axis, as `expand` does."""
        return any(n > 1 and not stride for n, stride in zip(self.shape, self.strides, strict=True))


class Growth(NamedTuple):
    """Says that only the start of one axis of a storage's value is in use; see `growing.py`."""

    axis: int
    length: int


def row_major(shape: Shape) -> Layout:
    strides = (math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, tuple(strides))


def memory_order(strides: Strides) -> tuple[int, ...]:
    """The axes, from the outermost in memory."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


class _Route(NamedTuple):
    """A layout as a reshape to `grid`, a slice, a reshape to `stored` and a permutation."""

    grid: Shape
    #: None if it takes everything.
    slices: tuple[slice, ...] | None
    stored: Shape
    #: The axes of the layout, from the outermost in memory.
    order: tuple[int, ...]


@functools.lru_cache(maxsize=1 << 12)
def _route(layout: Layout, total: int) -> _Route | None:
    """None for a layout that no slice gives, such as one of windows that overlap."""
    shape, strides, offset = layout
    moving = [axis for axis, extent in enumerate(shape) if extent > 1 and strides[axis]]
    by_stride = (axis for axis in memory_order(strides) if axis in moving)
    order = tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))
    stored = tuple(shape[axis] if axis in moving else 1 for axis in order)
    runs = [(shape[axis], strides[axis]) for axis in order if axis in moving]
    merged: list[tuple[int, int]] = []
    for extent, stride in runs:
        outer = merged.pop()[0] if merged and merged[-1][1] == extent * stride else 1
        merged.append((outer * extent, stride))
    if found := _slices(runs, offset, total) or _slices(merged, offset, total):
        return _Route(found[0], None if math.prod(stored) == total else found[1], stored, order)
    return None


def _slices(
    runs: list[tuple[int, int]], offset: int, total: int
) -> tuple[Shape, tuple[slice, ...]] | None:
    """A shape for the storage in which each run of (extent, stride) is a slice of one axis."""
    grid, slices, outer = [], [], total
    for extent, stride in runs if runs and runs[-1][1] == 1 else [*runs, (1, 1)]:
        unit = math.gcd(outer, stride)
        (start, offset), step = divmod(offset, unit), stride // unit
        stop = start + (extent - 1) * step + 1
        if stop > outer // unit:
            return None
        grid.append(outer // unit)
        slices.append(slice(start, stop, step))
        outer = unit
    return tuple(grid), tuple(slices)


def permuted(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x if order == tuple(range(x.ndim)) else view_of(x, views.permute(x.shape, order))


def _positions(layout: Layout, whole: Tensor) -> Tensor:
    require_positions(whole.size)
    positions = ops.zeros(layout.shape, dtypes.int32, device=whole.device) + layout.offset
    for axis, stride in enumerate(layout.strides):
        if layout.shape[axis] > 1:
            positions = positions + iota(layout.shape, axis, whole.device) * stride
    return positions


def read(whole: Tensor, layout: Layout) -> Tensor:
    """The elements of `whole` that a tensor with this layout shows."""
    if 0 in layout.shape:
        return ops.zeros(layout.shape, whole.dtype, device=whole.device)
    _require_inside(whole, layout)
    if (route := _route(layout, whole.size)) is None:
        return taken(reshaped(whole, (whole.size,)), _positions(layout, whole))
    part = reshaped(whole, route.grid)[route.slices]._snapshot() if route.slices else whole
    part = permuted(reshaped(part, route.stored), views.inverse_order(route.order))
    return expand(part, layout.shape)


def written(whole: Tensor, layout: Layout, value: Tensor) -> Tensor:
    """`whole` with `value` in those elements. Of repeated ones, the first is written."""
    if 0 in layout.shape:
        return whole
    _require_inside(whole, layout)
    if (route := _route(layout, whole.size)) is None:
        flat = reshaped(whole, (whole.size,))
        places = select(flat, {0: _positions(layout, whole)}, 0)
        return reshaped(scatter(flat, places, value), whole.shape)
    if layout.repeats:
        value = value[tuple(slice(None if stride else 1) for stride in layout.strides)]
    value = permuted(value, route.order)
    if route.slices is None:
        return value
    grid = reshaped(whole, route.grid)._snapshot()
    grid[route.slices] = reshaped(value, grid[route.slices].shape)
    return reshaped(grid, whole.shape)


def around_padding(
    layout: Layout, shape: Shape, growth: Growth
) -> tuple[Layout, int | None] | None:
    """The layout in a padded value of `shape`, and which of its axes runs along the padded one.

    None if it mixes that axis with another.
    """
    inner = math.prod(shape[growth.axis + 1 :])
    period, padded_period = growth.length * inner, shape[growth.axis] * inner
    outer, rest = divmod(layout.offset, period)
    start, reach = divmod(rest, inner)
    strides, along = list(layout.strides), None
    for axis, (extent, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        if extent == 1:
            strides[axis] = 1
        elif stride % period == 0:
            strides[axis] = stride // period * padded_period
        elif stride == inner and along is None and start + extent <= growth.length:
            along = axis
        elif (reach := reach + (extent - 1) * stride) >= inner:
            return None
    offset = outer * padded_period + rest
    return Layout(layout.shape, tuple(strides), offset), None if start else along


def _require_inside(whole: Tensor, layout: Layout) -> None:
    if layout.reach > whole.size:
        raise RuntimeError(
            f"a tensor of shape {layout.shape} needs {layout.reach} elements, "
            f"and its storage has {whole.size}"
        )


def as_elements_of(whole: Tensor, dtype: DType) -> Tensor:
    """The same bytes as elements of `dtype`. Those that do not fill a last one are left out."""
    if whole.dtype is dtype:
        return whole
    if whole.dtype.is_complex and whole.dtype.real is dtype:
        return as_pairs(whole)
    count = whole.nbytes // dtype.itemsize
    if not count:
        return ops.zeros(0, dtype, device=whole.device)
    if dtype.is_complex and whole.dtype is dtype.real and whole.size % 2 == 0:
        return from_pairs(whole if whole.shape[-1] == 2 else reshaped(whole, (count, 2)))
    flat = reshaped(whole, (whole.size,))
    if whole.nbytes % dtype.itemsize:
        flat = flat[: count * dtype.itemsize // whole.itemsize]
    return reinterpreted(flat, dtype)
