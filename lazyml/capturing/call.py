"""Turns the arguments of a captured function into the key under which recordings are found."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyml import ambient, trees
from lazyml.ambient import grad_enabled
from lazyml.capturing.kinds import is_value
from lazyml.ir.node import Op
from lazyml.runtime.registry import get_device
from lazyml.tensor.tensor import Tensor

_FLOATS = frozenset(
    {float, np.float16, np.float32, np.float64, complex, np.complex64, np.complex128}
)
_SIMPLE = frozenset({int, bool, str, type(None)})


def modes() -> tuple[Any, ...]:
    """The ambient settings that a recording depends on."""
    return grad_enabled.get(), ambient.autocast.get(), get_device()


def value_key(value: Any) -> Any:
    """A key that is equal for interchangeable values. None if only identity can tell."""
    kind = type(value)
    if kind is slice or kind is set or kind is frozenset:
        parts = (value.start, value.stop, value.step) if kind is slice else tuple(value)
        keys = tuple(map(value_key, parts))
        return None if None in keys else (kind, keys)
    if kind is np.ndarray and not value.shape and not value.dtype.hasobject:
        return kind, value.dtype, value.tobytes()
    if kind is bytearray:
        return kind, bytes(value)
    if kind in _FLOATS or kind is range:
        return kind, repr(value)
    return (kind, value) if is_value(value) else None


class Call:
    """The arguments of one call, and their key.

    Calls with equal keys differ only in the data of their tensors, arrays and floats.
    """

    __slots__ = ("key", "leaves", "objects", "places", "tensors", "values")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: Sequence[Any] = args
        layout = None
        if kwargs or not trees.is_flat(args):
            self.leaves = []
            layout = trees.flatten((args, kwargs), self.leaves)
        key: list[Any] = [layout, grad_enabled.get(), ambient.autocast.get(), get_device()]
        #: The floats and arrays, and their places among the leaves.
        self.values: list[Any] = []
        self.places: list[int] = []
        #: The arguments that count by their identity and their state.
        self.objects: list[Any] = []
        numbers: dict[Tensor, int] = {}
        for at, leaf in enumerate(self.leaves):
            kind = type(leaf)
            if kind is Tensor:
                key.append(_tensor_key(leaf, numbers))
            elif kind in _SIMPLE:
                key.append((kind, leaf))
            elif kind in _FLOATS or (kind is np.ndarray and _is_data(leaf)):
                key.append(kind if kind in _FLOATS else (kind, leaf.shape, leaf.dtype))
                self.values.append(leaf)
                self.places.append(at)
            elif (known := value_key(leaf)) is not None:
                key.append(known)
            else:  # a bound method is made anew each time that it is named
                parts = (leaf.__func__, leaf.__self__) if kind is types.MethodType else (leaf,)
                self.objects += parts
                key.append(tuple(map(_object_key, parts)))
        #: The tensors, with all that aliases among them are derived from.
        self.tensors = list(numbers)
        self.key = tuple(key)

    def kinds(self) -> list[type]:
        """The types of the containers, whose methods and class attributes the function may use."""
        return [kind for kind, _ in trees.containers(self.key[0])]


def _object_key(value: Any) -> tuple[int, ...]:
    kind = type(value)
    has_dict = kind.__dictoffset__ and not issubclass(kind, type)
    return id(kind), id(value), id(has_dict and object.__getattribute__(value, "__dict__"))


def _is_data(array: Any) -> bool:
    return bool(array.shape) and not array.dtype.hasobject


def _tensor_key(tensor: Tensor, numbers: dict[Tensor, int]) -> Any:
    """A tensor's part of the key. An alias is described by its base and the views from it.

    The offsets of slices are numbered as tensors of their own, so they may differ between calls.
    """
    number = numbers.setdefault(tensor, len(numbers))
    alias, node = tensor._alias, tensor._node
    if alias is None:
        form = node.arg if node.op is Op.DEQUANTIZE else node.op is Op.SCALAR
        return number, node.shape, node.dtype, tensor._device, type(tensor._history), form
    key: list[Any] = [
        number,
        alias.strides,
        alias.tracked,
        alias.detached and type(tensor._history),
    ]
    path = alias.path
    while path is not None:
        key += (path.view, *[_tensor_key(offset, numbers) for offset in path.offsets])
        path = path.before
    return *key, _tensor_key(alias.base, numbers)
