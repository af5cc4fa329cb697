"""Gradients of matrix products and convolutions. Each family is closed under them."""

from __future__ import annotations

import functools

from lazyml.ir import views
from lazyml.ir.node import Node, Op
from lazyml.ir.views import Shape, View
from lazyml.ops.convolution import input_gradient, weight_gradient
from lazyml.ops.creation import cast
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.building import apply
from lazyml.tensor.gradients.table import Gradients, Step, rule
from lazyml.tensor.tensor import Tensor


@functools.lru_cache(maxsize=4096)
def _swap(shape: Shape) -> View:
    rank = len(shape)
    return views.permute(shape, (*range(rank - 2), rank - 1, rank - 2))


def _transposed(x: Tensor) -> Tensor:
    return view_of(x, _swap(x._node.shape))


def _is_transposed(node: Node) -> bool:
    """Whether the elements that are neighbours in memory lie along the last axis but one."""
    while node.op is Op.ELEMENTWISE and node.arg == "cast":
        node = node.inputs[0]
    if node.op is Op.VIEW and node.arg.kind == "broadcast":
        node = node.inputs[0]
    if node.op is not Op.VIEW or node.arg.kind != "permute" or len(node.shape) < 2:
        return False
    return bool(node.arg.parameters[-2] == len(node.shape) - 1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    shape = (*left._node.shape[:-1], right._node.shape[-1])
    return apply(Op.MATMUL, (left, right), shape, left._node.dtype)


@rule(Op.MATMUL)
def _matmul(gradient: Tensor, step: Step) -> Gradients:
    """Each gradient is computed in its operand's own layout, so that none is copied transposed."""
    left, right = step.input(0), step.input(1)
    gradient = cast(gradient, left._node.dtype)
    first = second = None
    if step.needs[0] and _is_transposed(left._node):
        first = _transposed(_product(right, _transposed(gradient)))
    elif step.needs[0]:
        first = _product(gradient, _transposed(right))
    if step.needs[1] and _is_transposed(right._node):
        second = _transposed(_product(_transposed(gradient), left))
    elif step.needs[1]:
        second = _product(_transposed(left), gradient)
    return first, second


def _convolve(image: Tensor, weight: Tensor, step: Step, like: Tensor) -> Tensor:
    return apply(Op.CONV, (image, weight), like.shape, like.dtype, step.arg)


@rule(Op.CONV)
def _conv(gradient: Tensor, step: Step) -> Gradients:
    image, weight = step.inputs()
    return (
        input_gradient(gradient, weight, step.arg, image.shape) if step.needs[0] else None,
        weight_gradient(image, gradient, step.arg, weight.shape) if step.needs[1] else None,
    )


@rule(Op.CONV_INPUT_GRAD)
def _conv_input_gradient(image: Tensor, step: Step) -> Gradients:
    result, weight = step.inputs()
    return (
        _convolve(image, weight, step, result) if step.needs[0] else None,
        weight_gradient(image, result, step.arg, weight.shape) if step.needs[1] else None,
    )


@rule(Op.CONV_WEIGHT_GRAD)
def _conv_weight_gradient(weight: Tensor, step: Step) -> Gradients:
    image, result = step.inputs()
    return (
        input_gradient(result, weight, step.arg, image.shape) if step.needs[0] else None,
        _convolve(image, weight, step, result) if step.needs[1] else None,
    )
