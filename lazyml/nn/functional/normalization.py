"""Normalisations. Statistics are taken in float32, and `as_input` gives the result's dtype."""

from __future__ import annotations

from lazyml import ops
from lazyml.autograd.composite import composite
from lazyml.nn.functional.group_normalization import normalise_groups
from lazyml.nn.functional.moments import mean_along
from lazyml.nn.functional.operands import Sizes, as_input, beside, widened
from lazyml.ops.arguments import as_shape
from lazyml.ops.autocasting import in_full
from lazyml.ops.conversion import TensorLike, as_tensors, cast
from lazyml.ops.norms import vector_norm
from lazyml.tensor.tensor import Tensor


def _standardized(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    centred = x - mean_along(x, axes)
    return centred * ops.rsqrt(mean_along(centred * centred, axes) + eps)


def fitted(value: TensorLike, x: Tensor, shape: tuple[int, ...], trailing: int = 0) -> Tensor:
    """A weight, bias or statistic in the dtype of `x`, with `trailing` more axes of extent 1."""
    tensor = beside(value, x)
    if tensor.shape != shape:
        raise ValueError(
            f"an input of shape {x.shape} needs weights and statistics of shape {shape}, "
            f"not {tensor.shape}"
        )
    tensor = cast(tensor, x.dtype)
    return tensor.reshape(shape + (1,) * trailing) if trailing else tensor


def _affine(
    x: Tensor, weight: TensorLike, bias: TensorLike, shape: tuple[int, ...], trailing: int = 0
) -> Tensor:
    if weight is not None:
        x = x * fitted(weight, x, shape, trailing)
    return x if bias is None else x + fitted(bias, x, shape, trailing)


def _last_axes(x: Tensor, normalized_shape: Sizes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"an input of shape {x.shape} does not end in the shape {shape}")
    return shape, tuple(range(x.ndim - len(shape), x.ndim))


def layer_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give `input` mean 0 and variance 1 over its last axes, of shape `normalized_shape`.

    `eps` is added to the variance. The result is multiplied by `weight`, and `bias` is added; both
    have that shape too.
    """
    x = in_full(as_input(input, weight, bias))
    return _layer_norm(x, as_shape(normalized_shape), weight, bias, eps)


@composite
def _layer_norm(
    input: TensorLike, normalized_shape: Sizes, weight: TensorLike, bias: TensorLike, eps: float
) -> Tensor:
    x, dtype = widened(input)
    shape, axes = _last_axes(x, normalized_shape)
    return cast(_affine(_standardized(x, axes, eps), weight, bias, shape), dtype)


def rms_norm(
    input: TensorLike, normalized_shape: Sizes, weight: TensorLike = None, eps: float | None = None
) -> Tensor:
    """Divide `input` by its root mean square over the last axes, and multiply by `weight`.

    Those axes and the weight have the shape `normalized_shape`. `eps` is added to the mean square.
    It defaults to the machine epsilon of the dtype that is computed in, which is float32 for half
    precision.
    """
    return _rms_norm(in_full(as_input(input, weight)), as_shape(normalized_shape), weight, eps)


@composite
def _rms_norm(
    input: TensorLike, normalized_shape: Sizes, weight: TensorLike, eps: float | None
) -> Tensor:
    x, dtype = widened(input)
    shape, axes = _last_axes(x, normalized_shape)
    if eps is None:
        eps = float(x.dtype.finfo.eps)
    return cast(_affine(x * ops.rsqrt(mean_along(x * x, axes) + eps), weight, None, shape), dtype)


def channel_count(x: Tensor) -> int:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch axis and a channel axis, and is {x.shape}")
    return x.shape[1]


def per_channel(value: TensorLike, x: Tensor, default: int = 0) -> Tensor:
    """A weight, bias or statistic of shape (C,), to broadcast against `x`."""
    shape = (channel_count(x),)
    given = ops.full(shape, default, x.dtype, device=x.device) if value is None else value
    return fitted(given, x, shape, x.ndim - 2)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Split the channels of (N, C, ...) into groups, and normalise each within each sample.

    `eps` is added to the variance. `weight` and `bias`, of shape (C,), then scale and shift.
    """
    input = as_input(input, weight, bias)
    x, _ = widened(input)
    channels = channel_count(x)
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{channels} channels do not split into {num_groups} groups")
    return normalise_groups(input, num_groups, per_channel(weight, x, 1), per_channel(bias, x), eps)


def normalize(input: TensorLike, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Divide each vector along `dim` by its `p`-norm, or by `eps` if that is larger."""
    x, dtype = widened(in_full(input))
    norm = vector_norm(x, axis=dim, keepdims=True, ord=p)
    return cast(x / ops.clip(norm, eps), dtype)


def cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`, an axis that the result lacks.

    `x1` and `x2` broadcast. A norm below `eps` counts as `eps`, so a zero vector gives 0.
    """
    (first, dtype), (second, _) = (widened(in_full(x)) for x in as_tensors(x1, x2))
    shape = ops.arguments.broadcast_shapes(first.shape, second.shape)
    first, second = (normalize(ops.broadcast_to(x, shape), 2, dim, eps) for x in (first, second))
    return cast((first * second).sum(dim), dtype)
