"""The fused steps of optimisers, and the operators of `GradScaler`.

Each is a formula for one parameter. `lists.py` applies it to all of them at once.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from lazyml import ops
from lazyml.tensor.tensor import Tensor
from lazyml.torch.lists import Formula, apply_to_lists
from lazyml.torch.table import kernel, lowers


@functools.cache
def _scaled(step: Formula, writes_gradient: bool) -> Formula:
    """A step that first unscales the gradient, and changes nothing if any has overflowed."""

    def formula(
        weight: Tensor,
        gradient: Tensor,
        *state: Tensor,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        maximize: bool,
        weight_decay: Tensor | None,
        **settings: Any,
    ) -> list[Tensor | None]:
        unscaled = gradient if grad_scale is None else gradient / grad_scale
        direction = -unscaled if maximize else unscaled
        if weight_decay is not None:
            direction = direction + weight * weight_decay
        new_weight, *new_state = step(weight, direction, *state, **settings)
        new = [new_weight, unscaled if writes_gradient else None, *new_state]
        if found_inf is None:
            return new
        pairs = zip((weight, gradient, *state), new, strict=False)
        return [x if x is None else ops.where(found_inf == 1, old, x) for old, x in pairs]

    return formula


def _step(
    step: Formula,
    *lists: list[torch.Tensor],
    weight_decay: float,
    grad_scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
    **settings: Any,
) -> None:
    apply_to_lists(
        _scaled(step, grad_scale is not None),
        [lists[0], lists[1], *filter(None, lists[2:])],
        weight_decay=weight_decay or None,
        grad_scale=grad_scale,
        found_inf=found_inf,
        **settings,
    )


def _adam(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    *rest: Tensor,
    lr: Tensor,
    rate1: Tensor,
    rate2: Tensor,
    log_beta1: Tensor,
    log_beta2: Tensor,
    eps: Tensor,
    decoupled_decay: Tensor | None,
) -> list[Tensor]:
    *peak, count = rest
    mean = mean + (gradient - mean) * rate1
    square = square * (1 - rate2) + gradient * gradient * rate2
    peak = [ops.maximum(x, square) for x in peak]
    # 1 - beta ** count would lose half its digits in the first steps.
    bias1, bias2 = -ops.expm1(count * log_beta1), -ops.expm1(count * log_beta2)
    spread = ops.sqrt(peak[0] if peak else square) / ops.sqrt(bias2) + eps
    if decoupled_decay is not None:
        weight = weight - weight * (lr * decoupled_decay)
    return [weight - lr / bias1 * mean / spread, mean, square, *peak]


@kernel("_fused_adam_ _fused_adam_.tensor_lr")
def adam_(
    *lists: list[torch.Tensor],
    beta1: float,
    beta2: float,
    amsgrad: bool,
    decoupled_decay: float | None = None,
    **settings: Any,
) -> None:
    *state, peaks, counts = lists
    for number, beta in enumerate((beta1, beta2), 1):
        settings[f"rate{number}"] = 1 - beta
        settings[f"log_beta{number}"] = math.log(beta) if beta else -math.inf
    peaks = peaks if amsgrad else []
    _step(_adam, *state, peaks, counts, decoupled_decay=decoupled_decay, **settings)


@kernel("_fused_adamw_ _fused_adamw_.tensor_lr")
def adamw_(*lists: list[torch.Tensor], weight_decay: float, **settings: Any) -> None:
    adam_(*lists, weight_decay=0.0, decoupled_decay=weight_decay or None, **settings)


def _sgd(
    weight: Tensor,
    gradient: Tensor,
    velocity: Tensor | None = None,
    *,
    lr: Tensor,
    momentum: Tensor,
    dampening: Tensor,
    nesterov: bool,
    is_first_step: bool,
) -> list[Tensor]:
    if velocity is None:
        return [weight - lr * gradient]
    velocity = gradient if is_first_step else velocity * momentum + gradient * (1 - dampening)
    return [weight - lr * (gradient + velocity * momentum if nesterov else velocity), velocity]


def _adagrad(
    weight: Tensor,
    gradient: Tensor,
    total: Tensor,
    count: Tensor,
    *,
    lr: Tensor,
    lr_decay: Tensor,
    eps: Tensor,
) -> list[Tensor]:
    total = total + gradient * gradient
    return [weight - lr / (1 + (count - 1) * lr_decay) * gradient / (ops.sqrt(total) + eps), total]


kernel("_fused_sgd_ _fused_sgd_.tensor_lr")(functools.partial(_step, _sgd))
kernel("_fused_adagrad_ _fused_adagrad_.tensor_lr")(functools.partial(_step, _adagrad))


@lowers("_amp_foreach_non_finite_check_and_unscale_", meta=False)
def unscale_(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if gradients:
        finite = ops.all(ops.stack([ops.all(ops.isfinite(x)) for x in gradients]))
        found_inf[...] = ops.where(finite, found_inf, 1)
    for x in gradients:
        x[...] = (x * inverse_scale.reshape(())).astype(x.dtype)


@lowers("_amp_update_scale_", meta=False)
def update_scale_(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> None:
    overflowed, is_due = found_inf.reshape(()) != 0, (streak + 1 == interval).reshape(())
    grown = ops.where(is_due & ops.isfinite(scale * growth), scale * growth, scale)
    scale[...] = ops.where(overflowed, scale * backoff, grown)
    streak[...] = ops.where(overflowed | is_due, 0, streak + 1)
