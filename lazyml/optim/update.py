"""Applies an update rule to many parameters. A batch of them enters the graph as one composite."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lazyml.autograd.composite import composite
from lazyml.autograd.rules.stored import before_widening, is_stored
from lazyml.ir.dtypes import DType
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import cast
from lazyml.ops.elementwise import where
from lazyml.ops.movement import contiguous
from lazyml.optim.state import State
from lazyml.tensor.aliasing import holder, write_all
from lazyml.tensor.tensor import Tensor

#: From a parameter, its gradient and its state to the new parameter. It puts new state in the dict.
Update = Callable[[Tensor, Tensor, dict[str, Tensor]], Tensor]

#: Opening a composite takes time that grows with the square of its results.
_BATCH = 16


class Rule(NamedTuple):
    make: Callable[[Collection[str], Mapping[str, Tensor]], Update]
    switches: frozenset[str]
    #: The state that each parameter has in its own shape.
    names: tuple[str, ...]
    #: The dtype of the arithmetic, and of the state.
    dtype: DType


def update_all(
    rule: Rule, params: list[Tensor], state: State, shared: dict[str, Tensor], skip: Tensor | None
) -> list[Tensor]:
    """Write the new values, and return the tensors that have to be computed."""
    changed = []
    for batch in _batches(params):
        targets, grads, loose = [], [], []
        for param in batch:
            grad = param.grad
            assert grad is not None
            grad = before_widening(grad)
            targets.append(param)
            targets += map(state[param].__getitem__, rule.names)
            grads.append(grad)
            loose.append(not is_stored(grad))
            if loose[-1]:
                changed.append(grad)
        layout = (rule, tuple(shared), tuple(loose))
        results = _updated(targets[0], layout, skip, *targets[1:], *grads, *shared.values())
        write_all(targets, results)
        changed += targets
    return changed


def _batches(params: list[Tensor]) -> Iterator[Iterable[Tensor]]:
    """Parameters that share storage go in different batches, so that each sees the other's step."""
    batch: dict[Tensor, Tensor] = {}
    for param in params:
        storage = holder(param) if param._alias else param
        if storage in batch or len(batch) == _BATCH:
            yield batch.values()
            batch = {}
        batch[storage] = param
    if batch:
        yield batch.values()


def _real(x: Tensor) -> Tensor:
    """The two parts of a complex parameter are two parameters, as in PyTorch."""
    return as_pairs(x) if x.dtype.is_complex else x


@composite
def _updated(
    first: Tensor, layout: tuple[Any, ...], skip: Tensor | None, *others: Tensor
) -> list[Tensor]:
    """The tensors are each parameter followed by its state, the gradients, and the shared ones."""
    rule, keys, loose = layout
    tensors = iter((first, *others))
    rows = [[next(tensors) for _ in range(1 + len(rule.names))] for _ in loose]
    grads = [contiguous(next(tensors)) if is_loose else next(tensors) for is_loose in loose]
    shared = {key: cast(value, rule.dtype) for key, value in zip(keys, tensors, strict=True)}
    update, results = rule.make(rule.switches, shared), []
    for (param, *kept), grad in zip(rows, grads, strict=True):
        state = dict(zip(rule.names, map(_real, kept), strict=True))
        moved = update(cast(_real(param), rule.dtype), cast(_real(grad), rule.dtype), state)
        for old, new in zip((param, *kept), (moved, *state.values()), strict=True):
            new = from_pairs(new) if old.dtype.is_complex else cast(new, old.dtype)
            results.append(new if skip is None else where(skip, old, new))
    return results
