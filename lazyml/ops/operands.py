"""Readies the operands of a function that is written with several others."""

from __future__ import annotations

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.ops.movement import flatten
from lazyml.ops.promotion import in_dtype, prepare, promoted_dtype
from lazyml.tensor.tensor import Tensor


def inexact(dtype: DType) -> DType:
    """The dtype of a quotient: float32 for integers and booleans."""
    return dtype if dtype.is_inexact else dtypes.float32


def alike(*values: TensorLike) -> list[Tensor]:
    """Tensors in their common dtype, on one device. Python numbers are weak."""
    prepared = prepare(values)
    return in_dtype(prepared, promoted_dtype(*prepared))


def widened(*values: TensorLike) -> tuple[DType, list[Tensor]]:
    """The inexact dtype of a result, and its operands in the dtype of the work on the way."""
    prepared = prepare(values)
    dtype = inexact(promoted_dtype(*prepared))
    return dtype, in_dtype(prepared, dtypes.accumulator(dtype))


def require_real(name: str, dtype: DType) -> None:
    if dtype.is_complex:
        raise TypeError(f"{name} is not defined for {dtype}")


def integers(name: str, value: TensorLike, like: Tensor | None = None) -> Tensor:
    """Integers or booleans, on the device of `like`. An empty list counts as integers."""
    x = as_tensor(value, None if like is None else like.device)
    if x.dtype.is_integer or x.dtype is dtypes.bool:
        return x
    if x.size:
        raise TypeError(f"{name} needs integers, not {x.dtype}")
    return cast(x, dtypes.int64)


def along(x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and one of its axes. No axis stands for that of the flattened tensor."""
    x = as_tensor(x)
    return (flatten(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def part(x: Tensor, axis: int, start: int | None, stop: int | None = None, step: int = 1) -> Tensor:
    """`x[start:stop:step]` along a non-negative axis."""
    return x[(*(slice(None),) * axis, slice(start, stop, step))]


def lying_along(line: Tensor, axis: int, rank: int) -> Tensor:
    """A vector in the shape that broadcasts it along one of `rank` axes."""
    return line.reshape([line.size if at == axis else 1 for at in range(rank)])
