"""The checks that a recording must pass before it is replayed, beyond the key of the call."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

from lazyml.capturing.guards import Guards
from lazyml.capturing.trace import Input
from lazyml.ir.node import Op
from lazyml.tensor.tensor import Tensor

_base = operator.attrgetter("_alias.link.base")
_path = operator.attrgetter("_alias.path")


def _state(tensors: list[Tensor]) -> list[Any]:
    """The shapes, dtypes, devices and kinds of some tensors, in one flat list for speed."""
    state: list[Any] = []
    for tensor in tensors:
        node = tensor._node
        state += (
            node.shape,
            node.dtype,
            tensor._device,
            tensor._history.__class__,
            not tensor._alias,
        )
    return state


def _anchor(argument: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(argument)
    except TypeError:
        return lambda: (argument,)


class Conditions:
    """Finds the input tensors of a replay, and checks that they and the guards are as recorded.

    Inputs are numbered: first the arguments, then the tensors that the function reaches by name,
    then the gradients that it found on any of these.
    """

    def __init__(
        self, guards: Guards, inputs: list[Input], pinned: list[int], count: int, objects: list[Any]
    ) -> None:
        """The first `count` inputs are arguments.

        Those in `pinned` are also reached by name, so they must be the same objects in each call.
        """
        number = {source: at for at, source in enumerate(inputs)}
        others = inputs[count:]
        self.guards = guards
        #: A key has the ids of objects, which only mean something while those live.
        self._anchors = list(map(_anchor, objects))
        self._pinned = [(at, inputs[at].tensor) for at in pinned]
        self._closed = [source.tensor for source in others if source.owner is None]
        self._closed_set = set(self._closed)
        self._grad_owners = [number[x.owner] for x in others if x.owner is not None]
        self._no_grads = [number[x] for x in inputs if x.had_grad is False]
        self._shared_grads = [(number[x], number[x.found_grad]) for x in inputs if x.found_grad]
        self.looks_at_grads = any(x.had_grad is not None for x in inputs)
        self._formats = [(number[x], x.start.arg) for x in others if x.start is not x.placeholder]
        self._aliases = [tensor for tensor in self._closed if tensor._alias is not None]
        self._ways = [*map(_base, self._aliases), *map(_path, self._aliases)]
        self._expected = _state([source.tensor for source in others])
        self._expected[3::5] = [type(source.entry_history) for source in others]

    def are_alive(self) -> bool:
        return all(anchor() is not None for anchor in self._anchors)

    def inputs_for(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """All inputs of a call, or None if the recording does not fit the present state."""
        if not self.guards.hold() or not self._closed_set.isdisjoint(arguments):
            return None
        if self._anchors and not self.are_alive():
            return None
        for at, tensor in self._pinned:
            if arguments[at] is not tensor:
                return None
        inputs: list[Any] = arguments + self._closed
        others = self._closed
        if self._grad_owners:
            for at in self._grad_owners:
                if (grad := inputs[at]._grad) is None:
                    return None
                inputs.append(grad)
            others = inputs[len(arguments) :]
            if len(set(inputs)) < len(inputs):
                return None
        for at in self._no_grads:
            if inputs[at]._grad is not None:
                return None
        for at, other in self._shared_grads:
            if inputs[at]._grad is not inputs[other]:
                return None
        if _state(others) != self._expected:
            return None
        for at, block_format in self._formats:
            node = inputs[at]._node
            if node.op is not Op.DEQUANTIZE or node.arg is not block_format:
                return None
        if self._aliases:
            ways = [*map(_base, self._aliases), *map(_path, self._aliases)]
            return inputs if all(map(operator.is_, ways, self._ways)) else None
        return inputs
