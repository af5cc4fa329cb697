"""Convolution nodes, on channels-last images. `nn.functional` gives them PyTorch's interface."""

from __future__ import annotations

from lazyml.ir.node import Convolution, Op
from lazyml.ir.views import Shape
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def result_shape(image: Shape, weight: Shape, conv: Convolution) -> Shape:
    """Checks that an image (N, *spatial, C) and a weight (O, C / groups, *window) fit."""
    if len(image) != len(weight) or image[-1] != weight[1] * conv.groups or weight[0] % conv.groups:
        raise ValueError(
            f"a weight of shape {weight} in {conv.groups} group(s) does not fit an input with "
            f"{image[-1]} channels and spatial shape {image[1:-1]}"
        )
    spatial = tuple(
        (extent + sum(padding) - dilation * (size - 1) - 1) // stride + 1
        for extent, size, stride, padding, dilation in zip(
            image[1:-1], weight[2:], conv.stride, conv.padding, conv.dilation, strict=True
        )
    )
    if min(spatial) < 1:
        raise ValueError(f"a window of {weight[2:]} does not fit in the padded shape {image[1:-1]}")
    return (image[0], *spatial, weight[0])


def convolve(image: Tensor, weight: Tensor, conv: Convolution) -> Tensor:
    """Cross-correlate tensors of one dtype."""
    shape = result_shape(image.shape, weight.shape, conv)
    return apply(Op.CONV, (image, weight), shape, image.dtype, conv)


def input_gradient(gradient: Tensor, weight: Tensor, conv: Convolution, image: Shape) -> Tensor:
    """The gradient for an image of the given shape, which is also the transposed convolution."""
    return apply(Op.CONV_INPUT_GRAD, (gradient, weight), image, gradient.dtype, conv)


def weight_gradient(image: Tensor, gradient: Tensor, conv: Convolution, weight: Shape) -> Tensor:
    return apply(Op.CONV_WEIGHT_GRAD, (image, gradient), weight, image.dtype, conv)
