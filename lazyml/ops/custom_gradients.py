"""Operations with a gradient of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from lazyml.ambient import grad_enabled, gradient_origin, no_grad, regions
from lazyml.ir.node import Node
from lazyml.ops.conversion import asarray
from lazyml.ops.creation import zeros
from lazyml.runtime.device import Device
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.history import History, Record, own_record
from lazyml.tensor.tensor import Tensor


class Context:
    """Carries values from `forward` to `backward`. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`. Writes after `forward` returns do not change them."""
        self.saved_tensors = tensors


class Function:
    """An operation with a gradient that you write.

    Subclass it, define the static methods `forward` and `backward`, and call `apply`.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """Compute the result, a tensor or a tuple of them. It runs under `no_grad`.

        `ctx` keeps values for `backward`: tensors with `ctx.save_for_backward(...)`, and anything
        else as an attribute.
        """
        raise NotImplementedError("a Function must define forward(ctx, *args)")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        """Given a gradient for each result, return one or None for each argument of `forward`.

        `ctx.saved_tensors` has what was saved, and `ctx.needs_input_grad` says which are wanted.
        """
        raise NotImplementedError("a Function must define backward(ctx, *gradients)")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and make `backward` the gradient rule of its results."""
        tracked = grad_enabled.get()
        parents = [
            arg._history if tracked and isinstance(arg, Tensor) and arg.requires_grad else None
            for arg in args
        ]
        context = Context(tuple(parent is not None for parent in parents))
        with no_grad():
            returned = cls.forward(context, *args)
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        rule = _Backward(cls, context, args, outputs) if any(parents) else None
        record = None
        for number, output in enumerate(outputs):
            if isinstance(output, Tensor):
                outputs[number] = output = output._snapshot()
                if output.dtype.is_inexact and rule is not None:
                    record = record or own_record(rule, output.node, parents)
                    output._history = result_record(record, number, output.node)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def result_record(record: Record, number: int, node: Node) -> Record:
    """The history of one result of an operation whose rule takes gradients by their numbers."""
    return own_record(functools.partial(_numbered, number), node, [record])


def _numbered(number: int, gradient: Tensor, forward: Forward) -> Gradients:
    return ({number: gradient},)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _description(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


class _Backward:
    """The gradient rule of one call of a Function."""

    def __init__(
        self, function: type[Function], context: Context, args: Sequence[Any], outputs: list[Any]
    ) -> None:
        self._function, self._context = function, context
        self._args = [_description(arg) for arg in args]
        self._outputs = [_description(output) for output in outputs]
        # A saved result is known by its number: its history would close a cycle of references.
        numbers = {id(output): number for number, output in enumerate(outputs)}
        numbers = {key: n for key, n in numbers.items() if key not in map(id, args)}
        self._saved: list[tuple[Node, Device, History | int | None] | None] = [
            None if x is None else (x.node, x.device, numbers.get(id(x), x._history))
            for x in context.saved_tensors
        ]
        context.saved_tensors = ()

    def _restored(self, record: Record, node: Node, device: Device, history: Any) -> Tensor:
        tensor = Tensor(node, device)
        if isinstance(history, int):
            history = result_record(record, history, node) if node.dtype.is_inexact else None
        tensor._history = history
        return tensor

    def __call__(self, gradients: dict[int, Tensor], forward: Forward) -> Gradients:
        name, context = self._function.__name__, self._context
        given = [
            gradients[n] if n in gradients else like and zeros(*like[:2], device=like[2])
            for n, like in enumerate(self._outputs)
        ]
        context.saved_tensors = tuple(s and self._restored(forward.record, *s) for s in self._saved)
        attributing = gradient_origin.get()
        try:
            gradient_origin.set(True)  # this rule has lines of its own
            # Copies, since other operands may share these gradients and `backward` may write.
            returned = self._function.backward(context, *(g if g is None else +g for g in given))
        finally:
            gradient_origin.set(attributing)
            context.saved_tensors = ()
        shares = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(shares) != len(self._args):
            raise ValueError(
                f"{name}.backward returned {len(shares)} gradient(s) "
                f"for {len(self._args)} argument(s); return None for those that have none"
            )
        for number, share in enumerate(shares):
            if forward.needs[number] and share is not None:
                shape, dtype, device = self._args[number]
                shares[number] = share = asarray(share, dtype, device=device, copy=True)
                if share.shape != shape:
                    raise ValueError(
                        f"{name}.backward returned a gradient of shape {share.shape} "
                        f"for argument {number}, which has shape {shape}"
                    )
        for region in regions.get():
            wanted = (x for x, needed in zip(shares, forward.needs, strict=True) if needed)
            region.differentiated(name, _tensors(given), _tensors(wanted))
        return shares
