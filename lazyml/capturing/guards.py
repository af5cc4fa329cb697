"""The Python state that a recording depends on, and the check that it is unchanged.

Every replay pays for that check, so the state is kept in parallel lists that `map` goes through,
and no Python runs per item.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from lazyml.capturing.names import Name
from lazyml.capturing.tape import same

#: Stands for an entry or an attribute that is not there.
MISSING: Any = type("Missing", (), {})()

_is = operator.is_
_same_object: Any = object.__eq__
_chained = itertools.chain.from_iterable


class Change(NamedTuple):
    """A guarded value that is no longer what it was."""

    #: The name through which the function reaches what has changed.
    name: Name
    before: Any


class _Readings:
    """Many calls of one function, each with the result that it had when the guard was made."""

    def __init__(self, read: Callable[..., Any], arity: int) -> None:
        self.read = read
        self.columns: list[list[Any]] = [[] for _ in range(arity)]
        self.values: list[Any] = []
        self.names: list[Name] = []

    def add(self, name: Name, *arguments: Any) -> Any:
        for column, argument in zip(self.columns, arguments, strict=True):
            column.append(argument)
        self.values.append(self.read(*arguments))
        self.names.append(name)
        return self.values[-1]

    def now(self) -> Iterator[Any]:
        return map(self.read, *self.columns)


def _call(function: Callable[[Any], Any], argument: Any) -> Any:
    return function(argument)


class Guards:
    """Facts about Python objects, such as the value of a global, that `hold` checks again."""

    def __init__(self) -> None:
        self._entries = _Readings(dict.get, 3)
        #: Entries whose values only equal themselves. Comparing whole lists of these is quicker.
        self._plain_entries = _Readings(dict.get, 3)
        self._attributes = _Readings(getattr, 3)
        self._types = _Readings(type, 1)
        self._lengths = _Readings(len, 1)
        self._probes = _Readings(_call, 2)
        #: Live collections, and all their items in one row.
        self._collections: list[Collection[Any]] = []
        self._items: list[Any] = []
        self._item_names: list[Name] = []

    def __len__(self) -> int:
        return len(self._items) + len(self._entries.values) + len(self._plain_entries.values)

    def entry(self, mapping: dict[Any, Any], key: Any, name: Name) -> Any:
        value = dict.get(mapping, key)
        is_plain = value is None or type(value).__eq__ is _same_object
        return (self._plain_entries if is_plain else self._entries).add(name, mapping, key, MISSING)

    def attribute(self, owner: Any, attribute: str, name: Name) -> Any:
        """For attributes of Python's own types, whose reading runs no code."""
        return self._attributes.add(name, owner, attribute, MISSING)

    def type_of(self, instance: Any, name: Name) -> None:
        self._types.add(name, instance)

    def length(self, collection: Collection[Any], name: Name) -> None:
        self._lengths.add(name, collection)

    def items(self, name: Name, *collections: Collection[Any]) -> list[Any]:
        """Depend on all that is in a built-in collection, or in some views of one dict."""
        items = list(_chained(collections))
        self.length(collections[0], name)
        self._collections += collections
        self._items += items
        self._item_names += [name] * len(items)
        return items

    def probe(self, function: Callable[[Any], Any], argument: Any, name: Name) -> Any:
        """Depend on the value that a function gives. This is the slow way."""
        return self._probes.add(name, function, argument)

    def hold(self) -> bool:
        entries, attributes, kinds = self._entries, self._attributes, self._types
        plain, lengths, probes = self._plain_entries, self._lengths, self._probes
        try:
            if (
                all(map(_is, map(dict.get, *entries.columns), entries.values))
                and list(map(dict.get, *plain.columns)) == plain.values
                and all(map(_is, map(getattr, *attributes.columns), attributes.values))
                and list(map(len, *lengths.columns)) == lengths.values
                and all(map(_is, _chained(self._collections), self._items))
                and list(map(type, *kinds.columns)) == kinds.values
            ):
                return not probes.values or all(map(same, probes.now(), probes.values))
        except Exception:  # an emptied cell, another thread's change, or a new value's `==`
            return False
        return self.change() is None

    def change(self) -> Change | None:
        return next(self.changes(), None)

    def changes(self) -> Iterator[Change]:
        """The guards that fail. A value that was replaced by an equal one does not count."""
        entries = (self._entries, self._plain_entries)
        for readings in (*entries, self._attributes, self._lengths, self._types, self._probes):
            yield from _compare(readings.now(), readings.values, readings.names)
        if list(map(len, *self._lengths.columns)) == self._lengths.values:
            yield from _compare(_chained(self._collections), self._items, self._item_names)


def _compare(now: Iterator[Any], values: list[Any], names: list[Name]) -> Iterator[Change]:
    for at, before in enumerate(values):
        try:
            value = next(now, MISSING)
        except (ValueError, RuntimeError):
            value = MISSING
        if same(value, before):
            values[at] = value
        else:
            yield Change(names[at], before)
