"""The steps of recurrent layers, after their products, and how a loop splits and joins them."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.nn.functional.activation import sigmoid
from lazyml.ops.custom_gradients import Function
from lazyml.tensor.tensor import Tensor

State = tuple[Tensor, ...]


class Unstack(Function):
    """Splits a sequence into steps. Plain slices would each have a gradient of its whole size."""

    @staticmethod
    def forward(context: Any, sequence: Tensor) -> State:
        return tuple(step.copy() for step in sequence)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return ops.stack(gradients)


class Stack(Function):
    """Joins steps. Its gradient is sliced at run-time offsets, so all steps share their kernels."""

    @staticmethod
    def forward(context: Any, *steps: Tensor) -> Tensor:
        return ops.stack(steps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> State:
        return tuple(gradient)


def lstm_gates(from_input: Tensor, from_hidden: Tensor) -> State:
    """How much enters the cell, how much of it is kept, the candidate, and how much is shown."""
    enter, keep, candidate, show = ops.split(from_input + from_hidden, 4, -1)
    return sigmoid(enter), sigmoid(keep), ops.tanh(candidate), sigmoid(show)


def lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enter, keep, candidate, show = lstm_gates(from_input, from_hidden)
    cell = keep * state[-1] + enter * candidate
    return show * ops.tanh(cell), cell


def gru_gates(from_input: Tensor, from_hidden: Tensor) -> State:
    """How much of the state the candidate sees, how much of it is kept, and the candidate."""
    new, old = ops.split(from_input, 3, -1), ops.split(from_hidden, 3, -1)
    reset, keep = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
    return reset, keep, ops.tanh(new[2] + reset * old[2])


def gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    _, keep, candidate = gru_gates(from_input, from_hidden)
    return (candidate + keep * (state[0] - candidate),)
