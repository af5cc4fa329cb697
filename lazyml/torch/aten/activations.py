"""Activation functions, softmax, and their backward operators."""

from __future__ import annotations

import functools
import math
from typing import Any

from lazyml import ops
from lazyml.ir.dtypes import DType
from lazyml.nn import functional as F
from lazyml.nn.functional.operands import fixed
from lazyml.ops.conversion import cast
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gradients import pulled_back
from lazyml.torch.aten.indexing import require_mask
from lazyml.torch.aten.promotion import (
    as_operand,
    computes,
    computes_floats,
    in_dtype,
    require_float,
    selects,
    wide,
)
from lazyml.torch.aten.reductions import axes_of
from lazyml.torch.lowering import Result
from lazyml.torch.table import lowers

selects("relu")(F.relu)
computes_floats("leaky_relu")(F.leaky_relu)
computes_floats("hardsigmoid")(F.hardsigmoid)
computes_floats("hardswish")(F.hardswish)
computes_floats("gelu")(F.gelu)
computes_floats("glu")(F.glu)
computes_floats("mish")(F.mish)
computes_floats("softplus")(F.softplus)


def _except_where(is_flat: Tensor, x: Tensor) -> Tensor:
    return ops.where(is_flat, fixed(0, x), x)


# Functions that are made of straight lines


@selects("threshold")
def threshold(x: Tensor, border: Any, value: Any) -> Tensor:
    return ops.where(x <= border, value, x)


@selects("threshold_backward")
def threshold_backward(gradient: Tensor, x: Tensor, border: Any) -> Tensor:
    return _except_where(x <= border, gradient)


@selects("hardtanh_backward")
def hardtanh_backward(gradient: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    return _except_where((x <= low) | (x >= high), gradient)


@computes_floats("leaky_relu_backward")
def leaky_relu_backward(gradient: Tensor, x: Tensor, slope: Any, is_result: bool) -> Tensor:
    if is_result and slope < 0:
        raise RuntimeError("an in-place leaky_relu with a negative slope has no gradient")
    return ops.where(x > 0, gradient, gradient * slope)


@computes_floats("_prelu_kernel")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.where(x > 0, x, x * slope)


@lowers("_prelu_kernel_backward")
def prelu_backward(gradient: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    return ops.where(x > 0, gradient, gradient * slope), _except_where(x > 0, gradient * x)


@selects("hardshrink")
def hardshrink(x: Tensor, border: Any) -> Tensor:
    return _except_where(abs(x) <= border, x)


@computes_floats("softshrink")
def softshrink(x: Tensor, border: Any) -> Tensor:
    return x - ops.clip(x, -border, border)


@selects("hardshrink_backward softshrink_backward")
def shrink_backward(gradient: Tensor, x: Tensor, border: Any) -> Tensor:
    return _except_where(abs(x) <= border, gradient)


@computes_floats("hardsigmoid_backward")
def hardsigmoid_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return _except_where(~(abs(x) < 3), gradient / 6)


@computes_floats("hardswish_backward")
def hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return _except_where(x <= -3, ops.where(x < 3, gradient * (x / 3 + 0.5), gradient))


# Smooth functions


@computes("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return ops.reciprocal(1 + ops.exp(-x)) if x.dtype.is_complex else F.sigmoid(x)


@computes("sigmoid_backward")
def sigmoid_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * ops.conj((fixed(1, y) - y) * y)


@computes("tanh_backward")
def tanh_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * ops.conj(fixed(1, y) - y * y)


@computes("silu")
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


# The next two have no derivatives. Under `create_graph`, PyTorch calls other operators instead.


@computes("silu_backward")
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate, one = sigmoid(x), fixed(1, x)
    return gradient * gate * (one + x * (one - gate))


@computes_floats("mish_backward")
def mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return pulled_back(F.mish, *ops.broadcast_arrays(gradient, x))[0]


@computes_floats("gelu_backward")
def gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    gelu = functools.partial(F.gelu, approximate=approximate)
    return pulled_back(gelu, *ops.broadcast_arrays(gradient, x))[0]


@computes_floats("elu")
def elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


@computes_floats("elu_backward")
def elu_backward(
    gradient: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor
) -> Tensor:
    if is_result and alpha < 0:
        raise RuntimeError("an in-place elu with a negative alpha has no gradient")
    rise = x + alpha * scale if is_result else ops.exp(x * input_scale) * (alpha * scale)
    return gradient * ops.where(x <= 0, rise * input_scale, scale)


@computes_floats("softplus_backward")
def softplus_backward(gradient: Tensor, x: Tensor, beta: Any, border: Any) -> Tensor:
    return ops.where(x * beta > border, gradient, gradient * F.sigmoid(x * beta))


@lowers("log_sigmoid_forward")
def log_sigmoid(x: Tensor, *, result: list[Result]) -> tuple[Tensor, Tensor]:
    """The second result is scratch space of the CPU's kernel."""
    require_float("log_sigmoid", x.dtype)
    return F.logsigmoid(x), ops.zeros(result[1].shape, x.dtype)


@computes_floats("log_sigmoid_backward")
def log_sigmoid_backward(gradient: Tensor, x: Tensor, scratch: Tensor) -> Tensor:
    return gradient * F.sigmoid(-x)


@computes_floats("glu_backward")
def glu_backward(gradient: Tensor, x: Tensor, dim: int) -> Tensor:
    values, gates = ops.split(x, 2, dim)
    gates = F.sigmoid(gates)
    return ops.concat([gradient * gates, sigmoid_backward(gradient * values, gates)], dim)


@lowers("glu_jvp", meta=False)
def glu_tangent(y: Tensor, x: Tensor, tangent: Tensor, dim: int) -> Tensor:
    terms = glu_backward(ops.ones_like(wide(y)), wide(x), dim) * tangent
    return cast(ops.add(*ops.split(terms, 2, dim)), y.dtype)


@lowers("glu_backward_jvp", meta=False)
def glu_backward_tangent(
    of_x: Tensor, gradient: Tensor, x: Tensor, of_gradient: Tensor, tangent: Tensor, dim: int
) -> Tensor:
    """The Hessian is symmetric, so pulling a tangent back gives what pushing it forward would."""
    (bend,) = pulled_back(lambda x: glu_backward(gradient, x, dim), tangent, wide(x))
    return cast(bend + glu_backward(of_gradient, wide(x), dim), x.dtype)


# Softmax


@lowers("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool, *, result: Result) -> Tensor:
    require_float("softmax", x.dtype)
    return F.softmax(x, dim, result.dtype)


@lowers("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool, *, result: Result) -> Tensor:
    require_float("log_softmax", x.dtype)
    return F.log_softmax(x, dim, result.dtype)


@lowers("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: DType | None, *, result: Result) -> Tensor:
    """A row that is all masked gives zeros."""
    require_float("softmax", result.dtype)
    peak = reduce(as_operand(x, result.dtype), "maximum", axes_of(x, dim))
    return _except_where(peak == fixed(-math.inf, peak), F.softmax(in_dtype(x, result.dtype), dim))


@lowers("_masked_softmax", meta=False)
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None, mask_type: int | None) -> Tensor:
    """A mask of two axes beside attention's scores is (L, S) with type 0, and (N, S) with 1."""
    require_float("masked_softmax", x.dtype)
    require_mask(mask)
    shapes = {0: x.shape[2:], 1: x.shape[::3]} if (x.ndim, mask.ndim) == (4, 2) else {}
    if mask.shape != shapes.get(2 if mask_type is None else mask_type, x.shape):
        raise RuntimeError(f"a mask {mask.shape} of type {mask_type} does not fit {x.shape}")
    mask = mask[:, None, None] if shapes and mask_type == 1 else mask
    return F.softmax(ops.where(mask, fixed(-math.inf, x), x), -1 if dim is None else dim)


@lowers("_masked_softmax_backward", meta=False)
def masked_softmax_backward(gradient: Tensor, y: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    if mask.shape != y.shape:
        raise RuntimeError("the gradient of _masked_softmax needs a mask of the input's shape")
    gradient = softmax_backward(
        _except_where(mask, gradient), y, -1 if dim is None else dim, y.dtype
    )
    return cast(_except_where(mask, gradient), y.dtype)


@lowers("_softmax_backward_data")
def softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: DType) -> Tensor:
    gradient, y = wide(gradient), wide(y)
    return y * (gradient - reduce(gradient * y, "add", axes_of(y, dim)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: DType) -> Tensor:
    gradient, y = wide(gradient), wide(y)
    return gradient - ops.exp(y) * reduce(gradient, "add", axes_of(y, dim))
