"""Convolutions with PyTorch's layouts, on the channels-last nodes of `ops/convolution.py`."""

from __future__ import annotations

from lazyml.ir.node import Convolution
from lazyml.ir.views import Shape
from lazyml.nn.functional.operands import (
    Sizes,
    batched,
    beside,
    channels_first,
    channels_last,
    per_axis,
    product_operands,
)
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.convolution import convolve, input_gradient
from lazyml.tensor.tensor import Tensor


def explicit_padding(
    padding: Sizes | str, window: Shape, stride: Shape, dilation: Shape
) -> tuple[tuple[int, int], ...]:
    """The padding before and after each spatial axis."""
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_axis("padding", padding, len(window), lowest=0))
    if padding not in ("same", "valid"):
        raise ValueError(f"padding is 'same', 'valid' or integers, not {padding!r}")
    if padding == "valid":
        return ((0, 0),) * len(window)
    if max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
    totals = (gap * (size - 1) for gap, size in zip(dilation, window, strict=True))
    return tuple((total // 2, total - total // 2) for total in totals)


def _operands(input: TensorLike, weight: TensorLike, rank: int, groups: int) -> tuple[Tensor, ...]:
    x, weight = product_operands(input, weight)
    if weight.ndim != rank + 2 or groups < 1 or weight.shape[0] % groups:
        raise ValueError(
            f"shape {weight.shape} is no weight for {rank} spatial axes and {groups} group(s)"
        )
    return x, weight


def _finish(image: Tensor, bias: TensorLike, x: Tensor) -> Tensor:
    """Add the bias, and give the result the axes of the input `x`."""
    if bias is not None:
        bias = beside(bias, x)
        if bias.shape != image.shape[-1:]:
            raise ValueError(
                f"a bias of shape {bias.shape} does not fit {image.shape[-1]} channels"
            )
        image = image + cast(bias, image.dtype)
    result = channels_first(image)
    return result if result.ndim == x.ndim else result[0]


def convolution(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, weight = _operands(input, weight, rank, groups)
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    margins = explicit_padding(padding, weight.shape[2:], stride, dilation)
    how = Convolution(stride, margins, dilation, groups)
    return _finish(convolve(channels_last(batched(x, rank)), weight, how), bias, x)


def transposed_convolution(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    x, weight = _operands(input, weight, rank, groups)
    image = channels_last(batched(x, rank))
    if image.shape[-1] != weight.shape[0]:
        raise ValueError(f"a weight of shape {weight.shape} does not fit the input {x.shape}")
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    margins = per_axis("padding", padding, rank, lowest=0)
    extra = per_axis("output_padding", output_padding, rank, lowest=0)
    spatial, pairs = [], []
    for n, size, step, gap, margin, more in zip(
        image.shape[1:-1], weight.shape[2:], stride, dilation, margins, extra, strict=True
    ):
        if more >= max(step, gap):
            raise ValueError(f"output_padding {extra} must be below the stride or the dilation")
        spatial.append((n - 1) * step - 2 * margin + gap * (size - 1) + more + 1)
        # The extra outputs take the place of padding, so the forward convolution fits exactly.
        pairs.append((margin, margin - more))
    if min(spatial) < 1:
        raise ValueError(f"padding {margins} leaves nothing of an input of shape {x.shape}")
    shape = (len(image), *spatial, weight.shape[1] * groups)
    how = Convolution(stride, tuple(pairs), dilation, groups)
    return _finish(input_gradient(image, weight, how, shape), bias, x)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Like `conv2d`, for an input (N, C, L) and a weight (out, C / groups, kL)."""
    return convolution(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide a weight (out, C / groups, kH, kW) over images (N, C, H, W), without flipping it.

    The result is (N, out, H', W'), plus `bias` (out,). The axis N may be left out. Sizes are one
    integer, or one for each spatial axis. `padding` adds zeros at both ends; it may also be "valid"
    for none, or at a stride of 1 "same" to keep the input's size. `dilation` is the step within a
    window, and `groups` splits the channels into sets that do not mix.

        >>> F.conv2d(lm.ones((1, 3, 8, 8)), lm.ones((4, 3, 3, 3)), padding="same").shape
        (1, 4, 8, 8)
    """
    return convolution(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Like `conv2d`, for an input (N, C, D, H, W) and a weight (out, C / groups, kD, kH, kW)."""
    return convolution(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Like `conv_transpose2d`, for an input (N, C, L) and a weight (C, out / groups, kL)."""
    return transposed_convolution(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, for images (N, C, H, W) and a weight (C, out / groups, kH, kW).

    The result is (N, out, H', W'), and the axis N may be left out. With a window of `k`, an axis of
    size `n` gets this size:

        (n - 1) * stride - 2 * padding + dilation * (k - 1) + output_padding + 1
    """
    return transposed_convolution(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Like `conv_transpose2d`, for (N, C, D, H, W) and a weight (C, out / groups, kD, kH, kW)."""
    return transposed_convolution(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )
