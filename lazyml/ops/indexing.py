"""NumPy's indexing, for reading and writing.

Slices and integers make a view. Index tensors then gather from that view, or scatter into it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyml.errors import DeviceLimitError
from lazyml.ir import dtypes, views
from lazyml.ir.node import Addressing, Op
from lazyml.ir.totals import Compact
from lazyml.ir.views import Shape, Span
from lazyml.ops.arguments import (
    as_axis,
    broadcast_shapes,
    broadcasts_to,
)
from lazyml.ops.conversion import TensorLike, as_tensor, asarray, cast, common_device, copy, expand
from lazyml.ops.creation import zeros
from lazyml.ops.elementwise import elementwise, where
from lazyml.ops.movement import flatten, reshape
from lazyml.ops.routines import run_routine
from lazyml.runtime.lock import lock
from lazyml.tensor.aliasing import alias_of, is_same_view, reshaped, view_of, write
from lazyml.tensor.building import apply, scalar
from lazyml.tensor.control import realize
from lazyml.tensor.elements import note_place, write_in_place
from lazyml.tensor.index_checks import new_check
from lazyml.tensor.live import LiveArray, computed
from lazyml.tensor.tensor import Tensor


class Selection(NamedTuple):
    """Index tensors, brought to the form that gather and scatter nodes take."""

    axes: tuple[int | None, ...]
    indices: list[Tensor]
    #: The shape of what is selected.
    shape: Shape


def checked(index: Tensor, extent: int, wrap: bool = True) -> Tensor:
    """An int32 index in [0, extent). One out of range taints what is computed from it."""
    if not index.dtype.is_integer:
        raise IndexError(f"indices must be integers or booleans, not {index.dtype}")
    if extent == 0 and index.size:
        raise IndexError("an empty axis cannot be indexed")
    if index.dtype.itemsize < 4:
        index = cast(index, dtypes.int32)
    if not wrap:
        index = where(index < 0, extent, index)
    operands = (index, scalar(extent, dtypes.int32, index.device), new_check(extent, index.device))
    return apply(Op.ELEMENTWISE, operands, index.shape, dtypes.int32, "check_index")


def as_index(index: TensorLike, x: Tensor, axis: int) -> Tensor:
    """A checked index into an axis of `x`. Host indices are checked here and now."""
    extent = x.shape[axis]
    if isinstance(index, Tensor):
        return checked(index, extent)
    return asarray(computed(_positions, index, axis, extent), dtypes.int32, device=x.device)


def _positions(index: TensorLike, axis: int, extent: int) -> Any:
    array = np.asarray(index)
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers or booleans, not {array.dtype}")
    for value in (array.min(), array.max()) if array.size else ():
        _check_position(int(value), axis, extent)
    return array.astype(np.int64) % max(extent, 1)


def _check_position(position: int, axis: int, extent: int) -> None:
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of range for axis {axis} of extent {extent}")


def gather(x: Tensor, selection: Selection) -> Tensor:
    how = Addressing(selection.axes)
    return apply(Op.GATHER, (x, *selection.indices), selection.shape, x.dtype, how)


def scatter(x: Tensor, selection: Selection, values: Tensor, combine: str = "set") -> Tensor:
    """A new tensor: `x` with `values` set, added and so on at the selected places."""
    operands = (x, expand(values, selection.shape), *selection.indices)
    return apply(Op.SCATTER, operands, x.shape, x.dtype, Addressing(selection.axes, combine))


def select(x: Tensor, indices: dict[int, Tensor], first: int) -> Selection:
    """Index some axes of `x` with checked indices, whose common shape starts at axis `first`."""
    try:
        common = broadcast_shapes(*(index.shape for index in indices.values()))
    except ValueError as error:
        raise IndexError(f"the indices' {error}") from None
    others = [axis for axis in range(x.ndim) if axis not in indices]
    extents = [x.shape[axis] for axis in others]
    shape = (*extents[:first], *common, *extents[first:])
    place = {axis: at + len(common) * (at >= first) for at, axis in enumerate(others)}
    tail = (1,) * (len(extents) - first)
    expanded = [expand(reshape(index, index.shape + tail), shape) for index in indices.values()]
    return Selection(tuple(place.get(axis) for axis in range(x.ndim)), expanded, shape)


def select_along(x: Tensor, index: Tensor, axis: int) -> Selection:
    """A checked index for one axis of `x`; the other axes pass through, and `x` may broadcast."""
    extents = list(x.shape)
    extents[axis] = 1
    if index.ndim != x.ndim:
        raise ValueError(f"indices of shape {index.shape} need the rank of shape {x.shape}")
    shape = broadcast_shapes(tuple(extents), index.shape)
    axes = tuple(None if at == axis or n != shape[at] else at for at, n in enumerate(x.shape))
    indices = [
        expand(index, shape) if at == axis else zeros(shape, dtypes.int32, device=x.device)
        for at, source in enumerate(axes)
        if source is None
    ]
    return Selection(axes, indices, shape)


def taken(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """`take`, for positions that are known to be in range."""
    return gather(x, select(x, {axis: cast(positions, dtypes.int32)}, axis))


def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis; with no axis, of the flattened tensor."""
    x = as_tensor(x, common_device(x, indices))
    if axis is None:
        x, axis = flatten(x), 0
    axis = as_axis(axis, x.ndim)
    return gather(x, select(x, {axis: as_index(indices, x, axis)}, axis))


def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int | None = -1) -> Tensor:
    """Pick from each row along `axis` by its own indices, as PyTorch's `gather` does.

    `indices` has as many axes as `x`, and the others broadcast. `axis=None` flattens `x` first.

        >>> x = lm.asarray([[1, 5], [7, 2]])
        >>> lm.take_along_axis(x, x.argmax(1, keepdims=True), axis=1).tolist()
        [[5], [7]]
    """
    x = as_tensor(x, common_device(x, indices))
    if axis is None:
        x, axis = flatten(x), 0
    axis = as_axis(axis, x.ndim)
    return gather(x, select_along(x, as_index(indices, x, axis), axis))


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """The coordinates of the non-zero elements, as one vector for each axis.

    Their number is read from the device. `argwhere` gives them as rows, as PyTorch's `nonzero`
    does.
    """
    x = as_tensor(x)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    return tuple(cast(line, dtypes.int64) for line in nonzero_int32(x))


def _flat(x: Tensor) -> Tensor:
    return reshaped(x, (x.size,))


def require_positions(count: int) -> None:
    """Refuse to number more elements than an int32 can. Only the host has tensors that large."""
    if count > (most := dtypes.int32.highest):
        raise DeviceLimitError(f"{count:,} elements cannot be numbered: the limit is {most:,}")


def nonzero_int32(x: Tensor) -> list[Tensor]:
    """`nonzero` in int32. All that does not depend on their number runs before that is read."""
    require_positions(x.size)
    if x.size:
        position, count = run_routine(Compact(), cast(_flat(x), dtypes.bool))
        realize(position, count)
        position = view_of(position, views.slice_of(position.shape, (Span(0, 1, count.item()),)))
    else:
        position = zeros(0, dtypes.int32, device=x.device)
    coordinates = []
    for extent in reversed(x.shape[1:]):
        coordinates.append(position % max(extent, 1))
        position = position // max(extent, 1)
    return [position, *reversed(coordinates)]


def _as_item(item: Any) -> Any:
    """One part of a key as None, ..., a slice, an int, a tensor or a NumPy array."""
    if item is None or item is Ellipsis or isinstance(item, slice | Tensor) or type(item) is int:
        return item
    if isinstance(item, list | tuple) and any(isinstance(part, Tensor) for part in item):
        return asarray(item)
    if type(item) is LiveArray and item.dtype.kind in "iu":
        return item  # a captured function's argument
    if isinstance(item, bool | np.bool_ | np.ndarray | list | tuple | range):
        return np.asarray(item)
    if hasattr(item, "__index__"):
        return operator.index(item)
    raise IndexError(f"{item!r} is no index: use integers, slices, ..., None, tensors or arrays")


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == np.bool_


def _items(x: Tensor, key: Any) -> list[Any]:
    """The key's parts, with one ellipsis that is followed by the slices that it stands for."""
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not Ellipsis for i in items)
    if used > x.ndim:
        raise IndexError(f"{used} indices are too many for a tensor of shape {x.shape}")
    at = ellipses[0] + 1 if ellipses else len(items)
    return [*items[:at], *[slice(None)] * (x.ndim - used), *items[at:]]


def _slice(x: Tensor, runs: Sequence[range]) -> Tensor:
    """Where a slice starts is a run-time scalar, so a loop over positions compiles once."""
    spans, offsets = [], []
    for axis, run in enumerate(runs):
        low, step = min(run[0], run[-1]) if run else 0, run.step if len(run) > 1 else 1
        # An aligned start on the last axis is worth a variant of its own, for vector loads.
        granule = 8 if axis == x.ndim - 1 and low % 8 == 0 and len(run) % 4 == 0 else 1
        is_passed = 0 < low <= dtypes.int32.highest  # only the host has tensors that go further
        spans.append(Span(0, step, len(run), granule) if is_passed else Span(low, step, len(run)))
        if is_passed:
            offsets.append(scalar(low // granule, dtypes.int32, x.device))
    if all(span == (0, 1, extent, 0) for span, extent in zip(spans, x.shape, strict=True)):
        return x
    return alias_of(x, views.slice_of(x.shape, tuple(spans)), *offsets)


def _resolve(x: Tensor, items: list[Any]) -> tuple[Tensor, Selection | None]:
    """The view that the slices give, and what the index tensors select from it."""
    advanced = any(isinstance(item, Tensor | np.ndarray) for item in items)
    runs: list[range] = []
    shape: list[int] = []
    indices: dict[int, Tensor] = {}
    positions = []

    def index_next_axis(index: Any, is_checked: bool = False) -> None:
        indices[len(shape)] = index if is_checked else as_index(index, x, len(runs))
        shape.append(x.shape[len(runs)])
        runs.append(range(shape[-1]))

    for position, item in enumerate(items):
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            runs.append(range(x.shape[len(runs)])[item])
            shape.append(len(runs[-1]))
        elif isinstance(item, int) and not advanced:
            _check_position(item, len(runs), x.shape[len(runs)])
            runs.append(range(x.shape[len(runs)])[item : item + 1 or None])
        elif item is not Ellipsis:
            positions.append(position)
            if not _is_mask(item):
                index_next_axis(item)
            elif not item.ndim:
                indices[len(shape)] = zeros(int(bool(item)), dtypes.int32, device=x.device)
                shape.append(1)
            else:
                _check_mask(item, x, len(runs))
                is_tensor = isinstance(item, Tensor)
                for index in nonzero_int32(item) if is_tensor else item.nonzero():
                    index_next_axis(index, is_checked=is_tensor)
    view = _slice(x, runs)
    if view is x or view.shape != tuple(shape):
        view = reshape(view, shape)
    if not indices:
        return view, None
    adjacent = positions[-1] - positions[0] == len(positions) - 1
    return view, select(view, indices, min(indices) if adjacent else 0)


def _check_mask(mask: Any, x: Tensor, axis: int) -> None:
    """As in NumPy, an empty axis of a mask fits any."""
    extents = x.shape[axis : axis + mask.ndim]
    if mask.shape != tuple(own and n for own, n in zip(mask.shape, extents, strict=False)):
        raise IndexError(f"a mask of shape {mask.shape} does not fit axis {axis} of {x.shape}")


def get_item(x: Tensor, key: Any) -> Tensor:
    if isinstance(key, Tensor) and key.dtype is dtypes.bool and key.shape == x.shape:
        (positions,) = nonzero_int32(_flat(key))  # with no coordinates to take apart and join
        return gather(_flat(x), Selection((None,), [positions], positions.shape))
    items = _items(x, key)
    view, selection = _resolve(x, items)
    if selection is not None:
        return gather(view, selection)
    is_element = not view.shape and not any(item is Ellipsis for item in items)
    return note_place(copy(view), view) if is_element else view


def _fitted(value: TensorLike, x: Tensor, shape: Shape) -> Tensor:
    """`value` in the dtype of `x`, checked to broadcast to `shape`."""
    if isinstance(value, Tensor):
        tensor = cast(value, x.dtype)
    else:
        tensor = asarray(value, x.dtype, device=x.device)
    given = tensor.shape
    while tensor.ndim > len(shape) and tensor.shape[0] == 1:
        tensor = reshape(tensor, tensor.shape[1:])
    if not broadcasts_to(tensor.shape, shape):
        raise ValueError(f"a value of shape {given} cannot be written to shape {shape}")
    if tensor.device is not x.device:
        raise ValueError(f"a tensor on {tensor.device} cannot be written to one on {x.device}")
    return tensor


def set_item(x: Tensor, key: Any, value: TensorLike, combine: str = "set") -> None:
    items = _items(x, key)
    with lock:  # the new value is built from the old one, which no other thread may replace
        if combine == "set":
            _set_items(x, items, value)
        else:
            _combine_items(x, items, value, combine)


def _combine_items(x: Tensor, items: list[Any], value: TensorLike, combine: str) -> None:
    view, selection = _resolve(x, items)
    if selection is None:
        write(view, elementwise(combine, view, _fitted(value, x, view.shape)))
    else:
        write(view, scatter(view, selection, _fitted(value, x, selection.shape), combine))


def _set_items(x: Tensor, items: list[Any], value: TensorLike) -> None:
    parts = [item for item in items if not (isinstance(item, slice) and item == slice(None))]
    if len(parts) == 1 and isinstance(mask := parts[0], Tensor) and _is_mask(mask):
        single = (
            as_tensor(value, x.device).size == 1 if not isinstance(value, int | float) else True
        )
        if single and mask.size:
            # One value needs no count of the places, so nothing is read from the device.
            axis = next(at for at, item in enumerate(items) if item is mask)
            _check_mask(mask, x, axis)
            mask = reshape(mask, mask.shape + (1,) * (x.ndim - axis - mask.ndim))
            write(x, where(mask, _fitted(value, x, ()), x))
            return
    view, selection = _resolve(x, items)
    if selection is not None:
        write(view, scatter(view, selection, _fitted(value, x, selection.shape)))
    elif not (isinstance(value, Tensor) and is_same_view(view, value)):  # as after `x[i] += 1`
        write(view, expand(_fitted(value, x, view.shape), view.shape))


def store_method(x: Tensor, method: Callable[[Tensor], Tensor]) -> Tensor:
    """Do one of PyTorch's methods in place, such as `x.add_(y)`."""
    with lock:
        return write_in_place(x, lambda target: store_result(target, method(target)))


def fill(x: Tensor, value: TensorLike) -> Tensor:
    """`x.copy_(value)`."""
    return write_in_place(x, lambda target: set_item(target, ..., value))


def store_result(x: Tensor, result: Tensor) -> Tensor:
    """Finish an in-place operator such as `x += y`."""
    if result.shape != x.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit in place in {x.shape}")
    kinds = ("bool", "uint", "int", "float", "complex")
    if kinds.index(result.dtype.kind) > kinds.index(x.dtype.kind):
        raise TypeError(f"a result of {result.dtype} cannot be stored in place in {x.dtype}")
    write(x, cast(result, x.dtype))
    return x


def narrow(x: Tensor, axis: int, start: int | Tensor, length: int) -> Tensor:
    """`length` elements along an axis, as a view that can be written through.

    An integer `start` is part of the kernel, which suits one that is the same at every run. A
    tensor of shape () is read on the device, so one recording serves every position.
    """
    axis = as_axis(axis, x.ndim)
    spans = [Span(0, 1, extent) for extent in x.shape]
    room = x.shape[axis] - length
    if length < 0 or room < 0 or (not isinstance(start, Tensor) and not 0 <= start <= room):
        raise IndexError(f"{length} elements from {start} do not fit in axis {axis} of {x.shape}")
    if not isinstance(start, Tensor):
        spans[axis] = Span(start, 1, length)
        return alias_of(x, views.slice_of(x.shape, tuple(spans)))
    spans[axis] = Span(0, 1, length, granule=1)
    offset = checked(reshape(start, ()), room + 1, wrap=False)
    return alias_of(x, views.slice_of(x.shape, tuple(spans)), offset)
