"""Normalisations. A backward pass starts from the statistics that its forward pass returned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazyml import ops
from lazyml.ir.views import Shape
from lazyml.nn.functional import normalization
from lazyml.nn.functional.group_normalization import group_gradients, group_statistics, normalised
from lazyml.nn.functional.moments import mean_along
from lazyml.nn.functional.normalization import fitted
from lazyml.ops.conversion import cast
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gradients import wanted
from lazyml.torch.aten.promotion import wide, wide_floats
from lazyml.torch.table import lowers


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _standardized(x: Tensor, axes: Shape, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and 1 over the standard deviation."""
    mean = mean_along(x, axes)
    centred = x - mean
    inverse = ops.rsqrt(mean_along(centred * centred, axes) + eps)
    return centred * inverse, mean, inverse


def _before_standardizing(gradient: Tensor, normal: Tensor, inverse: Tensor, axes: Shape) -> Tensor:
    along = normal * mean_along(gradient * normal, axes)
    return (gradient - mean_along(gradient, axes) - along) * inverse


def _split_axes(x: Tensor, shape: Sequence[int]) -> tuple[Shape, Shape]:
    """The axes before those of `shape`, and those."""
    first = x.ndim - len(shape)
    return tuple(range(first)), tuple(range(first, x.ndim))


def _total(x: Tensor, axes: Shape, like: Tensor | None) -> Tensor | None:
    """A parameter's gradient."""
    if like is None:
        return None
    return cast(reduce(x, "add", axes) if axes else x, like.dtype).reshape(like.shape)


@lowers("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    normal, mean, inverse = _standardized(
        wide_floats("layer_norm", x), _split_axes(x, shape)[1], eps
    )
    return affine(normal, weight, bias), mean, inverse


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs: Sequence[bool],
) -> Any:
    (rows, axes), gradient = _split_axes(x, shape), wide(gradient)
    normal = (wide(x) - mean) * inverse
    of_x = _before_standardizing(affine(gradient, weight), normal, inverse, axes)
    of_weight = _total(gradient * normal, rows, weight)
    return wanted((of_x, of_weight, _total(gradient, rows, bias)), needs)


@lowers("_fused_rms_norm")
def rms_norm(input: Tensor, shape: Shape, weight: Tensor | None, eps: float | None) -> Any:
    x = wide_floats("rms_norm", input)
    eps = float(x.dtype.finfo.eps) if eps is None else eps
    inverse = ops.rsqrt(mean_along(x * x, _split_axes(x, shape)[1]) + eps)
    return affine(x * inverse, weight), inverse


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: Shape, inverse: Tensor, weight: Tensor | None, needs: Any
) -> Any:
    (rows, axes), gradient = _split_axes(x, shape), wide(gradient)
    normal, scaled = wide(x) * inverse, affine(gradient, weight)
    of_x = (scaled - normal * mean_along(scaled * normal, axes)) * inverse
    return wanted((of_x, _total(gradient * normal, rows, weight)), needs)


def per_channel(value: Tensor | None, x: Tensor) -> Tensor | None:
    return None if value is None else fitted(value, x, x.shape[1:2], x.ndim - 2)


@lowers("native_group_norm")
def group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    (*_, groups, eps), x = rest, wide_floats("group_norm", input)
    mean, inverse = group_statistics(input, groups, eps)
    output = affine(normalised(x, mean, inverse, _gain(weight, x)), None, per_channel(bias, x))
    return output, mean.squeeze(2), inverse.squeeze(2)


@lowers("native_group_norm_backward", meta=False)
def group_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *rest: Any
) -> Any:
    statistics = (wide(statistic)[..., None] for statistic in (mean, inverse))
    of_x, *totals = group_gradients(gradient, x, _gain(weight, wide(x)), *statistics)
    dtype = (x if weight is None else weight).dtype
    return wanted((of_x, *(cast(total.flatten(), dtype) for total in totals)), rest[-1])


def _gain(weight: Tensor | None, x: Tensor) -> Tensor:
    return normalization.per_channel(weight, x, 1)


@lowers("_weight_norm_interface")
def weight_norm(direction: Tensor, length: Tensor, axis: int) -> Any:
    x = wide_floats("weight_norm", direction)
    norm = ops.sqrt(reduce(x * x, "add", tuple(at for at in range(x.ndim) if at != axis)))
    return x * (wide(length).reshape(norm.shape) / norm), norm


@lowers("_weight_norm_interface_backward", meta=False)
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norm: Tensor, axis: int
) -> Any:
    axes = tuple(at for at in range(direction.ndim) if at != axis)
    norm = norm.reshape([1 if at in axes else n for at, n in enumerate(direction.shape)])
    gradient, unit = wide(gradient), wide(direction) / norm
    along = reduce(gradient * unit, "add", axes)
    across = (gradient - unit * along) * (wide(length).reshape(norm.shape) / norm)
    return cast(across, direction.dtype), cast(along.reshape(length.shape), length.dtype)
