"""Converts between an order of rows and LAPACK's record of it: the row swapped with each in turn.

Swaps are made one after another, but both directions take a logarithmic number of steps. Rows are
counted from 0, along the last axis.
"""

from __future__ import annotations

from lazyml.linalg.parts import as_column, columns
from lazyml.ops.creation import iota
from lazyml.ops.elementwise import maximum, where
from lazyml.ops.indexing import gather, select_along
from lazyml.ops.joining import concat
from lazyml.ops.movement import contiguous
from lazyml.tensor.tensor import Tensor


def _at(x: Tensor, places: Tensor) -> Tensor:
    return gather(x, select_along(x, places, x.ndim - 1))


def _places(like: Tensor) -> Tensor:
    return iota(like.shape, like.ndim - 1, like.device)


def swaps_of(order: Tensor, count: int) -> Tensor:
    """The first `count` swaps that make this order.

    Swap `i` is with the first number not below `i` that follows it in its cycle of the permutation.
    A binary search finds that, from jumps of each power of two and the largest number they pass.
    """
    jumps = [(order, _places(order))]
    while 2 ** len(jumps) < count:
        jump, largest = jumps[-1]
        jumps.append((contiguous(_at(jump, jump)), maximum(largest, _at(largest, jump))))
    found = columns(order, 0, count)
    for jump, largest in reversed(jumps):
        found = where(_at(largest, found) < _places(found), _at(jump, found), found)
    return found


def order_of(swaps: Tensor, height: int) -> Tensor:
    """The old number of each of `height` rows after these swaps, which are composed in pairs."""
    rows = iota((*swaps.shape[:-1], height), swaps.ndim - 1, swaps.device)
    if not swaps.size:
        return rows
    own, other, rows = as_column(_places(swaps)), as_column(swaps), rows[..., None, :]
    orders = where(rows == own, other, where(rows == other, own, rows))
    while (count := orders.shape[-2]) > 1:
        pairs = _at(orders[..., : count - 1 : 2, :], orders[..., 1::2, :])
        orders = concat([pairs, orders[..., -1:, :]], axis=-2) if count % 2 else pairs
    return orders[..., 0, :]
