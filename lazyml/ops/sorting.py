"""Sorting, on the device.

One node gives the positions or the values, for any real dtype. Values that need a gradient are
gathered by their positions.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from lazyml.ambient import grad_enabled
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Composite, Node, Op
from lazyml.ir.orders import Order, keys_of
from lazyml.ir.views import Shape
from lazyml.ops.arguments import as_axis
from lazyml.ops.complex_numbers import imag, real
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.ops.creation import as_positions
from lazyml.ops.elementwise import isnan
from lazyml.ops.indexing import gather, require_positions, select_along
from lazyml.ops.movement import flatten, moveaxis
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


@functools.lru_cache(maxsize=256)
def _keying(shape: Shape, dtype: DType) -> Composite:
    leaf = Node(Op.BUFFER, (), shape, dtype)
    return Composite("order_keys", (leaf,), (keys_of(leaf),))


def order_keys(x: Tensor) -> Tensor:
    """Unsigned integers in the order of `x`. Both zeros are equal, and every NaN is the largest."""
    if x.dtype.kind in ("bool", "uint"):
        return x
    body = _keying(x.shape, x.dtype)
    return apply(Op.COMPOSITE, (x._snapshot(),), x.shape, body.results[0].dtype, body)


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


def _sort(x: Tensor, axis: int, count: int, how: Order) -> Tensor:
    require_positions(x.shape[axis])
    rows = x._snapshot() if axis == x.ndim - 1 else moveaxis(x._snapshot(), axis, -1)
    dtype = x.dtype if how.gives_values else dtypes.int32
    result = apply(Op.SORT, (rows,), (*rows.shape[:-1], count), dtype, how)
    return result if axis == x.ndim - 1 else moveaxis(result, -1, axis)


def _first_positions(x: Tensor, axis: int, descending: bool, count: int) -> Tensor:
    """Where the first `count` elements of the sorted order lie along `axis`, as int32."""
    how = Order(bool(descending), gives_values=False)
    *rest, last = key_columns(x) if x.dtype.is_complex else [x]
    order = _sort(last, axis, x.shape[axis] if rest else count, how)
    while rest:
        keys = _pick(rest.pop(), order, axis)
        order = _pick(order, _sort(keys, axis, x.shape[axis] if rest else count, how), axis)
    return order


def _first_values(x: Tensor, axis: int, descending: bool, count: int) -> Tensor:
    if x.dtype.is_complex or (x.requires_grad and grad_enabled.get()):
        return _pick(x, _first_positions(x, axis, descending, count), axis)
    return _sort(x, axis, count, Order(bool(descending), gives_values=True))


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
    return _first_values(x, axis, descending, x.shape[axis])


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
