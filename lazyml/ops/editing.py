"""Writing to chosen places of a tensor, and making one with elements inserted or removed."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.sizes import ceil_div
from lazyml.ops.arguments import Axes, ShapeLike, as_axes, as_shape, broadcasts_to
from lazyml.ops.conversion import TensorLike, as_tensor, asarray, cast, copy, expand
from lazyml.ops.coordinates import Mode, in_range
from lazyml.ops.creation import arange, iota, ones, zeros
from lazyml.ops.elementwise import where
from lazyml.ops.indexing import as_index, checked, scatter, select_along, take
from lazyml.ops.joining import concat
from lazyml.ops.movement import flatten, moveaxis, reshape
from lazyml.ops.operands import along, integers, part
from lazyml.ops.promotion import prepare, promoted_dtype
from lazyml.ops.reduction import scan
from lazyml.ops.searching import searchsorted
from lazyml.ops.sorting import argsort
from lazyml.ops.tiling import tile
from lazyml.runtime.lock import lock
from lazyml.tensor.aliasing import write
from lazyml.tensor.tensor import Tensor

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


def target(x: Any, action: str) -> Tensor:
    """The tensor that a function writes to. A converted copy would lose the write."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{action} writes to a tensor, not to a {type(x).__name__}")
    return x


def _like(values: TensorLike, x: Tensor) -> Tensor:
    return asarray(values, x.dtype, device=None if isinstance(values, Tensor) else x.device)


def _mask(mask: TensorLike, x: Tensor) -> Tensor:
    flags = cast(as_tensor(mask, x.device), dtypes.bool)
    if flags.size != x.size:
        raise ValueError(f"a mask of shape {flags.shape} does not fit shape {x.shape}")
    return reshape(flags, x.shape)


def resize(a: TensorLike, new_shape: ShapeLike) -> Tensor:
    """A tensor of `new_shape`, filled with the elements of `a` over and over, or else zeros."""
    x, shape = flatten(a), as_shape(new_shape)
    if not x.size:
        return zeros(shape, x.dtype, device=x.device)
    size = math.prod(shape)
    return copy(reshape(tile(x, ceil_div(size, x.size))[:size], shape))


def put(a: Tensor, ind: TensorLike, v: TensorLike, mode: Mode = "raise") -> None:
    """Set the elements at the flat positions `ind` to `v`, which is repeated as needed.

    `mode` says what becomes of a position out of range: "raise", "wrap" or "clip".
    """
    x = target(a, "put")
    values, index = _like(v, x), integers("put", ind, x)
    if not (values.size and index.size):
        return
    if mode != "raise" and x.size:
        ind = in_range(index, x.size, mode, x.device)
    elif index.dtype is dtypes.bool:
        ind = cast(index, dtypes.int32)
    with lock:
        flat = flatten(x)
        flat[ind if isinstance(ind, Tensor) else np.asarray(ind)] = resize(values, index.shape)
        write(x, reshape(flat, x.shape))


def put_along_axis(arr: Tensor, indices: TensorLike, values: TensorLike, axis: int | None) -> None:
    """Write `values` to the places that `take_along_axis` would read."""
    with lock:
        x, axis = along(target(arr, "put_along_axis"), axis)
        places = select_along(x, as_index(indices, x, axis), axis)
        if not broadcasts_to((values := _like(values, x)).shape, places.shape):
            raise ValueError(f"values of shape {values.shape} do not fit shape {places.shape}")
        write(arr, reshape(scatter(x, places, values), arr.shape))


def putmask(a: Tensor, /, mask: TensorLike, values: TensorLike) -> None:
    """Where `mask` holds, set the element at flat position `i` to `values[i % values.size]`."""
    x = target(a, "putmask")
    flags, values = _mask(mask, x), _like(values, x)
    if values.size:
        with lock:
            write(x, where(flags, resize(values, x.shape), x))


def place(arr: Tensor, mask: TensorLike, vals: TensorLike) -> None:
    """Set the elements where `mask` holds to `vals` in turn, which are repeated as needed."""
    x = target(arr, "place")
    flags, values = _mask(mask, x), flatten(_like(vals, x))
    if values.size:
        turn = (scan(cast(flatten(flags), dtypes.int32), "add", 0) - 1) % values.size
        with lock:
            write(x, where(flags, reshape(take(values, turn), x.shape), x))
    elif flags.any():
        raise ValueError("there are no values to place")


def copyto(
    dst: Tensor, src: TensorLike, casting: Casting = "same_kind", where: TensorLike = True
) -> None:
    """Overwrite `dst` with `src` at the places `where` is true. Both broadcast to its shape.

    `casting` is NumPy's rule for the conversions that are allowed.
    """
    x = target(dst, "copyto")
    _, given = prepare((x, src))
    dtype = given.dtype if isinstance(given, Tensor) else promoted_dtype(x, given)
    if dtype is not x.dtype and not np.can_cast(dtype.dtype, x.dtype.dtype, casting):
        raise TypeError(f"the rule {casting!r} does not convert {dtype} to {x.dtype}")
    flags = as_tensor(where, x.device)
    if flags.dtype is not dtypes.bool:
        raise TypeError(f"where must be boolean, not {flags.dtype}")
    with lock:
        values = _like(given, x)
        x[...] = values if where is True else x.masked_fill(flags, values)


def fill_diagonal(a: Tensor, val: TensorLike, wrap: bool = False) -> None:
    """Set the main diagonal to `val`, which is repeated as needed.

    With `wrap`, the diagonal of a tall matrix starts again below each square.
    """
    x = target(a, "fill_diagonal")
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(f"a diagonal needs a matrix or equal axes, not shape {x.shape}")
    step = sum(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    end = x.size if wrap else min(x.size, x.shape[1] ** x.ndim)
    if (values := _like(val, x)).size:
        with lock:
            flat = flatten(x)
            flat[:end:step] = resize(values, ceil_div(end, step))
            write(x, reshape(flat, x.shape))


def delete(arr: TensorLike, obj: Any, axis: int | None = None) -> Tensor:
    """A copy without some slices along `axis`, or elements of the flattened tensor.

    `obj` names them by a position, a slice, positions or a mask. If it is a tensor, the number of
    those that remain is read from the device.
    """
    x, axis = along(arr, axis)
    if not isinstance(obj, Tensor):
        return take(x, np.delete(np.arange(x.shape[axis], dtype=np.int32), obj), axis)
    kept = ones(x.shape[axis], dtypes.bool, device=x.device)
    kept[obj] = False
    return x[(*(slice(None),) * axis, kept)]


def _gaps(obj: Any, x: Tensor, axis: int) -> Tensor:
    """The positions before which `insert` puts values, from 0 to the extent."""
    extent = x.shape[axis]
    if isinstance(obj, slice):
        return arange(*obj.indices(extent), device=x.device)
    gaps = integers("insert", obj, x)
    if gaps.ndim > 1:
        raise ValueError(f"the positions of insert must be a vector, not of shape {gaps.shape}")
    if gaps.dtype is dtypes.bool:
        return gaps.nonzero()[0]
    if not isinstance(obj, Tensor) and gaps.size and np.abs(obj).max() > extent:
        raise IndexError(f"cannot insert at {obj} on axis {axis} of extent {extent}")
    gaps = cast(gaps, dtypes.int64)
    return checked(where(gaps < 0, gaps + extent, gaps), extent + 1, wrap=False)


def insert(arr: TensorLike, obj: Any, values: TensorLike, axis: int | None = None) -> Tensor:
    """A copy with `values` before the positions `obj` along `axis`, or of the flattened tensor.

    >>> lm.insert([1, 2, 3], [0, 2], [8, 9]).tolist()
    [8, 1, 2, 9, 3]
    """
    x, axis = along(arr, axis)
    gaps, values, extent = _gaps(obj, x, axis), _like(values, x), x.shape[axis]
    count = gaps.size
    if count == 1:  # one position takes any number of slices
        values = reshape(values, (1,) * (x.ndim - values.ndim) + values.shape)
        values = values if gaps.ndim else moveaxis(values, 0, axis)
        count = values.shape[axis]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if not broadcasts_to(values.shape, shape):
        raise ValueError(f"values of shape {values.shape} cannot be inserted as shape {shape}")
    values = expand(values, shape)
    if isinstance(obj, int | np.integer):
        return concat([part(x, axis, None, int(obj)), values, part(x, axis, int(obj))], axis)
    if not count:
        return copy(x)
    gaps = expand(flatten(gaps), (count,))
    order = argsort(gaps)
    landings = take(gaps, order) + arange(count, device=x.device)
    # Each place of the result counts the new slices up to it, and then knows what it holds.
    places = arange(extent + count, device=x.device)
    new = searchsorted(landings, places, "right")
    source = where(take(landings, new - 1) == places, take(order, new - 1) + extent, places - new)
    return take(concat([x, values], axis), source, axis)


def trim_zeros(filt: TensorLike, trim: str = "fb", axis: Axes = None) -> Tensor:
    """A view without the zeros at the front ("f") and the back ("b") of some axes, by default all.

    Where they end is read from the device.
    """
    x, sides = as_tensor(filt), trim.lower()
    if sides not in ("fb", "bf", "f", "b"):
        raise ValueError(f"trim must be 'f', 'b' or 'fb', not {trim!r}")
    flags = cast(x, dtypes.bool)
    for at in as_axes(axis, x.ndim) if x.size else ():
        extent, places = x.shape[at], iota(flags.shape, at, x.device)
        ends = asarray([where(flags, places, extent).min(), where(flags, places + 1, 0).max()])
        start, stop = map(operator.index, ends.tolist())
        x = part(x, at, start if "f" in sides else 0, stop if "b" in sides or not stop else extent)
    return x if x.size or axis is not None else x[(slice(0),) * x.ndim]
