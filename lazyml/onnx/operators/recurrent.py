"""RNN, GRU and LSTM. The inputs of all steps are projected by one matmul."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazyml import ops
from lazyml.nn import functional as F
from lazyml.onnx.graph import Node
from lazyml.onnx.operators.indexing import reverse_sequence
from lazyml.onnx.operators.table import (
    choose,
    operator,
)
from lazyml.tensor.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Activation] = {
    "Relu": F.relu,
    "Sigmoid": F.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Tanh": ops.tanh,
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Cell(NamedTuple):
    """One direction of a layer. Its methods map projected inputs and a state to the next state."""

    linear: Callable[[Tensor, Tensor, Tensor], Tensor]
    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    functions: list[Activation]
    clip: float | None
    linear_before_reset: bool
    input_forget: bool

    def activate(self, number: int, x: Tensor) -> Tensor:
        return self.functions[number](x if self.clip is None else x.clip(-self.clip, self.clip))

    def rnn(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activate(0, x + self.linear(hidden, self.weight, self.bias))]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        cut = 2 * hidden.shape[-1]
        if self.linear_before_reset:
            gates, recalled = ops.split(self.linear(hidden, self.weight, self.bias), [cut], -1)
        else:
            gates = self.linear(hidden, self.weight[:cut], self.bias[:cut])
        update, reset = ops.split(self.activate(0, x[:, :cut] + gates), 2, -1)
        if self.linear_before_reset:
            recalled = reset * recalled
        else:
            recalled = self.linear(reset * hidden, self.weight[cut:], self.bias[cut:])
        return [(1 - update) * self.activate(1, x[:, cut:] + recalled) + update * hidden]

    def lstm(self, x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        *gates, candidate = ops.split(x + self.linear(hidden, self.weight, self.bias), 4, -1)

        def gate(number: int, memory: Tensor) -> Tensor:
            if self.peepholes is None:
                return self.activate(0, gates[number])
            return self.activate(0, gates[number] + self.peepholes.reshape(3, -1)[number] * memory)

        admitted = gate(0, memory)
        kept = 1 - admitted if self.input_forget else gate(2, memory)
        memory = kept * memory + admitted * self.activate(1, candidate)
        return [gate(1, memory) * self.functions[2](memory), memory]


def refuses_activations(node: Node) -> str | None:
    others = sorted(set(node.attributes.get("activations", ())).difference(_ACTIVATIONS))
    return f"{node.op} with the activation {', '.join(others)}" if others else None


def _sweep(
    step: Callable[..., list[Tensor]], inputs: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """The outputs of all steps, then the last state. A sequence that has ended gives zeros."""
    outputs = []
    for time, x in enumerate(inputs):
        after = step(x, *state)
        if lengths is None:
            state = after
            outputs.append(after[0])
        else:
            running = lengths[:, None] > time
            state = [ops.where(running, new, old) for new, old in zip(after, state, strict=True)]
            outputs.append(ops.where(running, after[0], 0))
    return [ops.stack(outputs), *state]


@operator(*_DEFAULTS, refuses=refuses_activations)
def recurrent(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
    _linear: Callable[..., Tensor] = lambda way, number, *operands: F.linear(*operands),
) -> tuple[Tensor, ...]:
    """`_linear` is told the direction, and whether the weight is the first or the second."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards, count = choose("direction", direction, ways), len(_DEFAULTS[node.op])
    functions = [_ACTIVATIONS[name] for name in activations or _DEFAULTS[node.op] * 2]
    x = x.swapaxes(0, 1) if layout else x
    zeros = ops.zeros((len(backwards), x.shape[1], hidden_weight.shape[-1]), x.dtype)
    given = [hidden, memory][: 1 + (node.op == "LSTM")]
    initial = [zeros if s is None else s.swapaxes(0, 1) if layout else s for s in given]
    if bias is None:
        bias = ops.zeros((len(backwards), 2 * hidden_weight.shape[1]), x.dtype)

    def turned(steps: Tensor) -> Tensor:
        return ops.flip(steps, 0) if lengths is None else reverse_sequence(steps, lengths)

    results = []
    for way, backward in enumerate(backwards):
        input_bias, hidden_bias = ops.split(bias[way], 2)
        cell = _Cell(
            functools.partial(_linear, way, 1),
            hidden_weight[way],
            hidden_bias,
            None if peepholes is None else peepholes[way],
            functions[way * count :],
            clip,
            bool(linear_before_reset),
            bool(input_forget),
        )
        inputs = _linear(way, 0, turned(x) if backward else x, input_weight[way], input_bias)
        step = getattr(cell, node.op.lower())
        outputs, *state = _sweep(step, inputs, [start[way] for start in initial], lengths)
        results.append((turned(outputs) if backward else outputs, *state))
    stacked = (ops.stack(parts, -3) for parts in zip(*results, strict=True))
    return tuple(ops.moveaxis(result, -2, 0) if layout else result for result in stacked)
