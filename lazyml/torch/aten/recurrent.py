"""Recurrent layers. One product covers the inputs of all steps, and the loop is one operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import lazyml as lm
from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.nn.functional.recurrence import Stack, State, Unstack, gru_step, lstm_step
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.defining import define, overrides

_STEPS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": lstm_step,
    "gru": gru_step,
    "rnn_tanh": lambda new, old, _: (ops.tanh(new + old),),
    "rnn_relu": lambda new, old, _: (F.relu(new + old),),
}


def _loop(active: Tensor | None, kind: str, reverse: bool, *operands: Tensor) -> list[Tensor]:
    """The outputs (L, N, H) and the last state. A state stays as it is where it is not `active`."""
    projected, weight, bias, *rest = operands
    count, dtype = 1 + (kind == "lstm"), weight.dtype
    state, projections = tuple(rest[:count]), rest[count:]
    steps, outputs, order = Unstack.apply(projected), [], slice(None, None, -1 if reverse else 1)
    for time in range(len(steps))[order]:
        products = steps[time], F.linear(state[0], weight, bias)
        new, old, *before = (cast(x, dtypes.accumulator(dtype)) for x in (*products, *state))
        after = [cast(x, dtype) for x in _STEPS[kind](new, old, tuple(before))]
        for projection in projections:
            after[0] = F.linear(after[0], projection)
        if active is not None:
            after = [ops.where(active[time], *pair) for pair in zip(after, state, strict=True)]
        state = tuple(after)
        outputs.append(state[0])
    return [Stack.apply(*outputs[order]), *state]


def _pulled_back(function: Callable[..., Any], count: int, *operands: Tensor) -> list[Tensor]:
    return list(lm.vjp(function, *operands[:count])[1](list(operands[count:])))


def _derivative(operands: list[Tensor], counts: list[int], *options: Any) -> list[Tensor]:
    """The loop, differentiated once for each of `counts`.

    So many operands are those of the order before, and the others are its results' gradients.
    """
    function: Callable[..., list[Tensor]] = functools.partial(_loop, *options)
    for count in counts:
        function = functools.partial(_pulled_back, function, count)
    return [x.detach() for x in function(*operands)]


def _on_meta(operands: Any, counts: list[int], active: Any, kind: str, reverse: bool) -> Any:
    if counts:
        return [x.new_empty(x.shape) for x in operands[: counts[-1]]]
    state = [x.new_empty(x.shape) for x in operands[3 : 4 + (kind == "lstm")]]
    return [state[0].new_empty((operands[0].shape[0], *state[0].shape)), *state]


_recurrence = define(
    "recurrence(Tensor[] xs, int[] counts, Tensor? active, str kind, bool reverse) -> Tensor[]",
    _on_meta,
    _derivative,
)


class _Recurrence(torch.autograd.Function):
    """A backward pass builds the forward pass again. A plan that holds both runs it once."""

    @staticmethod
    def forward(context: Any, counts: list[int], options: Any, *operands: torch.Tensor) -> Any:
        context.save_for_backward(*operands)
        context.counts, context.options = [*counts, len(operands)], options
        return tuple(_recurrence(operands, counts, *options))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        operands = *context.saved_tensors, *gradients
        return None, None, *_Recurrence.apply(context.counts, context.options, *operands)


def _layers(
    kind: str,
    x: torch.Tensor,
    active: torch.Tensor | None,
    initial: Any,
    parameters: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[torch.Tensor, ...]:
    """The output for an input (L, N, features), then the parts of the last states."""
    if not x.shape[0]:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    initial = initial if kind == "lstm" else [initial]
    if any(part.dtype != x.dtype for part in (*initial, *parameters)):
        raise RuntimeError(
            f"the states and weights of an RNN must have its input's dtype, {x.dtype}"
        )
    each = len(parameters) // (layers * (1 + bidirectional))
    finals: list[list[torch.Tensor]] = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, training and layer > 0)
        outputs = []
        for reverse in (False, True)[: 1 + bidirectional]:
            number = len(finals)
            for_input, for_hidden, *rest = parameters[number * each : (number + 1) * each]
            biases = rest[:2] if has_biases else (None, x.new_zeros(for_hidden.shape[0]))
            projected = torch.nn.functional.linear(x, for_input, biases[0])
            state = [part[number] for part in initial]
            operands = projected, for_hidden, biases[1], *state, *rest[2 * has_biases :]
            output, *final = _Recurrence.apply([], (active, kind, reverse), *operands)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*finals, strict=True))


def _padded(kind: str, x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    *rest, batch_first = arguments
    output, *state = _layers(kind, x.transpose(0, 1) if batch_first else x, None, *rest)
    return output.transpose(0, 1) if batch_first else output, *state


def _packed(kind: str, data: torch.Tensor, sizes: torch.Tensor, *rest: Any) -> Any:
    """The sequences are padded again, so that their lengths are data and need no new loop."""
    active = torch.arange(int(sizes[0]), device="cpu") < sizes[:, None]
    places = active.flatten().nonzero()[:, 0].to(data.device)
    x = data.new_zeros(active.numel(), data.shape[1]).index_copy(0, places, data)
    output, *state = _layers(
        kind, x.unflatten(0, active.shape), active[..., None].to(x.device), *rest
    )
    return output.flatten(0, 1).index_select(0, places), *state


for _kind in _STEPS:
    overrides(f"{_kind}.input")(functools.partial(_padded, _kind))
    overrides(f"{_kind}.data")(functools.partial(_packed, _kind))
