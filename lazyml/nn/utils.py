"""Gradient clipping. It reads nothing back, and fuses with the optimiser's update."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from lazyml import ops
from lazyml.ambient import no_grad
from lazyml.autograd.rules.stored import stored
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.tensor.aliasing import write
from lazyml.tensor.tensor import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    return [grad for tensor in tensors if (grad := tensor.grad) is not None and grad.size]


def _total_norm(values: list[Tensor], order: float) -> Tensor:
    values = [abs(value) if value.dtype.is_complex else value for value in values]
    if order == math.inf:
        parts = [abs(value).max() for value in values]
    else:
        parts = [(value * value if order == 2 else abs(value) ** order).sum() for value in values]
    parts = [part.to_device(parts[0].device) for part in parts]
    if order == math.inf:
        return functools.reduce(ops.maximum, parts)
    return functools.reduce(ops.add, parts) ** (1 / order)


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients, in place, so that their joint norm is at most `max_norm`.

    Returns the norm before clipping, as a tensor of shape (). `norm_type` is the order of the norm,
    and may be `math.inf`. Parameters with no gradient are skipped.

    `error_if_nonfinite` raises `RuntimeError` for a norm that is NaN or infinite. It has to read
    the norm, so a captured function does not replay.
    """
    order = float(norm_type)
    if not order > 0 or not max_norm >= 0:
        raise ValueError(f"cannot clip to max_norm={max_norm} with norm_type={norm_type}")
    grads = _gradients(parameters)
    if not grads:
        return ops.zeros(())
    values = [cast(stored(grad), dtypes.accumulator(grad.dtype)) for grad in grads]
    total = _total_norm(values, order)
    if error_if_nonfinite and not ops.isfinite(total):
        raise RuntimeError(f"the norm of the gradients is {total.item()}, so it cannot be clipped")
    factor = ops.minimum(max_norm / (total + 1e-6), 1)
    for grad, value in zip(grads, values, strict=True):
        write(grad, cast(value * cast(factor.to_device(grad.device), value.dtype), grad.dtype))
    return total


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit every element of the gradients to between `-clip_value` and `clip_value`, in place."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, and is {clip_value}")
    for grad in _gradients(parameters):
        write(grad, ops.minimum(ops.maximum(stored(grad), -clip_value), clip_value))
