"""Nested lists, tuples, dicts and dataclasses, taken apart into leaves and put together again."""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterator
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


def flatten(tree: Any, leaves: list[Any]) -> Layout:
    """Append the leaves of `tree` to `leaves`. The layout that is returned can be hashed."""
    kind: type = type(tree)
    family = _family(kind)
    if family is None:
        leaves.append(tree)
        return None
    keys, items = None, tree
    if family == "mapping":
        keys, items = tuple(tree), tree.values()
    elif family == "fields":
        names = (field.name for field in dataclasses.fields(tree))
        keys = tuple(dict.fromkeys((*names, *getattr(tree, "__dict__", ()))))
        items = [getattr(tree, name) for name in keys]
    return kind, keys, tuple([flatten(item, leaves) for item in items])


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
