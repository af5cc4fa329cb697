"""Group norm, from sums over each channel of each sample.

Those read an image in whichever layout it has. The channels of a group are only combined
afterwards, among a few numbers, and give factors with which one more pass multiplies and adds.
"""

from __future__ import annotations

import functools
import math

from lazyml import ops
from lazyml.ambient import grad_enabled
from lazyml.nn.functional.moments import mean_along, moments
from lazyml.nn.functional.operands import widened, with_operands
from lazyml.ops.autocasting import in_full
from lazyml.ops.conversion import cast
from lazyml.ops.reduction import reduce
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.tensor import Tensor


def normalise_groups(input: Tensor, groups: int, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    """`group_norm` for checked arguments. `gain` and `shift` broadcast against the input."""
    x, dtype = widened(in_full(input))
    if not x.size:
        return cast(x * gain + shift, dtype)
    mean, inverse = group_statistics(input._snapshot(), groups, eps)
    result = normalised(x._snapshot(), mean, inverse, gain._snapshot()) + shift._snapshot()
    rule = functools.partial(_gradients, mean, inverse, eps)
    return with_operands(cast(result, dtype), (input, gain, shift), rule)


def _in_groups(values: Tensor, groups: int) -> Tensor:
    """(N, C, 1, ...) as (N, groups, channels of a group)."""
    return values.reshape(len(values), groups, values.shape[1] // groups)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    """Repeat (N, groups, 1) for each channel of `x`, as (N, C, 1, ...)."""
    batch, groups, _ = values.shape
    repeated = ops.broadcast_to(values, (batch, groups, x.shape[1] // groups))
    return repeated.reshape(x.shape[:2] + (1,) * (x.ndim - 2))


def group_statistics(input: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """Each group's mean, and 1 over its standard deviation, as (N, groups, 1)."""
    means, variances = (_in_groups(x, groups) for x in moments(input, tuple(range(2, input.ndim))))
    mean = mean_along(means, (2,))
    apart = means - mean
    return mean, ops.rsqrt(mean_along(variances + apart * apart, (2,)) + eps)


def normalised(x: Tensor, mean: Tensor, inverse: Tensor, gain: Tensor) -> Tensor:
    """`x` with each group standardised, times `gain`."""
    centred = x - ops.contiguous(_by_channel(mean, x))
    return centred * ops.contiguous(_by_channel(inverse, x) * gain)


def _gradients(
    mean: Tensor, inverse: Tensor, eps: float, gradient: Tensor, forward: Forward
) -> Gradients:
    input, gain, _ = forward.inputs()
    if grad_enabled.get():  # a higher derivative passes through the statistics too
        mean, inverse = group_statistics(input, mean.shape[1], eps)
    return group_gradients(gradient, input, gain, mean, inverse)


def group_gradients(
    gradient: Tensor, input: Tensor, gain: Tensor, mean: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the input, the gain and the shift."""
    groups, axes = mean.shape[1], tuple(range(2, input.ndim))
    wide, spread = cast(gradient, mean.dtype), _by_channel(inverse, input)
    centred = cast(input, mean.dtype) - ops.contiguous(_by_channel(mean, input))
    of_shift, of_gain = reduce(wide, "add", axes), reduce(wide * centred, "add", axes) * spread

    def mean_in_group(sums: Tensor) -> Tensor:
        return mean_along(_in_groups(sums * gain, groups), (2,)) / math.prod(input.shape[2:])

    slope, level = mean_in_group(of_gain) * inverse * inverse, mean_in_group(of_shift) * inverse
    factors = (spread * gain, _by_channel(slope, input), _by_channel(level, input))
    scale, slope, level = map(ops.contiguous, factors)
    of_input = cast(wide * scale - (centred * slope + level), input.dtype)
    return of_input, of_gain.sum(0), of_shift.sum(0)
