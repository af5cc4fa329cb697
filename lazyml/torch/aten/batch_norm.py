"""Batch norm, in the forms that eager code and `torch.compile` call.

It works on the image as it is, so that the scheduler can keep a convolution's channels last.
"""

from __future__ import annotations

from typing import Any

import torch

from lazyml import ops
from lazyml.nn.functional.batch_normalization import batch_moments, other_axes, training_gradients
from lazyml.nn.functional.normalization import fitted
from lazyml.ops.conversion import cast
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gradients import wanted
from lazyml.torch.aten.norms import affine, per_channel
from lazyml.torch.aten.promotion import require_float, wide, wide_floats
from lazyml.torch.table import lowered, lowers, spells

_aten = torch.ops.aten


def _stretched(statistic: Tensor | None, x: Tensor) -> Tensor:
    if statistic is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    return fitted(statistic, x, x.shape[1:2], x.ndim - 2)


def _observed(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """The batch's mean and variance, towards which the running ones are moved."""
    (mean, variance), channels = batch_moments(x), x.shape[1]
    count = x.size // channels
    unbiased = variance * (count / (count - 1) if count > 1 else float("nan"))
    for running, latest in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            before = fitted(running, mean, (channels,))
            running[...] = before * (1 - momentum) + latest.reshape(channels) * momentum
    return mean, variance


@lowers("batch_norm_update_stats", meta=False)
def update_statistics(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    require_float("batch_norm_update_stats", x.dtype)
    if not x.size:
        raise RuntimeError("input tensor must have at least one element")
    return tuple(statistic.flatten() for statistic in _observed(x, *rest))


def _normalised(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the mean and 1 over the deviation. Training writes to the running statistics."""
    x, channels = wide_floats("batch_norm", input), input.shape[1]
    if not training:
        mean, variance = _stretched(running_mean, x), _stretched(running_var, x)
    elif not x.size:
        return x, ops.zeros(channels), ops.zeros(channels)
    else:
        mean, variance = _observed(input, running_mean, running_var, momentum)
    inverse = ops.rsqrt(variance + eps)
    scale = affine(inverse, per_channel(weight, x))
    scale = ops.contiguous(scale) if training else scale
    output = affine(x - mean, scale, per_channel(bias, x))
    return output, mean.reshape(channels).copy(), inverse.reshape(channels)


@lowers("_native_batch_norm_legit_functional")
def functional(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
) -> Any:
    running = mean.copy(), variance.copy()
    return *_normalised(x, weight, bias, *running, *rest), *running


@lowers("_native_batch_norm_legit.no_stats")
def without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return _normalised(x, weight, bias, None, None, *options)


@lowers("_native_batch_norm_legit_no_training")
def in_evaluation(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    return _normalised(x, weight, bias, mean, variance, False, *rest)


_in_training = lowered(_aten._native_batch_norm_legit.default, _normalised)


@spells("native_batch_norm _native_batch_norm_legit")
def batch_norm(
    x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if mean is None:
        return _aten._native_batch_norm_legit.no_stats(x, weight, bias, training, *rest)
    if training:
        return _in_training(x, weight, bias, mean, variance, True, *rest)
    output, *_ = _aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)
    return output, mean.new_empty(0), mean.new_empty(0)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    inverse: Tensor | None,
    training: bool,
    eps: float,
    needs: Any,
) -> Any:
    x, channels = wide(input), input.shape[1]
    gain = _stretched(ops.ones(channels) if weight is None else weight, x)
    if training and x.size:
        saved = _stretched(mean, x), _stretched(inverse, x)
        of_x, of_gain, of_shift = training_gradients(gradient, input, gain, *saved, needs[0])
    elif training:
        of_x, of_gain, of_shift = x, ops.zeros(channels), ops.zeros(channels)
    else:
        gradient, inverse = cast(gradient, x.dtype), ops.rsqrt(_stretched(running_var, x) + eps)
        centred = x - _stretched(running_mean, x)
        of_x = gradient * (gain * inverse)
        of_gain = reduce(gradient * centred, "add", other_axes(x)) * inverse
        of_shift = reduce(gradient, "add", other_axes(x))
    return wanted((of_x, of_gain.reshape(channels), of_shift.reshape(channels)), needs)
