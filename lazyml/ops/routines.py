"""Applies a routine (`ir/routine.py`) to tensors."""

from __future__ import annotations

from lazyml.ir.node import Op
from lazyml.ir.routine import Routine
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def run_routine(routine: Routine, *operands: Tensor) -> list[Tensor]:
    """Its results, which have no gradient history. No operand may be empty."""
    operands = tuple(Tensor(x.node, x.device) for x in operands)
    types = routine.results(*(x._node for x in operands))
    whole = apply(Op.ROUTINE, operands, *types[0], routine)
    return [apply(Op.RESULT, (whole,), *type, number) for number, type in enumerate(types)]
