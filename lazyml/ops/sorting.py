"""Sorting, on the device.

Only positions are sorted, by unsigned keys in the order of the values, so one node serves every
dtype. Values are then gathered, which keeps their bits and gives them their gradient.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from lazyml.ir import dtypes
from lazyml.ir.node import Op
from lazyml.ops.arguments import as_axis
from lazyml.ops.complex_numbers import imag, real
from lazyml.ops.conversion import TensorLike, as_tensor, bitcast, cast
from lazyml.ops.creation import as_positions
from lazyml.ops.elementwise import isnan, where
from lazyml.ops.indexing import gather, select_along
from lazyml.ops.movement import flatten, moveaxis
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor

_UNSIGNED = {x.itemsize: x for x in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64)}
_INFINITY = {
    dtypes.float16: 0x1F << 10,
    dtypes.bfloat16: 0xFF << 7,
    dtypes.float32: 0xFF << 23,
    dtypes.float64: 0x7FF << 52,
}


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


def order_keys(x: Tensor) -> Tensor:
    """Unsigned integers in the order of `x`, with as many bits.

    Both zeros are equal, and every NaN is the largest.
    """
    unsigned = dtypes.uint64 if x.dtype.itemsize == 8 else dtypes.uint32
    middle = 1 << 8 * x.dtype.itemsize - 1
    if x.dtype.is_format:
        return where(x != x, 2 * middle - 1, order_keys(bitcast(x, x.dtype.storage)))
    if x.dtype.kind == "int":
        return cast(bitcast(x, _UNSIGNED[x.dtype.itemsize]), unsigned) ^ middle
    if not x.dtype.is_float:
        return cast(x, unsigned)
    # On the bits, since GPUs may compare subnormal numbers as zeros.
    bits = cast(bitcast(x, _UNSIGNED[x.dtype.itemsize]), unsigned)
    magnitude = bits & middle - 1
    number = where(bits < middle, middle + magnitude, middle - magnitude)
    return where(magnitude > _INFINITY[x.dtype], 2 * middle - 1, number)


def key_columns(x: Tensor) -> list[Tensor]:
    """The keys that order `x`, the most significant first. Only complex numbers have several.

    As in NumPy, they go by the real part and then the imaginary one, and those with a NaN last.
    """
    if not x.dtype.is_complex:
        return [order_keys(x)]
    parts = real(x), imag(x)
    missing = cast(isnan(parts[0]), dtypes.uint8) * 2 + isnan(parts[1])
    return [missing, *map(order_keys, parts)]


def differ(first: Tensor, second: Tensor) -> Tensor:
    """Whether elements have different places in the sorted order. NaN equals NaN."""
    pairs = zip(key_columns(first), key_columns(second), strict=True)
    return functools.reduce(operator.or_, (a != b for a, b in pairs))


def _pick(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return gather(x, select_along(x, cast(positions, dtypes.int32), axis))


def _first_positions(x: Tensor, axis: int, descending: bool, count: int) -> Tensor:
    """Where the first `count` elements of the sorted order lie along `axis`, as int32."""
    rows, order = moveaxis(x._snapshot(), axis, -1), None
    columns = key_columns(rows)
    while columns:
        keys = columns.pop() if order is None else _pick(columns.pop(), order, x.ndim - 1)
        bits = 8 * min(keys.dtype.itemsize, x.dtype.itemsize)
        keys = keys ^ (1 << bits) - 1 if descending else keys
        shape = rows.shape if columns else (*rows.shape[:-1], count)
        step = apply(Op.SORT, (keys,), shape, dtypes.int32, bits)
        order = step if order is None else _pick(order, step, x.ndim - 1)
    assert order is not None
    return moveaxis(order, -1, axis)


def _along(x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (flatten(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def argsort(
    x: TensorLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that sort `x` along `axis`; with `axis=None`, the flattened tensor.

    Equal elements keep their order whatever `stable` says, and NaN counts as the largest.
    """
    x, axis = _along(x, axis)
    return as_positions(_first_positions(x, axis, descending, x.shape[axis]), x.shape[axis])


def sort(
    x: TensorLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """A copy of `x` that is sorted along `axis`; with `axis=None`, flattened first.

    Equal elements keep their order whatever `stable` says, and NaN counts as the largest. It
    returns only the values, unlike PyTorch's; `argsort` gives the positions.
    """
    x, axis = _along(x, axis)
    return _pick(x, _first_positions(x, axis, descending, x.shape[axis]), axis)


def topk(x: TensorLike, k: int, /, axis: int | None = -1, *, largest: bool = True) -> TopK:
    """The `k` largest or smallest elements, best first, and their positions.

    Of equal elements the earlier comes first, and NaN counts as the largest.
    """
    (x, axis), k = _along(x, axis), operator.index(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"cannot take {k} elements from axis {axis} of shape {x.shape}")
    positions = _first_positions(x, axis, largest, k)
    return TopK(_pick(x, positions, axis), as_positions(positions, x.shape[axis]))


def lexsort(keys: TensorLike, /, axis: int = -1) -> Tensor:
    """The positions that sort by the last of several keys, then the one before, and so on."""
    order = None
    for key in keys:
        key, at = _along(key, axis)
        if order is not None and key.shape != order.shape:
            raise ValueError(f"keys of shapes {order.shape} and {key.shape} cannot sort together")
        step = argsort(key if order is None else _pick(key, order, at), at)
        order = step if order is None else _pick(order, step, at)
    if order is None:
        raise ValueError("lexsort needs at least one key")
    return order
