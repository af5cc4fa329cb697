"""Tensors that share storage, and writes to them.

The graph is pure, so a write makes a new node and rebinds a handle. Of the handles that share
storage, one is the *holder* of the value. The others are *aliases*: each knows its base, and the
path of views from it. A write to an alias undoes that path to make the base's new node, and every
alias notices at its next use that its base has moved on.

There are two kinds of alias. A *view* takes its gradient history from its base. A *detached* alias,
as `detach()` and `.data` give, has a history of its own, and is the base of its own views.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable

from lazyml import ambient
from lazyml.ambient import grad_enabled, no_grad
from lazyml.ambient.modes import restorer
from lazyml.ir import views
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op
from lazyml.ir.references import count_holders
from lazyml.ir.strides import is_row_major, restride
from lazyml.ir.views import Shape, View
from lazyml.runtime.lock import lock
from lazyml.tensor.building import apply
from lazyml.tensor.history import History, Leaf, Record
from lazyml.tensor.lens import Lens
from lazyml.tensor.tensor import Alias, Link, Path, Tensor


def _known_link(base: Tensor) -> Link | None:
    return None if base._link is None else base._link()


def _link_to(base: Tensor) -> Link:
    if (link := _known_link(base)) is None:
        link = Link(base)
        base._link = weakref.ref(link)
    return link


@functools.lru_cache(maxsize=4096)
def _outline(shape: Shape, dtype: DType) -> Node:
    """A node with no value, which gives an alias its shape and dtype until it is refreshed."""
    return Node(Op.BUFFER, (), shape, dtype)


# Making aliases


def view_of(source: Tensor, view: View, *offsets: Tensor) -> Tensor:
    """A view in the graph alone. Writes to `source` do not show in it, nor the reverse."""
    return apply(Op.VIEW, (source, *offsets), view.shape, source._node.dtype, view)


def alias_of(source: Tensor, view: View | Lens[Tensor], *offsets: Tensor) -> Tensor:
    """A view that shares writes with `source` wherever NumPy's would."""
    with lock:
        outer = source._alias
        if isinstance(view, View):
            result = apply(Op.VIEW, (source, *offsets), view.shape, source._node.dtype, view)
            strides = restride(outer.strides if outer else None, view)
        else:
            result, strides = (
                view.read(source),
                view.strides_after(outer.strides if outer else None),
            )
        if strides is None:
            return result
        if outer is None or outer.detached:
            link, path, tracked = _link_to(source), Path(view, offsets, None), grad_enabled.get()
        else:
            link, path = outer.link, Path(view, offsets, outer.path)
            tracked = outer.tracked and grad_enabled.get()
        base = link.base
        fields = (link, path, strides, False, tracked, result._node, base.node, base._history)
        result._alias = tuple.__new__(Alias, fields)  # the constructor is Python, and this is hot
        link.note(result)
    return result


def detached(source: Tensor) -> Tensor:
    """A tensor that shares all writes with `source`, and has no gradient history."""
    result = Tensor(_outline(source._node.shape, source._node.dtype), source._device)
    result._alias = _detached_alias(source)
    return result


def _detached_alias(source: Tensor) -> Alias:
    with lock:
        base = holder(source)
        if (
            type(history := base._history) is Record
            and history.parents
            and ambient.trace.get() is None
        ):
            # The alias must not keep that history alive, so the value moves to a bare handle.
            bare = Tensor(base._node, base._device)
            bare._born = base._born
            _become(base, Alias(_link_to(bare), None, None, True, False))
            base = bare
        path = strides = None
        if source._alias is not None:
            strides = source._alias.strides
            for view, offsets, _ in steps_from_holder(source):
                path = Path(view, offsets, path)
        return Alias(_link_to(base), path, strides, True, False)


def _become(tensor: Tensor, alias: Alias) -> None:
    tensor._node, tensor._alias = _outline(tensor._node.shape, tensor._node.dtype), alias


def share(target: Tensor, source: Tensor) -> None:
    """Make `target` share the storage of `source`.

    It keeps its gradient history. Its former aliases keep the old storage.
    """
    with lock:
        if location(target) == location(source):  # as after `p.data += 1`
            return
        _tell_regions(target, source)
        _announce(target)
        alias = _detached_alias(source)
        shape, dtype, device = source.shape, source.dtype, source._device
        _leave_aliases(target)
        target._node, target._device, target._alias = _outline(shape, dtype), device, alias


def replace(target: Tensor, value: Tensor) -> None:
    """Give `target` storage of its own, with a value whose shape, dtype and device may differ."""
    with lock:
        _tell_regions(target, value)
        _announce(target)
        node = value.node
        _leave_aliases(target)
        target._node, target._device, target._alias = node, value._device, None


def _tell_regions(target: Tensor, value: Tensor) -> None:
    for region in reversed(ambient.regions.get()):
        region.writing(target, value.node)


def _announce(target: Tensor) -> None:
    if (trace := ambient.trace.get()) is not None:
        trace.rebinding(target)


def _leave_aliases(tensor: Tensor) -> None:
    if tensor._alias is not None and not tensor._alias.detached:
        _ = tensor.node  # a view keeps the history that it has now
    if (link := _known_link(tensor)) is not None:
        release_views(tensor)
        heir = link.base = Tensor(tensor._node, tensor._device)
        heir._alias, heir._history, heir._link = tensor._alias, tensor._history, tensor._link
        heir._born, tensor._link = tensor._born, None


def prepare_leaf(tensor: Tensor) -> None:
    """Let an alias have a history of its own. A broadcast becomes a copy, which can be trained."""
    with lock:
        if _is_broadcast(steps_from_holder(tensor)):
            replace(tensor, tensor)
        elif tensor._alias is not None and not tensor._alias.detached:
            _become(tensor, _detached_alias(tensor))


# Reading


def holder(tensor: Tensor) -> Tensor:
    """The handle that holds the value of which `tensor` shows all or a part."""
    while tensor._alias is not None:
        tensor = tensor._alias.link.base
    return tensor


def steps_of(path: Path | None) -> list[Path]:
    steps = []
    while path is not None:
        steps.append(path)
        path = path.before
    return steps[::-1]


def steps_from_holder(tensor: Tensor) -> list[Path]:
    """The views that lead to `tensor`. With `alias_of`, they rebuild it on another base."""
    steps: list[Path] = []
    while (alias := tensor._alias) is not None:
        steps[:0] = steps_of(alias.path)
        tensor = alias.link.base
    return steps


def location(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors which are known to show the same elements of one storage."""
    steps = steps_from_holder(tensor)
    return id(holder(tensor)), *[(step.view, *map(_offset_key, step.offsets)) for step in steps]


def _offset_key(offset: Tensor) -> object:
    node = offset.node
    return node.value if type(node.value) is int else node


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether two handles are known to show the same elements, with the same history."""
    one, other = first._alias, second._alias
    if one is None or other is None or one.detached or other.detached:
        return first is second
    return one.link is other.link and location(first) == location(second)


def _follow(base: Tensor, steps: list[Path]) -> list[Tensor]:
    """The base, and its value after each step."""
    values = [base]
    for view, offsets, _ in steps:
        last = values[-1]
        values.append(view_of(last, view, *offsets) if isinstance(view, View) else view.read(last))
    return values


def refresh(tensor: Tensor) -> Node:
    """Derive an alias again from its base's present value."""
    with lock:
        alias = tensor._alias
        if alias is None:  # another thread was first
            return tensor.node
        restore = restorer(grad_enabled.variable)
        try:
            grad_enabled.set(alias.tracked)
            fresh = _follow(alias.link.base, steps_of(alias.path))[-1]
        finally:
            restore()
        tensor._node = value = fresh.node
        if not alias.detached:
            tensor._history = fresh._history
        del fresh
        if alias.detached and _is_last_user(tensor, alias):
            tensor._alias = None
        else:
            base = alias.link.base
            tensor._alias = alias._replace(value=value, node=base.node, history=base._history)
            alias.link.note(tensor)
        return value


def _is_last_user(tensor: Tensor, alias: Alias) -> bool:
    """Whether nothing else can see its storage, so that it may as well be the holder."""
    return (
        alias.link.base._alias is None
        and ambient.trace.get() is None
        and count_holders([alias.link, alias.link.base]) == [1, 1]
        and is_row_major(alias.strides, tensor._node.shape)
    )


def release_views(base: Tensor) -> None:
    """Make the aliases of `base` let go of its old value, so that this can be freed or reused."""
    if (link := _known_link(base)) is None:
        base._link = None
        return
    current, link.current = link.current, []
    for reference in current:
        tensor = reference()
        if tensor is not None and (alias := tensor._alias) is not None and alias.link is link:
            _become(tensor, alias._replace(value=None, node=None, history=None))
            release_views(tensor)


# Writing


def write(target: Tensor, value: Tensor) -> None:
    """Give `target` the value of a tensor with its shape, dtype and device.

    Where `value` was computed from `target`, hold the lock from that read on, or another thread's
    write in between would be lost.
    """
    alias = target._alias
    if alias is None:
        rebind(target, value)
        return
    with lock:
        if alias.detached:
            history = _history_after(target, value)
            with no_grad():
                _write_through(alias, value)
            target._history = history
        elif not alias.tracked and (type(alias.base._history) is Leaf or not value.requires_grad):
            with no_grad():  # a view that was made under `no_grad` writes as if it still were
                _write_through(alias, value)
        else:
            _write_through(alias, value)


def write_all(targets: list[Tensor], values: list[Tensor]) -> None:
    """`write` under `no_grad`, for values that are no aliases. Optimisers write very many."""
    with lock:
        is_traced = ambient.trace.get() is not None or ambient.regions.get()
        for target, value in zip(targets, values, strict=True):
            if is_traced or target._alias is not None or target._link is not None:
                write(target, value)
            else:
                target._node = value._node


def _is_broadcast(steps: list[Path]) -> bool:
    return any(step.view.kind == "broadcast" for step in steps)


def _write_through(alias: Alias, value: Tensor) -> None:
    steps = steps_of(alias.path)
    if _is_broadcast(steps):
        raise ValueError("a broadcast view or a sliding window is read-only; write to a copy of it")
    sources = _follow(alias.base, steps[:-1])
    for (view, offsets, _), source in zip(reversed(steps), reversed(sources), strict=False):
        if isinstance(view, Lens):
            value = view.written(source, value)
        elif view.kind == "slice":
            value = apply(Op.UPDATE, (source, value, *offsets), source.shape, source.dtype, view)
        elif view.kind == "permute":
            value = view_of(value, views.permute(view.shape, views.inverse_order(view.parameters)))
        elif view.shape != view.source_shape:  # or a stored value would stay under a view
            value = view_of(value, views.reshape(view.shape, view.source_shape))
    write(alias.base, value)


def _history_after(target: Tensor, value: Tensor) -> History | None:
    """The history of `target` once `value` has been written to all of it."""
    if not grad_enabled.get():
        return target._history
    if type(target._history) is Leaf:
        raise RuntimeError(
            "a leaf tensor that requires a gradient cannot be changed in place; "
            "do it under lm.no_grad(), or on a copy"
        )
    if value.requires_grad and type(value._history) is Leaf:
        value = view_of(value, views.reshape(value.shape, value.shape))
    if (trace := ambient.trace.get()) is not None and value._history is not target._history:
        trace.read(target)  # before its history changes
    return value._history


def rebind(base: Tensor, value: Tensor) -> None:
    """Point a holder at another node."""
    with lock:
        _tell_regions(base, value)
        node, base._history = value.node, _history_after(base, value)
        if (trace := ambient.trace.get()) is not None:
            trace.write(base, node)
            return
        base._node = node
        if base._link is not None:
            release_views(base)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`x` in another shape, for use inside an operation. It may be `x` itself."""
    return x if x._node.shape == shape else view_of(x, views.reshape(x._node.shape, shape))
