"""Products and activations that onnxruntime has fused. The scheduler fuses them again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazyml import ops
from lazyml.nn import functional as F
from lazyml.onnx.graph import Node
from lazyml.onnx.operators import activation as standard
from lazyml.onnx.operators.convolution import convolve
from lazyml.onnx.operators.microsoft.entry import microsoft
from lazyml.onnx.operators.products import gemm
from lazyml.tensor.tensor import Tensor

#: Each takes a tensor, and then the parameters that the node gives.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Clip": ops.clip,
    "Elu": F.elu,
    "HardSigmoid": lambda x, a=0.2, b=0.5: standard.hard_sigmoid(x, alpha=a, beta=b),
    "HardSwish": lambda x, *_: F.hardswish(x),
    "LeakyRelu": F.leaky_relu,
    "Relu": F.relu,
    "Sigmoid": F.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Tanh": ops.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: standard.thresholded_relu(x, alpha=alpha),
}


def _refuses(node: Node) -> str | None:
    name = node.attributes.get("activation", "")
    return None if name in _ACTIVATIONS else f"{node.op} with the activation {name}"


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@microsoft("Gelu", "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_biased(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_biased(x, bias), "tanh")


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return standard.swish(x, alpha=alpha)


@microsoft("BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = ops.split(x + bias, 2, -1)
    return values * F.gelu(gates)


@microsoft("BiasAdd")
def add_both(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@microsoft("FusedMatMul", "TransposeMatMul")
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def turned(x: Tensor, rows_first: int, transposed: int) -> Tensor:
        x = ops.moveaxis(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    return gemm(turned(a, trans_batch_a, trans_a), turned(b, trans_batch_b, trans_b), alpha=alpha)


@microsoft("FusedGemm", refuses=_refuses)
def gemm_activated(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    product = gemm(a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    given = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _ACTIVATIONS[activation](product, *given)


@microsoft("FusedConv", refuses=_refuses)
def convolve_activated(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    image = _biased(convolve(x, weight, bias, **geometry), skip)
    return _ACTIVATIONS[activation](image, *activation_params)


@microsoft("NhwcConv")
def convolve_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **geometry: Any
) -> Tensor:
    image = convolve(ops.moveaxis(x, -1, 1), ops.moveaxis(weight, -1, 1), bias, **geometry)
    return ops.moveaxis(image, 1, -1)
