"""Recurrent layers. One product covers the inputs of all steps, and the loop is one operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyml import trees
from lazyml.autograd.transforms import vjp
from lazyml.nn.functional.recurrence import STEPS
from lazyml.nn.functional.sweeps import Sweep
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.defining import define, is_transformed, overrides


def _pulled_back(function: Callable[..., Any], count: int, *operands: Tensor) -> list[Tensor]:
    return list(vjp(function, *operands[:count])[1](list(operands[count:])))


def _derivative(
    operands: list[Tensor], counts: list[int], active: Any, kind: str, reverse: bool
) -> list[Tensor]:
    """A direction, differentiated once for each of `counts`: how many operands that order had."""
    direction = Sweep(kind, reverse, active)
    function: Callable[..., list[Tensor]] = direction.backward if counts else direction.forward
    for count in counts[1:]:
        function = functools.partial(_pulled_back, function, count)
    return [x.detach() for x in function(*operands)]


def _on_meta(operands: Any, counts: list[int], active: Any, kind: str, reverse: bool) -> Any:
    if counts:
        return [x.new_empty(x.shape) for x in operands[: counts[-1]]]
    state = operands[3 : 4 + (kind == "lstm")]
    return [x.new_empty((operands[0].shape[0], *x.shape)) for x in state]


_recurrence = define(
    "recurrence(Tensor[] xs, int[] counts, Tensor? active, str kind, bool reverse) -> Tensor[]",
    _on_meta,
    _derivative,
)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, counts: list[int], options: Any, *operands: torch.Tensor) -> Any:
        results = tuple(_recurrence(operands, counts, *options))
        context.save_for_backward(*operands, *(() if counts else results))
        context.counts, context.options = [*counts, len(operands)], options
        return results

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        operands = *context.saved_tensors, *gradients
        return None, None, *_tracked(context.counts, context.options, *operands)


_tracked: Callable[..., Any] = _Recurrence.apply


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
            states = _tracked([], (active, kind, reverse), *operands)
            outputs.append(states[0])
            finals.append([part[0 if reverse else -1] for part in states])
        x = torch.cat(outputs, -1)  # a copy, which the caller may write to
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


def _enter(kind: str, form: str, function: Callable[..., Any]) -> None:
    @overrides(f"{kind}.{form}")
    def layer(*arguments: Any) -> Any:
        leaves: list[Any] = []
        trees.flatten(arguments, leaves)
        if is_transformed(x for x in leaves if isinstance(x, torch.Tensor)):
            return getattr(getattr(torch.ops.aten, kind), form).decompose(*arguments)
        return function(kind, *arguments)


for _kind in STEPS:
    _enter(_kind, "input", _padded)
    _enter(_kind, "data", _packed)
