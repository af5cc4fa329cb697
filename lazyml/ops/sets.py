"""The distinct elements of a tensor, in ascending order. The host reads their number and range."""

from __future__ import annotations

from typing import Any, NamedTuple

from lazyml.ir import dtypes
from lazyml.ir.node import Op
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.ops.creation import zeros
from lazyml.ops.elementwise import isnan
from lazyml.ops.indexing import narrow, nonzero_int32, scatter, select, taken
from lazyml.ops.movement import flatten, moveaxis, pad_constant, reshape
from lazyml.ops.reduction import any, reduce, scan
from lazyml.ops.sorting import argsort, differ, lexsort, sort
from lazyml.tensor.building import apply, constant
from lazyml.tensor.tensor import Tensor

#: From this many integers, reading their range takes less time than it saves.
_MANY = 1 << 18


class UniqueAll(NamedTuple):
    """What `unique_all` returns."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """What `unique_counts` returns."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """What `unique_inverse` returns."""

    values: Tensor
    inverse_indices: Tensor


class _Bounds(NamedTuple):
    least: int
    most: int


def _opens(ordered: Tensor, equal_nan: bool) -> Tensor:
    """For each of the sorted elements or rows, whether it differs from the one before."""
    count = len(ordered)
    before, after = narrow(ordered, 0, 0, count - 1), narrow(ordered, 0, 1, count - 1)
    differs = differ(before, after)
    if not ordered.dtype.is_integer:
        differs = differs & ~(isnan(before) & isnan(after)) if equal_nan else differs | isnan(after)
    return pad_constant(differs if ordered.ndim == 1 else any(differs, axis=1), [(1, 0)], True)


def _distinct_elements(x: Tensor, equal_nan: bool) -> Tensor:
    """The values alone of a vector, for which the sort need carry no positions."""
    if not x.size:
        return x.copy()
    bounds = _bounds(x)
    if bounds and bounds.most - bounds.least < x.size:
        return _marked(x, bounds)
    keys, least = _narrowed(x, bounds)
    ordered = sort(keys)
    values = taken(ordered, nonzero_int32(_opens(ordered, equal_nan))[0])
    return values if least is None else cast(values, x.dtype) + least


def _marked(x: Tensor, bounds: _Bounds) -> Tensor:
    """The distinct ones of integers that lie close together. Each marks its place in a table."""
    # A power of two, so that data of a similar range find the same plan.
    length = min(1 << (bounds.most - bounds.least).bit_length(), x.size)
    table = zeros(length, dtypes.int32, device=x.device)
    places = select(table, {0: cast(x - bounds.least, dtypes.int32)}, 0)
    (found,) = nonzero_int32(scatter(table, places, constant(1, table.dtype, x.device), "store"))
    return cast(found, x.dtype) + bounds.least


def _distinct_slices(x: Tensor, axis: int, equal_nan: bool) -> UniqueAll:
    """The distinct slices along an axis."""
    count = x.shape[axis]
    if not count:
        return UniqueAll(x.copy(), *(zeros(0, dtypes.int64, device=x.device) for _ in range(3)))
    if x.ndim == 1:
        keys, _ = _narrowed(x, _bounds(x))
        order, opens = argsort(keys), _opens(sort(keys), equal_nan)
    else:
        rows = reshape(moveaxis(x._snapshot(), axis, 0), (count, x.size // count))
        order = lexsort(rows.T[::-1]) if rows.shape[1] else argsort(zeros(count, device=x.device))
        opens = _opens(taken(rows, order), equal_nan)
    (starts,) = nonzero_int32(opens)
    order = cast(order, dtypes.int32)
    first = taken(order, starts)
    groups = scan(cast(opens, dtypes.int32), "add", 0) - 1
    places = zeros(count, dtypes.int32, device=x.device)
    inverse = scatter(places, select(places, {0: order}, 0), groups, "store")
    counts = pad_constant(starts[1:], [(0, 1)], count) - starts
    wide = (cast(part, dtypes.int64) for part in (first, inverse, counts))
    return UniqueAll(taken(x, first, axis), *wide)


def _bounds(x: Tensor) -> _Bounds | None:
    """The range of a vector of many wide integers, in one read. None for other vectors."""
    if not (x.dtype.is_integer and x.dtype.itemsize >= 4 and x.size >= _MANY):
        return None
    ends = [reduce(x, how, (0,)) for how in ("minimum", "maximum")]
    return _Bounds(*apply(Op.CONCAT, ends, (2,), x.dtype, 0).tolist())


def _narrowed(x: Tensor, bounds: _Bounds | None) -> tuple[Tensor, int | None]:
    """Integers in a small range, less the least of them. Fewer bits take fewer passes of a sort."""
    if bounds:
        least, most = bounds
        for dtype in (dtypes.uint8, dtypes.uint16, dtypes.uint32):
            if most - least <= dtype.highest and dtype.itemsize < x.dtype.itemsize:
                return cast(x - least, dtype), least
    return x, None


def unique_all(x: TensorLike, /) -> UniqueAll:
    """The distinct elements in ascending order, with where and how often they occur.

    The result has the `values`, the `indices` of their first places in the flattened `x`, the
    `inverse_indices` that rebuild `x` from them, and their `counts`. Every NaN is distinct, as the
    Array API standard asks.
    """
    x = as_tensor(x)
    found = _distinct_slices(flatten(x), 0, equal_nan=False)
    return found._replace(inverse_indices=reshape(found.inverse_indices, x.shape))


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """The distinct `values` in ascending order, and their `counts`. See `unique_all`."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """The distinct `values`, and the `inverse_indices` that rebuild `x`. See `unique_all`."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct elements in ascending order. Unlike `unique`, it keeps every NaN."""
    return _distinct_elements(flatten(x), equal_nan=False)


def unique(
    x: TensorLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements in ascending order, or with `axis`, the distinct slices along it.

    The flags make the result a tuple that also has, in this order, the place where each first
    occurs, the indices that rebuild `x`, and the counts. With `equal_nan` and no axis, all NaNs
    count as one. The number of results is read from the device.

        >>> [part.tolist() for part in lm.unique([3, 1, 3], return_counts=True)]
        [[1, 3], [1, 2]]
    """
    x = as_tensor(x)
    rows, along = (flatten(x), 0) if axis is None else (x, as_axis(axis, x.ndim))
    values_only = not (return_index or return_inverse or return_counts)
    if values_only and rows.ndim == 1:
        return _distinct_elements(rows, equal_nan and axis is None)
    found = _distinct_slices(rows, along, equal_nan and axis is None)
    if values_only:
        return found.values
    if axis is None:
        found = found._replace(inverse_indices=reshape(found.inverse_indices, x.shape))
    wanted = (True, return_index, return_inverse, return_counts)
    return tuple(result for result, flag in zip(found, wanted, strict=True) if flag)
