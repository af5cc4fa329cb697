"""PyTorch's type promotion, for operators that work element by element.

The meta kernel gives the dtype of the result, and so has already ranked tensors with axes, tensors
without, and Python numbers. An entry's decorator only says in which dtype the work is done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.conversion import cast, expand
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


def widened(x: Any, dtype: DType) -> Any:
    """An operand of a result in `dtype`, in the dtype of the work: float32 for the halves."""
    if isinstance(x, Tensor) and x.ndim:
        return cast(in_dtype(x, dtype), dtypes.accumulator(dtype))
    return in_dtype(x, dtypes.accumulator(dtype))


def require_fit(x: Any, dtype: DType) -> None:
    """Refuse a number that overflows `dtype`, where PyTorch does and in its words."""
    if isinstance(x, int | float | complex):
        torch.empty(2, dtype=theirs(dtype), device="cpu").fill_(x)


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
    """For arithmetic, whose operands are `widened`. The result is rounded once."""
    return _entering(names, widened)


def computes_floats(names: str) -> Callable[[F], F]:
    """The same for a formula that holds only for real floats. A meta kernel lets others pass."""

    def convert(x: Any, dtype: DType) -> Any:
        require_float(names.split()[0], dtype)
        return widened(x, dtype)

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
