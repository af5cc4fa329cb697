"""Arithmetic and functions of each element."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor
from lazyml.torch.lowering import Result
from lazyml.torch.table import lowers


def _widened(x: Any, result: Result) -> Any:
    """PyTorch works on halves in float32, and rounds once."""
    wide = dtypes.float32 if result.dtype.is_float and result.dtype.bits < 32 else result.dtype
    return cast(x, wide) if isinstance(x, Tensor) else x


@lowers("add.Tensor")
def add(x: Any, y: Any, *, alpha: Any, result: Result) -> Tensor:
    x, y = _widened(x, result), _widened(y, result)
    return ops.add(x, y if alpha == 1 else y * alpha)


@lowers("mul.Tensor")
def mul(x: Any, y: Any, *, result: Result) -> Tensor:
    return ops.multiply(_widened(x, result), _widened(y, result))


@lowers("sum.dim_IntList")
def sum_(x: Tensor, axes: Any, keep: bool, *, dtype: Any, result: Result) -> Tensor:
    return ops.sum(cast(x, result.dtype), tuple(axes) if axes else None, keepdims=keep)
