"""Graphs, kernels and plans as plain data, which means the same in another process.

A value becomes rows of a table, each of which refers to earlier ones. An integer stands for itself,
and a string names a row. Equal rows are one row, so the table does not depend on what is shared.

Enums, named tuples and dataclasses of `lazyml.ir` and `lazyml.schedule` are taken apart by their
fields, so a new one needs no code here. Any other type is refused: to leave a part out would give
two graphs one key. Decoding calls the constructors of those types and of views, and nothing else.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from lazyml.ir import views
from lazyml.ir.custom import Definition
from lazyml.ir.dtypes import DType, as_dtype
from lazyml.ir.index import Index
from lazyml.ir.node import Composite, HostWork, Node, topological
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan

Row = tuple[Any, ...]

_PACKAGES = ("lazyml.ir.", "lazyml.schedule.")
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, frozenset)}
_INTEGERS, _NO_NUMBERS = (int, np.integer), (bool, enum.Enum)
#: Python that a plan calls when it runs. Only a graph can supply it, and only its equality counts.
_OPAQUE = {(HostWork, "function"), (HostWork, "arguments"), (Definition, "numpy")}


class EncodingError(Exception):
    """A value has no encoding, or some rows are not the encoding of any value."""


class Table:
    """The encoding of a subject, such as a graph. It also encodes what is made from the subject.

    Such a value may hold parts of the subject. When it is decoded, it gets those of the subject at
    hand, so a plan has the functions of the running program.
    """

    def __init__(self, subject: Any) -> None:
        self._names: dict[Row, str] = {}
        self._values: dict[str, Any] = {}
        self._by_id: dict[int, str] = {}
        self._opaque: dict[Hashable, int] = {}
        #: Keeps alive what `_by_id` lists.
        self._seen: list[Any] = []
        self._add((subject,))
        #: Equal only for subjects that are alike in every part.
        self.rows = list(self._names)

    def encode(self, value: Any) -> list[Row]:
        """The rows that follow the subject's. A table encodes one value at most."""
        self._add([value, len(self._names)])  # the count makes this row new, and so the last
        return list(self._names)[len(self.rows) :]

    def decode(self, rows: Iterable[Sequence[Any]]) -> Any:
        """The value that `encode` gave these rows for, on a table with the same subject."""
        values = dict(self._values)
        try:
            for number, (tag, *items) in enumerate(rows, len(self.rows)):
                if tag != "literal":
                    items = [x if type(x) is int else values[x] for x in items]
                values[str(number)] = _assemble(tag, items)
            value, count = values[str(number)]
        except Exception as error:  # a constructor may raise anything
            raise EncodingError(f"the rows stand for no value: {error!r}") from error
        if count != len(self.rows):
            raise EncodingError("the rows belong to another subject")
        return value

    def _all(self, values: Iterable[Any]) -> list[int | str]:
        known, add = self._by_id.get, self._add
        return [x if type(x) is int else known(id(x)) or add(x) for x in values]

    def _add(self, value: Any) -> int | str:
        if isinstance(value, _INTEGERS) and not isinstance(value, _NO_NUMBERS):
            return int(value)  # users' sizes, which equal plain ones in every other key too
        name = self._by_id[id(value)] = self._name(self._row(value), value)
        self._seen.append(value)
        return name

    def _name(self, row: Row, value: Any) -> str:
        if (name := self._names.get(row)) is None:
            name = self._names[row] = str(len(self._names))
            self._values[name] = value
        return name

    def _row(self, value: Any) -> Row:
        kind: Any = type(value)
        if kind is tuple or kind is list:
            return kind.__name__, *self._all(value)
        if kind is Node:  # its number keeps it apart from a twin
            parts = value.op, value.shape, value.dtype, value.arg, *value.inputs
            return "node", *self._all(parts), len(self._names)
        if kind is str or kind is bool or value is None:
            return "literal", value
        if kind is views.View and hasattr(value, "recipe"):
            return "view", *self._all(value.recipe)
        if kind is float:
            return "float", *self._all([value.hex()])
        if kind is bytes:
            return "bytes", *self._all([value.hex()])
        if kind is frozenset:
            return "frozenset", *self._all(sorted(value, key=repr))
        if kind is dict:
            return "dict", *self._all(value.items())
        if kind is Index:
            return "index", *self._all((value.terms, value.offset))
        if isinstance(value, DType):
            return "dtype", *self._all([value.name])
        if isinstance(value, Composite):
            self._all(topological((*value.leaves, *value.results)))  # or it would recurse deeply
            kind = Composite  # what a subclass adds is for gradients
        tag, fields = _described(kind)
        if isinstance(value, enum.Enum):
            return tag, *self._all([value.name])
        return tag, *(self._field(kind, name, getattr(value, name)) for name in fields)

    def _field(self, kind: type, name: str, value: Any) -> int | str:
        if value is not None and (kind, name) in _OPAQUE:
            return self._name(("opaque", self._opaque.setdefault(value, len(self._opaque))), value)
        return value if type(value) is int else self._by_id.get(id(value)) or self._add(value)


@functools.cache
def _described(kind: Any) -> tuple[str, tuple[str, ...]]:
    """The tag of a type's rows, and the fields that its constructor takes."""
    tag = f"{kind.__module__}:{kind.__qualname__}"
    if tag.startswith(_PACKAGES) and kind is not views.View:
        if issubclass(kind, enum.Enum):
            return tag, ()
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return tag, kind._fields
        if dataclasses.is_dataclass(kind):
            return tag, tuple(field.name for field in dataclasses.fields(kind))
    raise EncodingError(f"{tag} has no encoding; see {__name__}")


@functools.cache
def _named(tag: str) -> Any:
    """The type whose rows have this tag."""
    module, _, name = tag.partition(":")
    kind = getattr(importlib.import_module(module), name) if tag.startswith(_PACKAGES) else object
    is_value = kind.__eq__ is not object.__eq__ or issubclass(kind, enum.Enum | Kernel | Plan)
    if _described(kind)[0] != tag or not is_value:
        raise EncodingError(f"a copy of a {tag} would not equal its original")
    return kind


def _assemble(tag: str, items: list[Any]) -> Any:
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](items)
    if ":" in tag:
        kind = _named(tag)
        if issubclass(kind, tuple):
            return kind._make(items)
        if issubclass(kind, enum.Enum):
            return kind[items[0]]
        return kind(**dict(zip(_described(kind)[1], items, strict=True)))
    row: list[Any] = [tag, *items]
    match row:
        case "node", op, shape, dtype, arg, *inputs, _:
            return Node(op, tuple(inputs), shape, dtype, arg)
        case "literal", value:
            return value
        case "view", name, *arguments:
            return views.CONSTRUCTORS[name](*arguments)
        case "float", text:
            return float.fromhex(text)
        case "bytes", text:
            return bytes.fromhex(text)
        case "dict", *pairs:
            return dict(pairs)
        case "index", terms, offset:
            return Index(terms, offset)
        case "dtype", name:
            return as_dtype(name)
    raise EncodingError(f"no row begins with {tag!r}")
