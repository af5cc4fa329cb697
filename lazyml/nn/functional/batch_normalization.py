"""Batch norm. In training its time goes on passes over the activations, so it makes few.

The statistics take one pass in half precision, and the gradient's two sums take one. Factors per
channel are stored, so that the passes that follow only multiply and add.
"""

from __future__ import annotations

import functools
import math

from lazyml import ops
from lazyml.ambient import grad_enabled
from lazyml.nn.functional.moments import moments
from lazyml.nn.functional.normalization import fitted, per_channel
from lazyml.nn.functional.operands import as_input, widened, with_operands
from lazyml.nn.parameter import overwrite
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.reduction import reduce
from lazyml.tensor.deferred import compute_with_next_step
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.tensor import Tensor


def batch_norm(
    input: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike = None,
    bias: TensorLike = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of (N, C, ...), then multiply by `weight` and add `bias`.

    With `training`, it uses the batch's mean and variance, and moves `running_mean` and
    `running_var`, if given, towards them in place by the fraction `momentum`. Otherwise it uses the
    running statistics. They, the weight and the bias have the shape (C,).
    """
    input = as_input(input, weight, bias, running_mean)
    x, dtype = widened(input)
    gain, shift = per_channel(weight, x, 1), per_channel(bias, x)
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("batch_norm needs running_mean and running_var unless it is training")
        scale = ops.rsqrt(per_channel(running_var, x) + eps) * gain
        return cast((x - per_channel(running_mean, x)) * scale + shift, dtype)

    count = len(x) * math.prod(x.shape[2:])
    if not count:  # there are no statistics, so the running ones stay
        return cast(x * gain + shift, dtype)
    if count == 1:
        raise ValueError(f"training needs more than one value a channel, and got {x.shape}")
    mean, variance = batch_moments(input._snapshot())
    shape = x.shape[1:2]
    for running, latest in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if running is not None:
            before = fitted(running, x, shape)
            compute_with_next_step(running)
            overwrite(running, before + (latest.reshape(shape) - before) * momentum)
    scale = ops.contiguous(ops.rsqrt(variance + eps) * gain._snapshot())
    result = cast((x._snapshot() - mean) * scale + shift._snapshot(), dtype)
    rule = functools.partial(_gradients, mean, variance, eps)
    return with_operands(result, (input, gain, shift), rule)


def other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def batch_moments(input: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean, which is stored, and its biased variance."""
    mean, variance = moments(input, other_axes(input))
    return ops.contiguous(mean), variance


def _gradients(
    mean: Tensor, variance: Tensor, eps: float, gradient: Tensor, forward: Forward
) -> Gradients:
    input, gain, _ = forward.inputs()
    if grad_enabled.get():  # a higher derivative passes through the statistics too
        mean, variance = batch_moments(input)
    inverse = ops.rsqrt(variance + eps)
    return training_gradients(gradient, input, gain, mean, inverse, bool(forward.needs[0]))


def training_gradients(
    gradient: Tensor, input: Tensor, gain: Tensor, mean: Tensor, inverse: Tensor, for_input: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Those of the input, the gain and the shift. `inverse` is 1 over the standard deviation."""
    axes, count = other_axes(input), input.size // max(mean.size, 1)
    wide, centred = cast(gradient, mean.dtype), cast(input, mean.dtype) - mean
    of_shift = reduce(wide, "add", axes)
    of_gain = reduce(wide * centred, "add", axes) * inverse
    of_input = None
    if for_input:
        scale = gain * inverse
        factors = (scale, of_gain * inverse * scale / count, of_shift * scale / count)
        scale, slope, level = map(ops.contiguous, factors)
        of_input = cast(wide * scale - (centred * slope + level), input.dtype)
    return of_input, of_gain.reshape(gain.shape), of_shift.reshape(gain.shape)
