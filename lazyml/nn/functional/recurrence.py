"""The steps of recurrent layers, after their products."""

from __future__ import annotations

from collections.abc import Callable

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.functional.activation import relu, sigmoid
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor

State = tuple[Tensor, ...]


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


STEPS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": lstm_step,
    "gru": gru_step,
    "rnn_tanh": lambda new, old, _: (ops.tanh(new + old),),
    "rnn_relu": lambda new, old, _: (relu(new + old),),
}


def step(kind: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The next state, computed in full precision and rounded to the dtypes of `state`."""
    new, old, *wide = (
        cast(x, dtypes.accumulator(x.dtype)) for x in (from_input, from_hidden, *state)
    )
    after = STEPS[kind](new, old, tuple(wide))
    return tuple(cast(x, like.dtype) for x, like in zip(after, state, strict=True))
