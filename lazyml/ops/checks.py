"""Errors that depend on values, and so are raised when a result is read."""

from __future__ import annotations

from lazyml.ir import dtypes
from lazyml.ir.node import Op
from lazyml.ops.conversion import cast
from lazyml.ops.elementwise import where
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.building import apply, constant
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor


def unless(failed: Tensor, check: Tensor | None, x: Tensor) -> Tensor:
    """`x`, which raises the error of a `new_value_check` when it is read if anything has `failed`.

    `failed` has the first axes of `x`. A failure is an index of 1 into an extent of 1, so it is
    traced as any bad index is. That part of `x` becomes 0, which keeps a trained weight finite.
    """
    if check is None:
        return x
    index = cast(failed, dtypes.int32)
    operands = (index, constant(1, dtypes.int32, x.device), check)
    zero = apply(Op.ELEMENTWISE, operands, index.shape, dtypes.int32, "check_index")
    passed = reshaped(index == zero, (*index.shape, *(1,) * (x.ndim - index.ndim)))
    return where(passed, x, constant(0, x.dtype, x.device))


def required(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`x`, which raises `ValueError` at a read unless `holds`, which has its first axes or none."""
    return unless(~holds, new_value_check(problem, ValueError, x.device), x)
