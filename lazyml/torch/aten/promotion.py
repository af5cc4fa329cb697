"""PyTorch's type promotion, and the dtypes in which entries do their work.

The meta kernel gives the dtype of the result, and so has already ranked tensors with axes, tensors
without, and Python numbers. The decorator of an elementwise entry only says in which dtype the
work is done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.conversion import cast, expand
from lazyml.tensor.building import scalar
from lazyml.tensor.tensor import Tensor
from lazyml.torch.dtypes import ours, theirs
from lazyml.torch.lowering import Result
from lazyml.torch.storages import converted
from lazyml.torch.table import lowers

F = TypeVar("F", bound=Callable[..., Any])


def in_dtype(x: Any, dtype: DType) -> Any:
    """A tensor or a number, converted as C would. A number stays one, and is not rounded."""
    if isinstance(x, Tensor):
        return converted(x, theirs(dtype))
    if type(x) not in (int, float) or dtype.is_inexact:
        return x
    if dtype is dtypes.bool:
        return bool(x)
    return (int(x) - dtype.lowest) % (1 << dtype.bits) + dtype.lowest


def wide(x: Tensor) -> Tensor:
    """`x` in the dtype of the work on it: float32 for the halves."""
    return cast(x, dtypes.accumulator(x.dtype))


def wide_floats(name: str, x: Tensor) -> Tensor:
    require_float(name, x.dtype)
    return wide(x)


def as_operand(x: Any, dtype: DType) -> Any:
    """An operand of a result in `dtype`, made `wide`. One without axes is not rounded first."""
    if isinstance(x, Tensor) and x.ndim:
        return wide(in_dtype(x, dtype))
    return in_dtype(x, dtypes.accumulator(dtype))


def scaled(x: Tensor, factor: Any) -> Tensor:
    factor = in_dtype(factor, x.dtype)
    return x if factor == 1 else x * factor


def as_element(value: Any, x: Tensor) -> Tensor:
    """A number, or a tensor without axes, in the dtype of `x`."""
    if not isinstance(value, Tensor):
        return scalar(rounded(value, x.dtype), x.dtype, x.device)
    if value.ndim:
        raise RuntimeError(
            f"only a 0-dimensional value tensor is supported, but got {value.ndim} dimension(s)"
        )
    return converted(value, theirs(x.dtype))


def rounded(number: Any, dtype: DType) -> Any:
    """One that overflows `dtype` is refused, where PyTorch does so and in its words."""
    return torch.empty(2, dtype=theirs(dtype), device="cpu").fill_(number)[0].item()


def require_float(name: str, dtype: DType, or_complex: bool = False) -> None:
    if not (dtype.is_inexact if or_complex else dtype.is_float):
        raise NotImplementedError(f'"{name}" not implemented for {theirs(dtype)}')


def common_dtype(x: Any, y: Any) -> DType:
    """The dtype in which two tensors or numbers are compared."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.empty(value.shape[:1], dtype=theirs(value.dtype), device="meta")

    return ours(torch.result_type(stand_in(x), stand_in(y)))


def _entering(names: str, convert: Callable[[Any, DType], Any]) -> Callable[[F], F]:
    def enter(function: F) -> F:
        @lowers(names)
        def entry(*operands: Any, result: Result, **options: Any) -> Tensor:
            value = function(*(convert(x, result.dtype) for x in operands), **options)
            if value.dtype.is_inexact:  # some meta kernels would have it truncated
                require_float(names.split()[0], result.dtype, or_complex=True)
            return expand(value, result.shape)

        return function

    return enter


def computes(names: str) -> Callable[[F], F]:
    """For arithmetic, whose operands are taken `as_operand`. The result is rounded once."""
    return _entering(names, as_operand)


def computes_floats(names: str) -> Callable[[F], F]:
    """The same for a formula that holds only for real floats. A meta kernel lets others pass."""

    def convert(x: Any, dtype: DType) -> Any:
        require_float(names.split()[0], dtype)
        return as_operand(x, dtype)

    return _entering(names, convert)


def selects(names: str) -> Callable[[F], F]:
    """For an operator that rounds nothing, whose operands get the very dtype of the result."""
    return _entering(names, in_dtype)


def compares(names: str) -> Callable[[F], F]:
    """For a comparison, whose operands get their `common_dtype`."""

    def enter(function: F) -> F:
        @lowers(names)
        def entry(x: Any, y: Any) -> Any:
            dtype = common_dtype(x, y)
            return function(in_dtype(x, dtype), in_dtype(y, dtype))

        return function

    return enter
