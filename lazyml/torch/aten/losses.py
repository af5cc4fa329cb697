"""Losses. Those that PyTorch writes well in other operators have no entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.functional.activation import relu
from lazyml.nn.functional.losses import Labels
from lazyml.nn.functional.losses import binary_cross_entropy as binary_losses
from lazyml.nn.functional.operands import fixed
from lazyml.ops.checks import required
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.indexing import checked, scatter, select_along
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gradients import pulled_back
from lazyml.torch.aten.promotion import wide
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
    x = wide(input)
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
    x, gradient = wide(input), wide(gradient)
    labels = _labels(x, target, weight, ignored)
    if reduction == MEAN:
        if input.dtype.itemsize == 2:  # the saved total is rounded, or has overflowed
            total = labels.weighted(cast(labels.counted, x.dtype)).sum()
        gradient = gradient / total
    gradient = gradient.reshape(labels.index.shape if reduction == NONE else ())
    shares = ops.where(labels.counted, labels.weighted(-gradient), fixed(0, x))
    return ops.where(iota(x.shape, labels.axis, x.device) == labels.index, shares, fixed(0, x))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@lowers("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    x, target = wide(x), target.reshape(x.shape)
    losses = binary_losses(x, target, weight, reduction="none")
    valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    problem = "all elements of binary_cross_entropy's input and target should be between 0 and 1"
    return _reduced(required(losses, valid, problem), reduction)


def _spread(gradient: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    """The prediction's gradient, from the slope of each element's loss."""
    gradient = wide(gradient)
    return slopes * (gradient / max(slopes.size, 1) if reduction == MEAN else gradient)


@lowers("huber_loss_backward")
def huber_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    return _spread(gradient, (wide(x) - target).clip(-delta, delta), reduction)


@lowers("smooth_l1_loss_backward")
def smooth_l1_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    errors = wide(x) - target
    return _spread(gradient, (errors / beta).clip(-1, 1) if beta else ops.sign(errors), reduction)


@lowers("multi_margin_loss")
def multi_margin_loss(
    input: Tensor, target: Tensor, power: float, margin: float, weight: Any, reduction: int
) -> Tensor:
    x = ops.atleast_2d(wide(input))
    labels = Labels(x, target.reshape(len(x)), weight, ignore_index=int(dtypes.int32.lowest))
    hinges = relu(margin - labels.pick(x) + x)
    hinges = ops.where(iota(x.shape, 1, x.device) == labels.index, 0, hinges)
    losses = labels.weighted(hinges if power == 1 else hinges * hinges).sum(1) / x.shape[1]
    return _reduced(losses.reshape(input.shape[:-1] if input.ndim > 1 else target.shape), reduction)


@lowers("multi_margin_loss_backward", meta=False)
def multi_margin_loss_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return _of_prediction(multi_margin_loss, gradient, x, *rest)


def _multilabel_losses(input: Tensor, counts: Tensor, reduction: int) -> Tensor:
    x = ops.atleast_2d(wide(input))
    hinges = relu(1 - x[:, :, None] + x[:, None]) * counts[:, :, None]
    losses = ops.where((counts > 0)[:, :, None] & (counts == 0)[:, None], hinges, 0).sum((1, 2))
    return _reduced(losses.reshape(input.shape[:-1]) / x.shape[1], reduction)


def _label_counts(target: Tensor) -> Tensor:
    """How often each row names each class, before its first negative entry."""
    target = ops.atleast_2d(target)
    named = ops.cumsum(target < 0, axis=1, dtype=dtypes.int32) == 0
    blank = ops.zeros(target.shape, dtypes.int32)
    labels = checked(ops.where(named, target, 0), target.shape[1])
    return scatter(blank, select_along(blank, labels, 1), cast(named, dtypes.int32), "add")


@lowers("multilabel_margin_loss_forward", meta=False)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    if x.ndim > 2 or 0 in x.shape[-1:] or ops.atleast_1d(x).shape != ops.atleast_1d(target).shape:
        raise RuntimeError(f"inconsistent target size: {target.shape} for input of size: {x.shape}")
    counts = _label_counts(target)
    loss = _multilabel_losses(x, counts, reduction)
    return cast(loss, x.dtype), cast(counts > 0, x.dtype).reshape(target.shape)


@lowers("multilabel_margin_loss_backward", meta=False)
def multilabel_margin_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    return _of_prediction(_multilabel_losses, gradient, x, _label_counts(target), reduction)


def _of_prediction(loss: Callable[..., Tensor], gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return pulled_back(lambda x: loss(x, *rest), gradient, x)[0]
