"""Runs matrix routines on tensors, and makes their failures raise when a result is read."""

from __future__ import annotations

from collections.abc import Sequence

from lazyml.ir import dtypes
from lazyml.ir.factors import MatrixRoutine
from lazyml.ir.node import Op
from lazyml.linalg.parts import number
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import cast, expand
from lazyml.ops.elementwise import where
from lazyml.ops.movement import contiguous
from lazyml.ops.routines import run_routine
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.building import apply, constant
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


def unless(failed: Tensor, check: Tensor | None, x: Tensor) -> Tensor:
    """`x`, which raises the error of `check` when it is read if a matrix has `failed`.

    A failure is an index of 1 into an extent of 1, so it is traced as any bad index is. That
    matrix's result becomes 0, which leaves a training step's weights finite.
    """
    if check is None:
        return x
    index = cast(failed, dtypes.int32)
    operands = (index, number(1, index), check)
    zero = apply(Op.ELEMENTWISE, operands, index.shape, dtypes.int32, "check_index")
    passed = reshaped(index == zero, (*index.shape, *(1,) * (x.ndim - index.ndim)))
    return where(passed, x, number(0, x))


def together(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Whichever of these is read first, the others are kept from the same run."""
    kept = [x for x in results if x.size]
    if len(kept) < 2:
        return tuple(results)
    return tuple(apply(Op.BOUNDARY, (x, *kept), x.shape, x.dtype) for x in results)
