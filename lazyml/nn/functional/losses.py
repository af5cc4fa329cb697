"""Losses, in their prediction's dtype.

Half precision gives a float32 loss, so that scaling it cannot overflow.
"""

from __future__ import annotations

from collections.abc import Callable

from lazyml import ops
from lazyml.autograd.composite import composite
from lazyml.nn.functional.activation import log_softmax, logsigmoid
from lazyml.nn.functional.operands import fixed, widened
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, cast, common_device
from lazyml.ops.elementwise import elementwise
from lazyml.ops.indexing import checked, gather, select, select_along
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"the reduction is 'none', 'mean' or 'sum', not {reduction!r}")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _like(value: TensorLike, x: Tensor) -> Tensor:
    return ops.asarray(value, x.dtype, device=None if isinstance(value, Tensor) else x.device)


def _scores(input: TensorLike, target: TensorLike) -> Tensor:
    return widened(as_tensor(input, common_device(input, target)))[0]


def _pair(input: TensorLike, target: TensorLike) -> tuple[Tensor, Tensor]:
    """Shapes must be equal: (N, 1) against (N,) would broadcast, and train on nonsense."""
    x = _scores(input, target)
    wanted = _like(target, x)
    if wanted.shape != x.shape:
        raise ValueError(
            f"the input has shape {x.shape} and the target {wanted.shape}; reshape or broadcast one"
        )
    return x, wanted


def _class_axis(x: Tensor) -> int:
    if not x.ndim:
        raise ValueError("the input needs an axis of classes, and is a single number")
    return min(x.ndim - 1, 1)


def _class_weights(weight: TensorLike, x: Tensor) -> Tensor:
    """One weight for each class, in a shape that broadcasts against `x`."""
    axis, weights = _class_axis(x), _like(weight, x)
    if weights.shape != (x.shape[axis],):
        raise ValueError(f"weights of shape {weights.shape} do not fit {x.shape[axis]} classes")
    return weights.reshape((-1,) + (1,) * (x.ndim - axis - 1))


class Labels:
    """Class indices for scores `x`. Their tensors keep the class axis, with extent 1."""

    def __init__(self, x: Tensor, target: Tensor, weight: TensorLike, ignore_index: int) -> None:
        self.axis = axis = _class_axis(x)
        self.shape = x.shape[:axis] + x.shape[axis + 1 :]
        if not target.dtype.is_integer:
            raise TypeError(f"class indices must be integers, and these are {target.dtype}")
        if target.shape != self.shape:
            raise ValueError(
                f"an input of shape {x.shape} needs class indices of shape {self.shape}, "
                f"not {target.shape}"
            )
        target = target.unsqueeze(axis)
        self.counted = target != ignore_index
        self.index = checked(ops.where(self.counted, target, 0), x.shape[axis], wrap=False)
        self.weights = None
        if weight is not None:
            table = _class_weights(weight, x).ravel()
            self.weights = gather(table, select(table, {0: self.index}, 0))

    def pick(self, x: Tensor) -> Tensor:
        """Each row's value at its label."""
        return gather(x, select_along(x, self.index, self.axis))

    def weighted(self, losses: Tensor) -> Tensor:
        return losses if self.weights is None else losses * self.weights

    def reduced(self, losses: Tensor, reduction: str) -> Tensor:
        losses = ops.where(self.counted, losses, fixed(0, losses))
        if reduction == "mean":
            return losses.sum() / self.weighted(cast(self.counted, losses.dtype)).sum()
        return _reduced(losses.reshape(self.shape), reduction)


def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probabilities `input` (N, C, ...) at the class indices `target` (N, ...).

    The other arguments are as in `cross_entropy`.
    """
    x = _scores(input, target)
    labels = Labels(x, as_tensor(target, x.device), weight, ignore_index)
    return labels.reduced(labels.weighted(-labels.pick(x)), reduction)


def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The classification loss for logits (N, C, ...), or (C,) for one sample.

    `target` is class indices (N, ...), or probabilities of the logits' shape. `weight` has a factor
    for each class, and indices equal to `ignore_index` do not count. `label_smoothing` is the share
    of each target that is spread evenly over all classes.

    `reduction` is "none" for a loss of shape (N, ...), "sum" or "mean". With indices, the mean
    divides by the total weight of the targets that count. Half precision gives a float32 loss.

        >>> round(F.cross_entropy(lm.zeros((3, 2)), lm.asarray([0, 1, 1])).item(), 3)
        0.693
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is between 0 and 1, not {label_smoothing}")
    x = _scores(input, target)
    target = target if isinstance(target, Tensor) else as_tensors(x, target)[1]
    weight = None if weight is None else _like(weight, x)
    return _cross_entropy(x, target, weight, ignore_index, reduction, label_smoothing)


@composite
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    axis = _class_axis(x)
    uniform = label_smoothing / max(x.shape[axis], 1)
    if target.shape == x.shape and target.dtype.is_float:
        if ignore_index >= 0:
            raise ValueError("ignore_index needs class indices, and the target is probabilities")
        shares = cast(target, x.dtype)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + uniform
        if weight is not None:
            shares = shares * _class_weights(weight, x)
        return _reduced(-(log_softmax(x, axis) * shares).sum(axis), reduction)

    labels = Labels(x, target, weight, ignore_index)
    axes = (axis,)
    peak = reduce(x._snapshot(), "maximum", axes)  # it cancels, and so needs no gradient
    shifted = x - peak
    # The subtraction has already rounded, so a more exact exponential would gain nothing.
    log_total = ops.log(reduce(elementwise("rough_exp", shifted), "add", axes))
    losses = labels.weighted(log_total - (labels.pick(x) - peak))
    if label_smoothing:
        others = log_total - shifted
        if weight is not None:
            others = others * _class_weights(weight, x)
        losses = losses * (1 - label_smoothing) + reduce(others, "add", axes) * uniform
    return labels.reduced(losses, reduction)


def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared difference of `input` and `target`, which must have the same shape.

    `reduction` is "mean", "sum" or "none". Unequal shapes raise, where PyTorch broadcasts them.
    """
    return _reduced(ops.square(ops.subtract(*_pair(input, target))), reduction)


def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The absolute difference of `input` and `target`. Shapes and `reduction` are `mse_loss`'s."""
    return _reduced(ops.abs(ops.subtract(*_pair(input, target))), reduction)


def huber_loss(
    input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to an error of `delta`, and linear with slope `delta` beyond.

    Shapes and `reduction` are as in `mse_loss`.
    """
    if delta <= 0:
        raise ValueError(f"delta must be positive, and is {delta}")
    error = ops.subtract(*_pair(input, target))
    near = ops.clip(error, -delta, delta)
    return _reduced(near * (error - near * 0.5), reduction)


def smooth_l1_loss(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` with `delta=beta`, divided by `beta`. With `beta=0` it is `l1_loss`."""
    if beta < 0:
        raise ValueError(f"beta must not be negative, and is {beta}")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction, beta) / beta


def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike = None,
) -> Tensor:
    """`binary_cross_entropy` of the sigmoid of `input`, computed without overflow.

    `pos_weight` multiplies the loss of positive targets. It broadcasts against the input, so a
    vector has a factor for each place on the last axis.
    """
    x, wanted = _pair(input, target)
    surprise = -logsigmoid(x)
    if pos_weight is not None:
        surprise = surprise * ((_like(pos_weight, x) - 1) * wanted + 1)
    return _reduced(_scaled((1 - wanted) * x + surprise, weight, x), reduction)


def _scaled(losses: Tensor, weight: TensorLike, x: Tensor) -> Tensor:
    losses = losses if weight is None else losses * _like(weight, x)
    if losses.shape != x.shape:
        raise ValueError(f"the weights broadcast an input of shape {x.shape} to {losses.shape}")
    return losses


def binary_cross_entropy(
    input: TensorLike, target: TensorLike, weight: TensorLike = None, *, reduction: str = "mean"
) -> Tensor:
    """`-(target * log(input) + (1 - target) * log(1 - input))`, for probabilities of one shape.

    `weight` multiplies each element's loss, and `reduction` is "mean", "sum" or "none". The
    logarithms stop at -100. An input below 0 or above 1 gives NaN, where PyTorch raises.
    """
    x, wanted = _pair(input, target)

    def log(at_limit: Tensor, value: Tensor, logarithm: Callable[[Tensor], Tensor]) -> Tensor:
        # At the limit the gradient is PyTorch's 1e12, and not infinite or zero.
        steep = (value - value._snapshot()) * 1e12 - 100
        return ops.where(at_limit, steep, ops.clip(logarithm(ops.where(at_limit, 1, value)), -100))

    losses = (wanted - 1) * log(x == 1, -x, ops.log1p) - wanted * log(x == 0, x, ops.log)
    return _reduced(_scaled(losses, weight, x), reduction)


def kl_div(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The Kullback-Leibler divergence `target * (log(target) - input)`.

    `input` is log-probabilities, and so is `target` if `log_target`. `reduction` is "none", "sum",
    "mean" over all elements, or "batchmean", which gives the divergence per sample.
    """
    x, wanted = _pair(input, target)
    if log_target:
        losses = ops.exp(wanted) * (wanted - x)
    else:
        losses = wanted * (ops.log(ops.where(wanted == 0, 1, wanted)) - x)
    if reduction == "batchmean":
        return losses.sum() / (len(x) if x.ndim else 1)
    return _reduced(losses, reduction)
