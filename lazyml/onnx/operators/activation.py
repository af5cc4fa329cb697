"""Activations, and the softmax family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazyml import ops
from lazyml.nn import functional as F
from lazyml.nn.functional.operands import widened
from lazyml.onnx.graph import Node
from lazyml.onnx.operators.table import operator
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.reduction import reduce
from lazyml.tensor.tensor import Tensor


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return F.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return F.sigmoid(x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * F.sigmoid(x * alpha)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    chosen = ops.argmax(x, axis, keepdims=True)
    return cast(iota(x.shape, axis, x.device) == chosen, x.dtype)


def exact_log_softmax(x: Tensor, axis: int) -> Tensor:
    """The peak's 1 stays out of the sum, since ONNX wants log-probabilities near 0 to be exact."""
    wide, dtype = widened(x)
    shifted = wide - reduce(wide._snapshot(), "maximum", (axis,))
    is_peak = shifted == 0
    # At a peak this adds 0, and has the gradient of exp.
    rest = reduce(ops.where(is_peak, shifted, ops.exp(shifted)), "add", (axis,))
    other_peaks = reduce(cast(is_peak, wide.dtype), "add", (axis,)) - 1
    return cast(shifted - ops.log1p(rest + other_peaks), dtype)


def _along_rows(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, version: int
) -> Tensor:
    """Before opset 13, a row runs over all axes from `axis` on."""
    if version >= 13:
        return function(x, as_axis(-1 if axis is None else axis, x.ndim))
    axis = as_axis(1 if axis is None else axis, x.ndim)
    return function(x.flatten(axis), axis).reshape(x.shape)


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    functions: dict[str, Any] = {"Softmax": F.softmax, "LogSoftmax": exact_log_softmax}
    return _along_rows(functions.get(node.op, _hardmax), x, axis, node.version)
