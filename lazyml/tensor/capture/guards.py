"""The state of Python objects that a recording depends on.

While any thread is tracing, the watched classes, `nn.Module` among them, report the attributes that
are read and written. At other times they carry no hooks and cost nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import threading
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from lazyml.tensor import tracing, trees
from lazyml.tensor.capture.tape import Live, same

#: A larger container is taken for data, a vocabulary say, and only its length is checked.
_MAX_ITEMS = 4096
_MAPPINGS = (dict, OrderedDict, defaultdict)


def _instance_dict(instance: Any) -> dict[str, Any]:
    return object.__getattribute__(instance, "__dict__")  # type: ignore[no-any-return]


class Guards:
    """Kept as parallel lists, so that checking them runs no Python per item."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sized: list[Any] = []
        self._lengths: list[int] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._seen: set[Any] = set()
        #: The attributes that the function sets, with the last value of each.
        self.assignments: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    def item(self, mapping: dict[Any, Any], key: Any) -> None:
        """Depend on one entry of a dict, and on what is in that entry."""
        if (id(mapping), key) not in self._seen:
            self._seen.add((id(mapping), key))
            value = dict.get(mapping, key)
            self._dicts.append(mapping)
            self._keys.append(key)
            self._values.append(value)
            self.contents(value)

    def contents(self, value: Any) -> None:
        kind = type(value)
        if kind is tuple:
            for item in value[:_MAX_ITEMS]:
                self.contents(item)
        elif (kind is list or kind in _MAPPINGS) and id(value) not in self._seen:
            self._seen.add(id(value))
            self._sized.append(value)
            self._lengths.append(len(value))
            if len(value) <= _MAX_ITEMS and kind is list:
                self._lists.append((value, value.copy()))
                self.contents(tuple(value))
            elif len(value) <= _MAX_ITEMS:
                for key in value:
                    self.item(value, key)
        elif kind is types.SimpleNamespace or dataclasses.is_dataclass(kind):
            self.attributes(value)

    def attributes(self, instance: Any) -> None:
        """Depend on all attributes of an object, unless it reports those that are read."""
        if not issubclass(type(instance), tuple(tracing.watched_classes)):
            self.contents(getattr(instance, "__dict__", None))

    def on_read(self, instance: Any, name: str) -> None:
        attributes = _instance_dict(instance)
        if name == "__dict__":
            self.contents(attributes)
        elif (id(instance), name) not in self.assignments:
            on_class = getattr(type(instance), name, None)
            if name in attributes or not (callable(on_class) or isinstance(on_class, property)):
                self.item(attributes, name)

    def close(self) -> None:
        self._seen.clear()
        for instance, name, value in self.assignments.values():
            if type(value) is Live:
                setattr(instance, name, value.value)
            else:
                leaves: list[Any] = []
                trees.flatten(value, leaves)
                for leaf in leaves:
                    if type(leaf) is Live:
                        leaf.fixed()

    def hold(self) -> bool:
        if not all(map(operator.is_, map(dict.get, self._dicts, self._keys), self._values)):
            values = list(map(dict.get, self._dicts, self._keys))
            # A list or a dict is watched by identity, so an equal one does not do.
            if not all(
                new is old or (type(new) is not list and same(new, old))
                for new, old in zip(values, self._values, strict=True)
            ):
                return False
            self._values = values
        if list(map(len, self._sized)) != self._lengths:
            return False
        for now, then in self._lists:
            if not all(map(operator.is_, now, then)) and not same(now, then):
                return False
        return True


def _reading(lookup: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def hook(self: Any, name: str) -> Any:
        if (trace := tracing.active.get()) is not None:
            trace.guards.on_read(self, name)
        return lookup(self, name)

    return hook


def _writing(assign: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    def hook(self: Any, name: str, value: Any) -> None:
        trace = tracing.active.get()
        is_property = isinstance(getattr(type(self), name, None), property)
        if trace is None or is_property:  # a setter is traced like any other code
            return assign(self, name, value)
        with tracing.outside():
            assign(self, name, value)
        trace.guards.assignments[id(self), name] = (self, name, value)

    return hook


_lock = threading.Lock()
_users = 0
#: What each hook replaced, or None where the class inherited that method.
_originals: dict[tuple[type, str], Any] = {}


@contextlib.contextmanager
def hooks_installed() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        for cls in tracing.watched_classes:
            for name, wrap in (("__getattribute__", _reading), ("__setattr__", _writing)):
                if (cls, name) not in _originals:
                    _originals[cls, name] = vars(cls).get(name)
                    setattr(cls, name, wrap(getattr(cls, name)))
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while not _users and _originals:
                (cls, name), original = _originals.popitem()
                setattr(cls, name, original) if original else delattr(cls, name)
