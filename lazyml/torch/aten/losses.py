"""Losses. Those that PyTorch writes well in other operators have no entry."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.nn.functional.losses import Labels
from lazyml.nn.functional.operands import fixed, widened
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers

#: ATen's numbers for reductions.
NONE, MEAN, SUM = range(3)


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Labels:
    if x.ndim == 1 and target.size == 1:
        target = target.reshape(())
    return Labels(x, target, weight, ignored)


@lowers("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Any:
    x = widened(input)[0]
    labels = _labels(x, target, weight, ignored)
    losses = labels.reduced(labels.weighted(-labels.pick(x)), "sum" if reduction else "none")
    if reduction == NONE and x.ndim > 1:
        return losses, ops.zeros(())
    total = labels.weighted(cast(labels.counted, x.dtype)).sum()
    return losses / total if reduction == MEAN else losses, total


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    gradient: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    """A comparison with each label, which whatever reads it can do in passing."""
    x, gradient = widened(input)[0], widened(gradient)[0]
    labels = _labels(x, target, weight, ignored)
    if reduction == MEAN:
        if input.dtype.itemsize == 2:  # the saved total is rounded, or has overflowed
            total = labels.weighted(cast(labels.counted, x.dtype)).sum()
        gradient = gradient / total
    gradient = gradient.reshape(labels.index.shape if reduction == NONE else ())
    shares = ops.where(labels.counted, labels.weighted(-gradient), fixed(0, x))
    return ops.where(iota(x.shape, labels.axis, x.device) == labels.index, shares, fixed(0, x))
