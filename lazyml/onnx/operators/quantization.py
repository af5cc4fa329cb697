"""Operators on integers that stand for scaled real numbers."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.onnx.graph import dtype_of
from lazyml.onnx.operators.convolution import convolve
from lazyml.onnx.operators.table import operator
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, made to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    axis = as_axis(axis, x.ndim)
    if block_size:
        return ops.repeat(values, block_size, axis)[(*[slice(None)] * axis, slice(x.shape[axis]))]
    return values.reshape(-1, *[1] * (x.ndim - axis - 1))


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = cast(x, dtypes.int32)
    return wide if zero is None else wide - _spread(zero, x, axis, block_size)


def saturated(steps: Tensor, zero: Tensor | int, dtype: dtypes.DType) -> Tensor:
    whole = cast(ops.rint(steps), dtypes.float32) + zero
    return cast(whole.clip(dtype.lowest, dtype.highest), dtype)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else dtypes.uint8 if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype
    steps = cast(x, working) / cast(_spread(scale, x, axis, block_size), working)
    return saturated(steps, 0 if zero is None else _spread(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    result = _centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)
    return cast(result, dtype_of(output_dtype) if output_dtype else scale.dtype)


def _per_row(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 and values.size > 1 else values


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The right operand is usually a weight. Its zero comes off the sums, which spares a copy."""
    left = cast(cast(a, dtypes.int16) - (0 if a_zero is None else _per_row(a_zero)), dtypes.int32)
    product = left @ cast(b, dtypes.int32)
    if b_zero is None:
        return product
    zero = b_zero.reshape(()) if b_zero.size == 1 else b_zero
    return product - ops.sum(left, -1, dtype=dtypes.int32, keepdims=b.ndim > 1) * zero


@operator("QLinearMatMul")
def matmul_quantized(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    factor = cast(_per_row(a_scale), dtypes.float32) * b_scale / _per_row(scale)
    return saturated(matmul_integer(a, b, a_zero, b_zero) * factor, _per_row(zero), zero.dtype)


@operator("ConvInteger")
def convolve_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    return convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **geometry)


@operator("QLinearConv")
def convolve_quantized(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), bias, **geometry)
    return saturated(sums * _spread(x_scale * weight_scale / scale, sums, 1), zero, zero.dtype)
