"""Tensors that grow by a little in each round of a loop, as a key-value cache does.

Each new length would be a new plan. So when `cat` extends what an earlier `cat` made, the storage
gets a value with room to spare along that axis, and a `Growth` that says how much is in use.
PyTorch sees the true shape. Lengths reach kernels at run time, and plans change with the capacity.

An operator with a rule here runs on the whole padded value, with the padding filled so that it has
no effect. Any other reads the part in use, which is as right and costs a plan for each length.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lazyml import ops
from lazyml.ir import views
from lazyml.ir.sizes import ceil_div
from lazyml.ops.creation import iota
from lazyml.runtime.registry import get_device
from lazyml.tensor.tensor import Tensor
from lazyml.torch import layouts, private, storages
from lazyml.torch.dtypes import theirs
from lazyml.torch.layouts import Growth

Call = Callable[..., Any]

#: A capacity is at least this, as long as it takes no more than these bytes.
_SLOTS, _BYTES = 256, 4 << 20

_rules: dict[str, Call] = {}
#: The length to which a tensor last grew, if one has. Masks and positions are made to match it.
grown_length: deque[int] = deque(maxlen=1)


class Padded(NamedTuple):
    """A tensor's value, of which only `length` places along `axis` count."""

    value: Tensor
    axis: int
    length: int

    @property
    def capacity(self) -> int:
        return self.value.shape[self.axis]

    def resized(self, capacity: int) -> Padded:
        if capacity <= self.capacity:
            return self._replace(value=self.value[self.along(slice(capacity))])
        widths = [(0, 0)] * self.value.ndim
        widths[self.axis] = 0, capacity - self.capacity
        return self._replace(value=ops.pad(self.value, widths))

    def along(self, part: slice) -> tuple[slice, ...]:
        return (*(slice(None),) * self.axis, part)

    def filled(self, padding: Any) -> Padded:
        is_used = iota(self.value.shape, self.axis, self.value.device) < self.length
        return self._replace(value=ops.where(is_used, self.value, padding))

    def whole(self) -> torch.Tensor:
        """An ordinary tensor that shows the padding too."""
        return storages.new_tensor(self.value)

    def tensor(self, order: Sequence[int] | None = None) -> torch.Tensor:
        """The tensor that it stands for. `order` lists its axes from the outermost in memory."""
        order = tuple(range(self.value.ndim) if order is None else order)
        shape = [self.length if at == self.axis else n for at, n in enumerate(self.value.shape)]
        dense = layouts.row_major(tuple(shape[axis] for axis in order)).strides
        stored = layouts.permuted(self.value, order)
        content = stored.node, stored.device, Growth(order.index(self.axis), self.length)
        storage = storages.new_storage(content, math.prod(shape) * stored.itemsize)
        storages.note_pending(storage)
        strides = [dense[at] for at in views.inverse_order(order)]
        return private.tensor_on(storage, theirs(stored.dtype), shape, strides, 0)


def is_growing(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not x.is_cpu and bool(storages.growth_of(x))


def padded(x: Any) -> Padded | None:
    """None unless `x` is a tensor that shows a growing axis from its start."""
    if not is_growing(x) or x.is_conj() or x.is_neg():
        return None
    found, growth = storages.in_padded_value(x), storages.growth_of(x)
    if found is None or growth is None or (axis := found[2]) is None:
        return None
    whole, layout, _ = found
    shape = (*layout.shape[:axis], whole.shape[growth.axis], *layout.shape[axis + 1 :])
    return Padded(layouts.read(whole, layout._replace(shape=shape)), axis, x.shape[axis])


def capacity_for(length: int, bytes_each: int) -> int:
    """Steps of at most a quarter keep the waste small, and the number of plans logarithmic."""
    least = min(_SLOTS, 1 << (_BYTES // bytes_each or 1).bit_length() - 1)
    step = max(least, 1 << max(length.bit_length() - 3, 0))
    return ceil_div(length, step) * step


def alike(tensors: Sequence[Padded]) -> list[Padded] | None:
    """The same with one capacity, if their lengths are equal."""
    if len({x.length for x in tensors}) > 1:
        return None
    return [x.resized(min(x.capacity for x in tensors)) for x in tensors]


def on_padded(name: str, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of the operator `name`, which `call` runs, if a rule applies."""
    if name.startswith("aten.arange"):
        return _arange(call, *args, **kwargs)
    flat = [item for x in args for item in (x if isinstance(x, list) else [x])]
    if not any(map(padded, flat)):
        return None
    found = _rules.get(name, _elementwise if _is_pointwise(name) else None)
    return found and found(call, *args, **kwargs)


@functools.cache
def _is_pointwise(name: str) -> bool:
    if not name.startswith("aten.") or name.count(".") != 2:
        return False
    op = operator.attrgetter(name)(torch.ops)
    return torch.Tag.pointwise in op.tags and not private.schema(op).is_mutable


def rule(names: str, **options: Any) -> Callable[[Call], Call]:
    """Enter a function of the options, the operator's call and its arguments. It may give None."""

    def enter(function: Call) -> Call:
        for name in names.split():
            whole_name = name if name.startswith("lazyml.") else f"aten.{name}"
            _rules[whole_name] = functools.partial(function, *options.values())
        return function

    return enter


def _shrunk(result: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    whole = Padded(storages.value_of(result), axis % result.dim(), length)
    return whole.tensor(layouts.memory_order(result.stride()))


@rule("clone.default _to_copy ones_like.default zeros_like.default full_like.default")
def _elementwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    found = {at: x for at, argument in enumerate(args) if (x := padded(argument))}
    axes = {x.axis - x.value.ndim for x in found.values()}
    if len(axes) > 1 or not (fitted := alike([*found.values()])):
        return None
    axis, operands = axes.pop(), list(args)
    exact = [x for at, x in enumerate(args) if isinstance(x, torch.Tensor) and at not in found]
    if any(x.dim() >= -axis and x.shape[axis] != 1 for x in exact):
        return None
    for at, operand in zip(found, fitted, strict=True):
        order = layouts.memory_order(torch.empty_like(args[at], device="meta").stride())
        whole = storages.new_tensor(layouts.permuted(operand.value, order))
        operands[at] = whole.permute(views.inverse_order(order))
    result = call(*operands, **kwargs)
    is_plain = isinstance(result, torch.Tensor) and storages.is_ours(result)
    return _shrunk(result, axis, fitted[0].length) if is_plain else None


def _arange(call: Call, *bounds: Any, **options: Any) -> Any:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_plain = {type(start), type(stop)} == {int} and step == 1
    if not is_plain or options.get("dtype") not in (None, torch.int64):
        return None
    if (length := stop - start) < 2 or length not in grown_length:
        return None
    positions = iota((capacity_for(length, 8),), 0, get_device())
    return Padded(positions.astype("int64") + start, 0, length).tensor()


def _lowest(x: Padded) -> Any:
    dtype = x.value.dtype
    return -math.inf if dtype.is_float else dtype.lowest if dtype.is_integer else False


def _highest(x: Padded) -> Any:
    dtype = x.value.dtype
    return math.inf if dtype.is_float else dtype.highest if dtype.is_integer else True


@rule("sum.dim_IntList sum.default any.default any.dim any.dims", neutral=lambda _: False)
@rule("all.default all.dim all.dims", neutral=lambda _: True)
@rule("max.default amax.default", neutral=_lowest)
@rule("min.default amin.default", neutral=_highest)
def _reduction(neutral: Call, call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    source = padded(x)
    assert source is not None
    axes = args[0] if args and args[0] is not None else range(x.dim())
    if source.axis not in [at % x.dim() for at in ([axes] if isinstance(axes, int) else axes)]:
        return None
    return call(source.filled(neutral(source)).whole(), *args, **kwargs)


@rule("cumsum.default", neutral=lambda _: False)
@rule("_softmax.default _log_softmax.default _safe_softmax.default", neutral=_lowest)
def _along_lines(neutral: Call, call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    source = padded(x)
    assert source is not None
    result = call(source.filled(neutral(source)).whole(), *args, **kwargs)
    return _shrunk(result, source.axis, source.length)


@rule("bmm.default")
def _product(call: Call, left: Any, right: Any) -> Any:
    """The two products of attention that is written out."""
    first, second = padded(left), padded(right)
    if first is None and second is not None and second.axis == 2:
        return _shrunk(call(left, second.whole()), 2, second.length)
    if (
        first
        and second
        and (first.axis, second.axis) == (2, 1)
        and (both := alike([first, second]))
    ):
        return call(*(x.filled(False).whole() for x in both))
    return None


@rule("index_select.default")
def _select(call: Call, x: Any, axis: int, index: Any) -> Any:
    """A beam search's new order of sequences."""
    source = padded(x)
    if source is None or padded(index) or axis % x.dim() == source.axis:
        return None
    return _shrunk(call(source.whole(), axis, index), source.axis, source.length)


def _repeating_first(x: Padded) -> torch.Tensor:
    """Repeated, an index is as valid as before, and a write changes nothing more."""
    return x.filled(x.value[x.along(slice(1))]).whole()


@rule("gather.default")
def _gather(call: Call, x: Any, axis: int, index: Any, **options: Any) -> Any:
    places = padded(index)
    if places is None or axis % x.dim() != places.axis:
        return None
    return _shrunk(call(x, axis, _repeating_first(places), **options), places.axis, places.length)


@rule("scatter.src")
def _scatter(call: Call, x: Any, axis: int, index: Any, values: Any) -> Any:
    places, source = padded(index), padded(values)
    if not (places and source and axis % x.dim() == places.axis == source.axis):
        return None
    if not (both := alike([places, source])):
        return None
    # The last write is the one that is repeated, since it wins over earlier ones to its place.
    last = slice(places.length - 1, places.length)
    return call(x, axis, *(y.filled(y.value[y.along(last)]).whole() for y in both))


@rule("index.Tensor")
def _index(call: Call, x: Any, indices: list[Any]) -> Any:
    """One integer tensor for each axis, as masks are built with."""
    source = padded(x)
    if source is None or len(indices) != x.dim() or not (places := padded(indices[source.axis])):
        return None
    axis, others = (
        places.axis - places.value.ndim,
        indices[: source.axis] + indices[source.axis + 1 :],
    )
    if any(index is None or index.dtype is not torch.int64 for index in indices):
        return None
    if any(index.dim() >= -axis and index.shape[axis] != 1 for index in others):
        return None
    at = places.filled(0).value
    at = ops.where(at < 0, at + source.length, at)
    at = ops.where((at < 0) | (at >= source.length), source.capacity, at)  # still out of range
    indices = [*others[: source.axis], storages.new_tensor(at), *others[source.axis :]]
    return _shrunk(call(source.whole(), indices), axis, places.length)
