"""What a gradient rule is.

A rule takes the gradient of a node's result and returns one gradient per operand. It is written in
ordinary operations, so a backward pass is scheduled and fused like any other work, and can itself
be differentiated. Operands past the end of what it returns, and None, get no gradient.

The rule of a node with several results takes a dict from a result's number to its gradient, which
has only the results that were used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lazyml.ir import dtypes, views
from lazyml.ir.node import Op
from lazyml.ir.views import Shape
from lazyml.ops.creation import cast
from lazyml.ops.reduction import reduce
from lazyml.runtime.device import Device
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.history import Record
from lazyml.tensor.tensor import Tensor


class Step:
    """One recorded operation, as its rule sees it."""

    __slots__ = ("arg", "device", "needs", "record")

    def __init__(self, record: Record, needs: Sequence[object], device: Device) -> None:
        self.record = record
        self.arg = record.arg
        #: For each operand, something true if its gradient is wanted.
        self.needs = needs
        self.device = device

    def input(self, position: int) -> Tensor:
        """An operand, with the value and the history that it had then."""
        tensor = Tensor(self.record.inputs[position], self.device)
        tensor._history = self.record.parents[position]
        return tensor

    def inputs(self, start: int = 0) -> list[Tensor]:
        return [self.input(position) for position in range(start, len(self.needs))]

    @property
    def output(self) -> Tensor:
        tensor = Tensor(self.record.output, self.device)
        tensor._history = self.record
        return tensor


Gradients = Sequence[Any]
Rule = Callable[[Any, Step], Gradients]
R = TypeVar("R", bound=Rule)

RULES: dict[Op, Rule] = {}


def rule(op: Op) -> Callable[[R], R]:
    """Enter the decorated function in the table."""

    def register(function: R) -> R:
        RULES[op] = function
        return function

    return register


@rule(Op.RESULT)
def _result(gradient: Tensor, step: Step) -> Gradients:
    return ({step.arg: gradient},)


@rule(Op.BOUNDARY)
def _boundary(gradient: Tensor, step: Step) -> Gradients:
    return (gradient,)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x._node.shape == shape else view_of(x, views.reshape(x._node.shape, shape))


def summed(x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
    """The sum along `axes`, carried in full precision, in the given shape."""
    if axes:
        dtype = x._node.dtype
        x = cast(reduce(cast(x, dtypes.accumulator(dtype)), "add", tuple(axes)), dtype)
    return reshaped(x, shape)
