"""Nested lists, tuples, dicts and dataclasses, taken apart into leaves and put together again."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

#: None for a leaf. Otherwise the container's type, its keys if it has any, and its items' layouts.
Layout = tuple[type, tuple[Any, ...] | None, tuple[Any, ...]] | None


@functools.lru_cache(maxsize=1024)
def _family(kind: type) -> str | None:
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return "sequence"
    if kind in (dict, OrderedDict):
        return "mapping"
    # A dataclass that can be called, such as a module, is an object and not a bundle of values.
    callable_kind = any("__call__" in vars(base) for base in kind.__mro__)
    return "fields" if dataclasses.is_dataclass(kind) and not callable_kind else None


def is_flat(items: tuple[Any, ...]) -> bool:
    return not any(map(_family, map(type, items)))


def flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], Any] | None = None) -> Layout:
    """Append the leaves of `tree` to `leaves`. The layout that is returned can be hashed.

    `is_leaf` is asked of each container.
    """
    kind: type = type(tree)
    family = _family(kind)
    if family is None or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return None
    keys, items = None, tree
    if family == "mapping":
        keys, items = tuple(tree), tree.values()
    elif family == "fields":
        keys = field_names(tree)
        items = [getattr(tree, name) for name in keys]
    return kind, keys, tuple([flatten(item, leaves, is_leaf) for item in items])


def aligned(tree: Any, layout: Layout, name: str, spreads: bool = False) -> Iterator[Any]:
    """The leaves of `tree` in the order of `layout`, whose keys may come in another order.

    If it `spreads`, one leaf can stand for all of a container. Errors call the tree `name`.
    """
    items: list[Any] = []
    own = flatten(tree, items, lambda part: part is not tree)
    if own is None and layout is None:
        yield tree
    elif own is None and layout is not None and spreads:
        for child in layout[2]:
            yield from aligned(tree, child, name, spreads)
    elif own is None or layout is None or _outline(own) != _outline(layout):
        raise ValueError(f"{name} has {_outline(own)} in the place of {_outline(layout)}")
    else:
        by_key = dict(zip(own[1] or range(len(items)), items, strict=True))
        for key, child in zip(layout[1] or range(len(items)), layout[2], strict=True):
            yield from aligned(by_key[key], child, name, spreads)


def _outline(layout: Layout) -> str:
    if layout is None:
        return "a single value"
    if layout[1]:
        return f"the keys {', '.join(sorted(map(repr, layout[1])))}"
    return f"{len(layout[2])} item(s)"


def containers(layout: Layout) -> Iterator[tuple[type, tuple[Any, ...]]]:
    """The type and the keys of each container in a layout."""
    if layout is not None:
        yield layout[0], layout[1] or ()
        for child in layout[2]:
            yield from containers(child)


def field_names(tree: Any) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name))
    return tuple(dict.fromkeys((*names, *getattr(tree, "__dict__", ()))))


def swap_leaves(tree: Any, swap: Callable[[Any], Any]) -> Any:
    """Put `swap(leaf)` in the place of each leaf. Only tuples are made anew, where they must be."""
    kind: Any = type(tree)
    family = _family(kind)
    if family is None:
        return swap(tree)
    if family == "fields":
        for name in field_names(tree):
            old = getattr(tree, name)
            if (new := swap_leaves(old, swap)) is not old:
                object.__setattr__(tree, name, new)
    elif not isinstance(tree, tuple):
        for key, old in list(tree.items() if family == "mapping" else enumerate(tree)):
            if (new := swap_leaves(old, swap)) is not old:
                tree[key] = new
    elif any(map(operator.is_not, items := [swap_leaves(item, swap) for item in tree], tree)):
        return tuple.__new__(kind, items)
    return tree


def unflatten(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    kind: Any = layout[0]
    keys, items = layout[1], [unflatten(child, leaves) for child in layout[2]]
    if keys is None:
        return kind(items) if kind in (list, tuple) else kind._make(items)
    if _family(kind) == "mapping":
        return kind(zip(keys, items, strict=True))
    result = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(result, name, item)
    return result
