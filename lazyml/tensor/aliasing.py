"""Views and writes.

The graph is pure, so a write makes a new node and rebinds a handle. A view's handle remembers its
base and the steps from it. A write through the view undoes those steps to make the base's new node,
and every view notices at its next use that the base has moved on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lazyml.ir import index, views
from lazyml.ir.node import Node, Op
from lazyml.ir.views import Shape, View
from lazyml.tensor import tracing
from lazyml.tensor.building import apply
from lazyml.tensor.grad_mode import no_grad
from lazyml.tensor.history import History, Leaf, grad_enabled
from lazyml.tensor.tensor import Tensor

Strides = tuple[int, ...]


class Path(NamedTuple):
    """The last step from a base to a view, and those before it."""

    view: View
    offsets: tuple[Tensor, ...]
    before: Path | None


class Alias(NamedTuple):
    base: Tensor
    path: Path
    #: The view's strides in a row-major base, which decide whether a reshape of it still aliases.
    strides: Strides
    #: The base's node and history when the view's own were derived.
    node: Node
    history: History | None
    #: False for a view made under `no_grad`.
    tracked: bool


def view_of(source: Tensor, view: View, *offsets: Tensor) -> Tensor:
    """A view that is a value of its own: no write passes between it and `source`."""
    return apply(Op.VIEW, (source, *offsets), view.shape, source._node.dtype, view)


def alias_of(source: Tensor, view: View, *offsets: Tensor) -> Tensor:
    """A view that shares writes with `source` wherever NumPy's would."""
    result = apply(Op.VIEW, (source, *offsets), view.shape, source._node.dtype, view)
    outer = source._alias
    strides = _restride(outer.strides if outer else None, view)
    if strides is not None:
        base = outer.base if outer else source
        path = Path(view, offsets, outer.path if outer else None)
        tracked = grad_enabled.get() and (outer is None or outer.tracked)
        result._alias = Alias(base, path, strides, base.node, base._history, tracked)
    return result


@functools.lru_cache(maxsize=1 << 14)
def _restride(strides: Strides | None, view: View) -> Strides | None:
    before = index.strides_of(view.source_shape) if strides is None else strides
    if view.kind == "reshape":
        return _reshaped_strides(before, view.source_shape, view.shape)
    position = index.total(zip(view.index, before, strict=True))
    after = [position.stride(f"i{axis}") for axis in range(len(view.shape))]
    return None if None in after else tuple(stride or 0 for stride in after)


def _reshaped_strides(strides: Sequence[int], source: Shape, shape: Shape) -> Strides | None:
    """NumPy's rule: a reshape aliases unless a new axis straddles a break in the old ones.

    The index algebra cannot decide this, since it may miss that digits add up to their number.
    """
    if 0 in shape:
        return (0,) * len(shape)
    old = [(extent, stride) for extent, stride in zip(source, strides, strict=True) if extent > 1]
    result = []
    left = step = 1  # the unused elements of the present even run, and their distance
    for extent in reversed(shape):
        while left % extent:
            length, stride = old.pop()
            if left == 1:
                step = stride
            elif stride != step * left:
                return None
            left *= length
        result.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(result))


def _steps(path: Path | None) -> list[Path]:
    steps = []
    while path is not None:
        steps.append(path)
        path = path.before
    return steps[::-1]


def _follow(base: Tensor, steps: list[Path]) -> list[Tensor]:
    """The base, and its value after each step."""
    values = [base]
    for step in steps:
        values.append(view_of(values[-1], step.view, *step.offsets))
    return values


def refresh(tensor: Tensor, alias: Alias) -> None:
    """Derive a view again from its base's present value."""
    base = alias.base
    token = grad_enabled.set(alias.tracked)
    try:
        fresh = _follow(base, _steps(alias.path))[-1]
    finally:
        grad_enabled.reset(token)
    tensor._node = fresh._node
    if not isinstance(tensor._history, Leaf):
        tensor._history = fresh._history
    tensor._alias = alias._replace(node=base.node, history=base._history)


def write(target: Tensor, value: Tensor) -> None:
    """Give `target` the value of a tensor with its shape, dtype and device."""
    alias = target._alias
    if alias is None:
        rebind(target, value)
        return
    if not alias.tracked and (isinstance(alias.base._history, Leaf) or not value.requires_grad):
        # A view that was made under `no_grad`, as `.data` is, writes as if it still were.
        with no_grad():
            _write_through(alias, value)
    else:
        _write_through(alias, value)


def _write_through(alias: Alias, value: Tensor) -> None:
    steps = _steps(alias.path)
    if any(step.view.kind == "broadcast" for step in steps):
        raise ValueError("a broadcast view is read-only; write to a copy of it")
    sources = _follow(alias.base, steps[:-1])
    for (view, offsets, _), source in zip(reversed(steps), reversed(sources), strict=True):
        if view.kind == "slice":
            value = apply(Op.UPDATE, (source, value, *offsets), source.shape, source.dtype, view)
        elif view.kind == "permute":
            value = view_of(value, views.permute(view.shape, views.inverse_order(view.parameters)))
        else:
            value = view_of(value, views.reshape(view.shape, view.source_shape))
    rebind(alias.base, value)


def rebind(base: Tensor, value: Tensor) -> None:
    """Point a handle that is no view at another node."""
    node, trace = value.node, tracing.active.get()
    if trace is not None:
        trace.read(base)  # before its history changes
    if grad_enabled.get():
        if isinstance(base._history, Leaf):
            raise RuntimeError(
                "a leaf tensor that requires a gradient cannot be changed in place; "
                "do it under lm.no_grad(), or on a copy"
            )
        if isinstance(value._history, Leaf):
            value = view_of(value, views.reshape(value.shape, value.shape))
        base._history = value._history
    if trace is None:
        base._node = node
    else:
        trace.write(base, node)


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether two handles are known to show the same elements of one base."""
    if first._alias is None or second._alias is None:
        return first is second

    def key(alias: Alias) -> list[object]:
        return [
            (step.view, [_offset_key(offset.node) for offset in step.offsets])
            for step in _steps(alias.path)
        ]

    return first._alias.base is second._alias.base and key(first._alias) == key(second._alias)


def _offset_key(node: Node) -> object:
    return node.value if type(node.value) is int else node
