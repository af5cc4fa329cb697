"""Operators on 8-bit integers. Products are summed exactly; the rest work on the real numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.onnx.graph import Node
from lazyml.onnx.operators import activation, convolution, quantization, recurrent
from lazyml.onnx.operators.microsoft.entry import microsoft
from lazyml.onnx.operators.quantization import dequantize, matmul_integer, saturated
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor

microsoft("QuantizeLinear")(quantization.quantize)
microsoft("DequantizeLinear")(dequantize)


@microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    factor = cast(a_scale, dtypes.float32) * b_scale
    factor = factor.reshape(()) if factor.size == 1 else factor
    product = cast(matmul_integer(a, b, a_zero, b_zero), dtypes.float32) * factor
    return cast(product if bias is None else product + bias, b_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def matmul_dynamic(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`a` is rounded to the 256 steps that span its values and zero."""
    wide = cast(a, dtypes.float32)
    low, high = (ops.minimum(wide.min(), 0), ops.maximum(wide.max(), 0))
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low / scale, 0, dtypes.uint8)
    codes = saturated(wide / scale, zero, dtypes.uint8)
    return matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@microsoft("DynamicQuantizeLSTM", refuses=recurrent.refuses_activations)
def lstm_dynamic(x: Tensor, *rest: Tensor, node: Node, **options: Any) -> tuple[Tensor, ...]:
    """`rest` has an LSTM's other inputs, and then a scale and a zero point for both weights."""
    input_weight, hidden_weight, *others = rest[:7]

    def linear(way: int, number: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        scale, zero = rest[7 + 2 * number :][:2]
        return matmul_dynamic(x, weight.mT, scale[way], zero[way], bias)

    weights = (input_weight.mT, hidden_weight.mT)
    return recurrent.recurrent(
        x, *weights, *others, **options, node=replace(node, op="LSTM"), _linear=linear
    )


@microsoft("QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    sums = matmul_integer(a.mT if trans_a else a, b.mT if trans_b else b, a_zero, b_zero)
    sums, factor = sums if bias is None else sums + bias, a_scale * b_scale * alpha
    if scale is None or zero is None:
        return sums * factor
    return saturated(sums * (factor / scale), zero, zero.dtype)


def _channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    axis = -1 if channels_last else 1
    return ops.moveaxis(function(ops.moveaxis(x, axis, 1)), 1, axis)


@microsoft("QLinearConv")
def convolve(x: Tensor, *rest: Tensor, channels_last: int = 0, **geometry: Any) -> Tensor:
    return _channels_first(
        lambda x: quantization.convolve_quantized(x, *rest, **geometry), x, channels_last
    )


@microsoft("NhwcMaxPool")
def pool(x: Tensor, *, node: Node, channels_last: int = 1, **geometry: Any) -> Tensor:
    plain = replace(node, op="MaxPool" if node.op.endswith("MaxPool") else "AveragePool")
    return _channels_first(
        lambda x: convolution.pool(x, **geometry, node=plain)[0], x, channels_last
    )


def _requantized(real: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    offset = 0 if zero is None else zero.reshape(())
    return saturated(real / scale.reshape(()), offset, like.dtype)


@microsoft("QLinearAdd", "QLinearMul")
def combine(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    node: Node,
) -> Tensor:
    function = ops.add if node.op.endswith("Add") else ops.multiply
    real = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _requantized(real, scale, zero, a)


@microsoft("QLinearWhere")
def where(condition: Tensor, *rest: Tensor) -> Tensor:
    real = ops.where(condition, dequantize(*rest[:3]), dequantize(*rest[3:6]))
    return _requantized(real, rest[6], rest[7], rest[0])


@microsoft("QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *rest: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*rest[at : at + 3]) for at in range(0, len(rest), 3)]
    return _requantized(ops.concat(parts, axis), scale, zero, zero)


def _global_average(x: Tensor, *, node: Node, channels_last: int = 0) -> Tensor:
    return _channels_first(lambda x: convolution.pool_globally(x, node=node), x, channels_last)


def _softmax(x: Tensor, *, node: Node, opset: int, axis: int = -1) -> Tensor:
    return activation.softmax(x, axis=axis, node=replace(node, op="Softmax", version=opset))


#: What each does to the real numbers that its one operand stands for.
_UNARY: dict[str, Callable[..., Tensor]] = {
    "QLinearAveragePool": functools.partial(pool, channels_last=0),
    "QLinearGlobalAveragePool": _global_average,
    "QLinearLeakyRelu": lambda x, node, alpha=0.01: F.leaky_relu(x, alpha),
    "QLinearSigmoid": lambda x, node: F.sigmoid(x),
    "QLinearSoftmax": _softmax,
}


@microsoft(*_UNARY)
def unary(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    node: Node,
    **options: Any,
) -> Tensor:
    function = _UNARY[node.op.rpartition(".")[2]]
    real = function(dequantize(x, x_scale, x_zero), node=node, **options)
    return _requantized(real, scale, zero, x)
