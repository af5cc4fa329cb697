"""Runs matrix routines on tensors."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.linalg import LinAlgError

from lazyml.ir.factors import MatrixRoutine
from lazyml.ir.node import Op
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import expand
from lazyml.ops.movement import contiguous
from lazyml.ops.routines import run_routine
from lazyml.runtime.device import Device
from lazyml.tensor.building import apply, constant
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor


def run(kind: type[MatrixRoutine], *operands: Tensor, **settings: object) -> list[Tensor]:
    """The results of a routine on real or complex matrices. They are zeros if one is empty."""
    first = operands[0]
    routine = kind(first.dtype.is_complex, **settings)
    reals = [as_pairs(x) if routine.is_complex else x for x in operands]
    if all(x.size for x in operands):
        # The host is given stored operands, so that it takes over no work from the device.
        found = run_routine(routine, *(map(contiguous, reals) if routine.on_host else reals))
    else:
        types = routine.results(*(x.node for x in reals))
        found = [expand(constant(0, dtype, first.device), shape) for shape, dtype in types]
    layout = routine.layout(*operands[-1].shape[-2:])
    return [
        from_pairs(x) if routine.in_pairs(entry) else x
        for x, (_, entry) in zip(found, layout, strict=True)
    ]


def matrix_check(problem: str, device: Device) -> Tensor:
    return new_value_check(problem, LinAlgError, device)


def together(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Whichever of these is read first, the others are kept from the same run."""
    kept = [x for x in results if x.size]
    if len(kept) < 2:
        return tuple(results)
    return tuple(apply(Op.BOUNDARY, (x, *kept), x.shape, x.dtype) for x in results)
