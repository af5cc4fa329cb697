"""Conditions on the values of tensors, which raise `ValueError` when a result is read."""

from __future__ import annotations

from lazyml.ir import dtypes
from lazyml.ir.node import Op
from lazyml.ops.conversion import cast
from lazyml.ops.elementwise import where
from lazyml.tensor.building import apply, scalar
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor


def required(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`x`, but what is computed from it cannot be read unless `holds`, which broadcasts to it.

    As with an index, nothing waits for the device: a failure is position 1 in an axis of one place.
    """
    failed, device = cast(~holds, dtypes.int32), x.device
    check = new_value_check(problem, ValueError, device)
    operands = (failed, scalar(1, dtypes.int32, device), check)
    place = apply(Op.ELEMENTWISE, operands, failed.shape, dtypes.int32, "check_index")
    return where(place == 0, x, False)
