"""One direction of a recurrent layer, forward and backward.

Only the state and its gradient need a loop, in which a step is one product and its epilogue. Every
other product covers all steps at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lazyml import ops
from lazyml.ambient import grad_enabled
from lazyml.autograd.composite import composite
from lazyml.autograd.rules.table import summed
from lazyml.autograd.transforms import vjp
from lazyml.nn.functional.linear import linear
from lazyml.nn.functional.recurrence import State, step
from lazyml.ops.conversion import cast
from lazyml.ops.custom_gradients import Function
from lazyml.ops.movement import contiguous
from lazyml.tensor.tensor import Tensor


class Sweep(NamedTuple):
    """A pass over a sequence. A state stays as it is at the steps that are not `active`.

    Its operands are the inputs' products (L, ..., gates), the weight and the bias for the state,
    the parts of the first state, and the weight of a projection if there is one.
    """

    kind: str
    reverse: bool
    active: Tensor | None = None

    def __call__(self, *operands: Tensor | None) -> State:
        """`forward`, with `backward` as its gradient."""
        states: State = _Tracked.apply(self, *operands)
        return states

    @property
    def _parts(self) -> int:
        return 1 + (self.kind == "lstm")

    @property
    def _order(self) -> slice:
        return slice(None, None, -1 if self.reverse else 1)

    def _options(self, time: Any, rest: State) -> tuple[str, Tensor | None, Tensor | None]:
        projection = rest[self._parts] if rest[self._parts :] else None
        return self.kind, projection, None if self.active is None else self.active[time]

    def forward(self, *operands: Any) -> list[Tensor]:
        """Each part of the state after each step."""
        return self.run(*operands)[1:]

    def run(self, inputs: Tensor, weight: Tensor, bias: Any, *rest: Tensor) -> list[Tensor]:
        """The state's product at each step, then what `forward` gives."""
        inputs, state, found = contiguous(inputs), list(rest[: self._parts]), []
        for time in range(len(inputs))[self._order]:
            old, *state = _advanced(inputs[time], weight, bias, *self._options(time, rest), *state)
            found.append((old, *state))
        return [ops.stack(part[self._order]) for part in zip(*found, strict=True)]

    def backward(
        self, inputs: Tensor, weight: Tensor, bias: Any, *rest: Tensor, olds: Tensor | None = None
    ) -> list[Any]:
        """The operands' gradients. `rest` ends with the results of `forward`, then theirs.

        The state's products are computed again, unless they are given as `olds`.
        """
        parts, order = self._parts, self._order
        rest, after, given = rest[: -2 * parts], rest[-2 * parts : -parts], rest[-parts:]
        before = tuple(
            ops.concat([states[1:], start[None]] if self.reverse else [start[None], states[:-1]])
            for start, states in zip(rest, after, strict=False)
        )
        hidden = cast(before[0], weight.dtype)
        inputs = contiguous(inputs)
        olds = contiguous(linear(hidden, weight, bias)) if olds is None else olds
        # A small product is quicker if its right operand is stored along the depth. Storing
        # `weight.T` itself would make the forward products read that copy too.
        adjoint = contiguous(ops.conj(weight)[None].mT)[0]
        steps = zip(*map(_Unstack.apply, (inputs, olds, *before, *given)), strict=True)
        carried, found = [ops.zeros_like(x) for x in rest[:parts]], []
        for time, (new, old, *others) in list(enumerate(steps))[order][::-1]:
            options = self._options(time, rest)
            of_new, of_old, total, *carried = _retreated(
                new, old, adjoint, *options, *others, *carried
            )
            found.append((of_new, of_old, total))
        of_inputs, by_step, totals = (x[::-1][order] for x in zip(*found, strict=True))
        of_olds = ops.stack(by_step)
        of_weight = _rows(of_olds).T @ ops.conj(_rows(hidden))
        of_bias = None if bias is None else summed(of_olds, range(olds.ndim - 1), bias.shape)
        shares = [ops.stack(of_inputs), of_weight, of_bias, *carried]
        kind, projection, active = self._options(..., rest)
        if projection is not None:
            _, pull_back = vjp(
                lambda x: _step(inputs, olds, kind, x, active, before)[0], projection
            )
            shares += pull_back(ops.stack(totals))
        return shares


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _step(
    new: Tensor, old: Tensor, kind: str, projection: Any, active: Any, state: State
) -> list[Tensor]:
    after = list(step(kind, new, old, state))
    if projection is not None:
        after[0] = linear(after[0], projection)
    if active is None:
        return after
    return [ops.where(active, *pair) for pair in zip(after, state, strict=True)]


@composite
def _advanced(
    new: Tensor, weight: Tensor, bias: Any, kind: str, projection: Any, active: Any, *state: Tensor
) -> list[Tensor]:
    old = linear(state[0], weight, bias)
    return [old, *_step(new, old, kind, projection, active, state)]


@composite
def _retreated(
    new: Tensor,
    old: Tensor,
    adjoint: Tensor,
    kind: str,
    projection: Any,
    active: Any,
    *rest: Tensor,
) -> list[Tensor]:
    """The gradients of a step's two products, of its output, and of the state before it.

    `rest` is that state, then the gradients for the next state: from outside, and from later steps.
    """
    parts = len(rest) // 3
    totals = list(map(ops.add, rest[parts : 2 * parts], rest[2 * parts :]))

    def function(new: Tensor, old: Tensor, *state: Tensor) -> list[Tensor]:
        return _step(new, old, kind, projection, active, state)

    of_new, of_old, of_hidden, *others = vjp(function, new, old, *rest[:parts])[1](totals)
    return [of_new, of_old, totals[0], of_hidden + linear(of_old, adjoint), *others]


class _Tracked(Function):
    @staticmethod
    def forward(context: Any, sweep: Sweep, *operands: Tensor) -> State:
        olds, *states = sweep.run(*operands)
        context.sweep = sweep
        context.save_for_backward(olds, *operands, *states)
        return tuple(states)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        olds, *saved = context.saved_tensors
        olds = None if grad_enabled.get() else olds  # it has no history
        return None, *context.sweep.backward(*saved, *gradients, olds=olds)


class _Unstack(Function):
    """Splits a sequence into steps. Plain slices would each have a gradient of its whole size."""

    @staticmethod
    def forward(context: Any, sequence: Tensor) -> State:
        return tuple(step.copy() for step in sequence)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return ops.stack(gradients)
