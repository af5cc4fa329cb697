"""Normalisation layers."""

from __future__ import annotations

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike
from lazyml.ir.views import Shape
from lazyml.nn import functional as F
from lazyml.nn import init
from lazyml.nn.functional.operands import Sizes, as_input
from lazyml.nn.layers.linear import blank
from lazyml.nn.module import Module
from lazyml.nn.parameter import Parameter
from lazyml.ops.arguments import as_shape
from lazyml.ops.conversion import TensorLike
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.deferred import compute_with_next_step
from lazyml.tensor.tensor import Tensor


class _Norm(Module):
    def __init__(
        self,
        shape: Shape,
        eps: float | None,
        weight: bool,
        bias: bool,
        device: DeviceLike | None,
        dtype: DTypeLike | None,
    ) -> None:
        self.eps = eps
        self.weight = Parameter(ops.ones(shape, dtype, device=device)) if weight else None
        self.bias = blank(shape, device, dtype) if weight and bias else None

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros, where the layer has them."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """Gives each sample mean 0 and variance 1 over its last axes, of shape `normalized_shape`.

    `eps` is added to the variance. With `elementwise_affine`, the result is multiplied by a learnt
    `weight` of that shape, and a learnt `bias` is added unless `bias` is false.
    """

    _shown = ("normalized_shape", "eps", "elementwise_affine")
    eps: float

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalise an input of shape (..., *normalized_shape)."""
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides by the root mean square over the last axes, of shape `normalized_shape`.

    `eps` is added to the mean square; see `functional.rms_norm` for its default. With
    `elementwise_affine`, the result is multiplied by a learnt `weight`. There is no bias.
    """

    _shown = LayerNorm._shown

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, eps, elementwise_affine, False, device, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalise an input of shape (..., *normalized_shape)."""
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Splits the channels into `num_groups` groups, and normalises each within each sample.

    `eps` is added to the variance. With `affine`, each channel has a learnt `weight` and `bias`.
    """

    _shown = ("num_groups", "num_channels", "eps", "affine")
    eps: float

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not split into {num_groups} groups")
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine
        super().__init__((num_channels,), eps, affine, True, device, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalise an input of shape (N, num_channels, ...)."""
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(_Norm):
    """Batch norm for inputs whose number of axes is in `_ranks`."""

    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _ranks: tuple[int, ...]
    eps: float

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__((num_features,), eps, affine, True, device, dtype)
        self.num_features, self.momentum, self.affine = num_features, momentum, affine
        self.track_running_stats = track_running_stats
        statistics = {
            "running_mean": ops.zeros(num_features, dtype, device=device),
            "running_var": ops.ones(num_features, dtype, device=device),
            "num_batches_tracked": ops.zeros((), dtypes.int64, device=device),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Set `running_mean` to 0, `running_var` to 1 and `num_batches_tracked` to 0."""
        if self.running_mean is not None:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Reset the running statistics, the weight to ones and the bias to zeros."""
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: TensorLike) -> Tensor:
        """Normalise (N, num_features, ...). In training, also update the running statistics."""
        x = as_input(input, self.weight, self.running_mean)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} axes with "
                f"{self.num_features} channels on the second, and got the shape {x.shape}"
            )
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        tracking = self.training and self.track_running_stats and count is not None
        if self.training and not tracking:
            mean = variance = None
        momentum: float | Tensor = self.momentum or 0.0
        if tracking and self.momentum is None:
            momentum = 1 / (count + 1)
        training = self.training or mean is None
        result = F.batch_norm(
            x, mean, variance, self.weight, self.bias, training, momentum, self.eps
        )
        if tracking:
            compute_with_next_step(count)
            count += 1
        return result


class BatchNorm1d(_BatchNorm):
    """Like `BatchNorm2d`, for (N, num_features) or (N, num_features, L)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (N, num_features, H, W) over the batch and the image.

    Training uses the batch's own mean and variance, and moves the buffers `running_mean` and
    `running_var` towards them by the fraction `momentum`. With `momentum=None` those are the plain
    average of all batches. After `eval()` they are used instead, unless `track_running_stats` is
    false. With `affine`, each channel has a learnt `weight` and `bias`.
    """

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Like `BatchNorm2d`, for (N, num_features, D, H, W)."""

    _ranks = (5,)
