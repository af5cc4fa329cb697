"""Reverse-mode differentiation, with PyTorch's names for what goes beyond `Tensor.backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazyml.ambient import enable_grad
from lazyml.ambient.modes import Mode
from lazyml.autograd.checking import GradcheckError, gradcheck
from lazyml.autograd.recomputing import asked_for
from lazyml.autograd.reverse import propagate, seed_for
from lazyml.ops.conversion import copy
from lazyml.ops.custom_gradients import Function
from lazyml.tensor.tensor import Tensor

__all__ = ["Function", "GradcheckError", "grad", "gradcheck"]


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of `outputs` for each of `inputs`, as a tuple. No `grad` attribute changes.

    `grad_outputs` has a gradient for each output, and may be left out for single numbers.
    `retain_graph` and `create_graph` are those of `Tensor.backward`. An input that no output
    depends on is an error, or with `allow_unused` gets None.
    """
    results, sources = ([x] if isinstance(x, Tensor) else list(x) for x in (outputs, inputs))
    if grad_outputs is None:
        grad_outputs = [None] * len(results)
    given = list(grad_outputs) if isinstance(grad_outputs, tuple | list) else [grad_outputs]
    if len(given) != len(results):
        raise ValueError(f"there are {len(given)} grad_outputs for {len(results)} outputs")
    for number, source in enumerate(sources):
        if not source.requires_grad:
            raise RuntimeError(f"input {number} does not require a gradient")
    targets: list[Any] = [source._history for source in sources]
    with enable_grad(), Mode(asked_for, targets):
        found = propagate(
            list(map(seed_for, results, given)),
            set(targets),
            retain_graph=create_graph if retain_graph is None else retain_graph,
            create_graph=create_graph,
        )
        for number, target in enumerate(targets):
            if target not in found and not allow_unused:
                raise RuntimeError(
                    f"no output depends on input {number}; allow_unused=True gives None for it"
                )
        finish = copy if create_graph else Tensor.detach
        return tuple(finish(found[target]) if target in found else None for target in targets)
