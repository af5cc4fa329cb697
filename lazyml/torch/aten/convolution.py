"""Convolutions.

When PyTorch traces, it takes their results on our device to be row-major, so they are. Operands
whose channels are last get such a result from a copy, which tracing sees and which costs no kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lazyml import ops
from lazyml.nn.functional import convolution as ours
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.defining import is_transformed, overrides
from lazyml.torch.aten.gradients import pulled_back, wanted
from lazyml.torch.lowering import Result
from lazyml.torch.private import Operator
from lazyml.torch.table import kernel, lowers, operators


def _convolve(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    rank = weight.ndim - 2
    if not transposed:
        return ours.convolution(rank, x, weight, bias, stride, padding, dilation, groups)
    return ours.transposed_convolution(
        rank, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


@lowers("convolution")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any, result: Result
) -> Tensor:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.dtype is not x.dtype:
            raise RuntimeError(
                f"Input type ({x.dtype}) and {name} type ({parameter.dtype}) should be the same"
            )
    if 0 in result.shape:
        return ops.zeros(result.shape, x.dtype)
    try:
        return _convolve(*options, x, weight, bias)  # type: ignore[call-arg]
    except ValueError as error:  # the meta kernel lets some shapes pass
        raise RuntimeError(str(error)) from None


@kernel("convolution_overrideable")
def convolution_overrideable(*arguments: Any) -> Any:
    return torch.convolution(*arguments)


@lowers("convolution_backward", meta=False)
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    *options, needs = rest
    operands = x, weight, ops.zeros(gradient.shape[1], gradient.dtype)
    if not gradient.size:
        return wanted(map(ops.zeros_like, operands), needs)
    return wanted(pulled_back(functools.partial(_convolve, *options), gradient, *operands), needs)


def _has_channels_last(x: torch.Tensor) -> bool:
    batch, channels, *spatial = x.stride()
    return 0 < channels < spatial[-1] and [batch, *spatial] == sorted([batch, *spatial])[::-1]


def _keeping_format(
    op: Operator, form: torch.memory_format, x: torch.Tensor, weight: torch.Tensor, *rest: Any
) -> Any:
    result = op.decompose(x, weight, *rest)
    is_asked = x.dim() == weight.dim() and (_has_channels_last(x) or _has_channels_last(weight))
    if is_asked and not is_transformed((result,)):
        return result.contiguous(memory_format=form)
    return result


for _rank, _form in ((2, torch.channels_last), (3, torch.channels_last_3d)):
    for _name in (f"conv{_rank}d", f"conv{_rank}d.padding", f"conv_transpose{_rank}d.input"):
        overrides(_name)(functools.partial(_keeping_format, next(operators(_name)), _form))
