"""Unions, intersections and differences. The size of each result is read from the device."""

from __future__ import annotations

from typing import Any

from lazyml.ops.conversion import TensorLike, as_tensors
from lazyml.ops.indexing import take
from lazyml.ops.joining import concat
from lazyml.ops.movement import flatten
from lazyml.ops.operands import alike
from lazyml.ops.searching import isin, searchsorted
from lazyml.ops.sets import unique
from lazyml.ops.sorting import sort
from lazyml.tensor.tensor import Tensor


def union1d(ar1: TensorLike, ar2: TensorLike) -> Tensor:
    """The distinct elements that are in either tensor, in ascending order."""
    union: Tensor = unique(concat([ar1, ar2], None))
    return union


def intersect1d(
    ar1: TensorLike, ar2: TensorLike, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """The distinct elements that are in both tensors, in ascending order.

    With `return_indices`, it is a tuple that also has their first flat positions in each.
    `assume_unique` changes nothing.
    """
    first, second = alike(*as_tensors(ar1, ar2))
    values, places = unique(first, return_index=True)
    shared = isin(values, second)
    if not return_indices:
        return values[shared]
    others, other_places = unique(second, return_index=True)
    common = values[shared]
    return common, places[shared], take(other_places, searchsorted(others, common))


def setdiff1d(ar1: TensorLike, ar2: TensorLike, assume_unique: bool = False) -> Tensor:
    """The distinct elements of `ar1` that are not in `ar2`, in ascending order.

    With `assume_unique`, they stay in the order that they have.
    """
    first, second = as_tensors(ar1, ar2)
    values: Tensor = flatten(first) if assume_unique else unique(first)
    return values[isin(values, second, invert=True)]


def setxor1d(ar1: TensorLike, ar2: TensorLike, assume_unique: bool = False) -> Tensor:
    """The distinct elements that are in just one of two tensors, in ascending order."""
    first, second = as_tensors(ar1, ar2)
    parts = setdiff1d(first, second, assume_unique), setdiff1d(second, first, assume_unique)
    return sort(concat(parts))
