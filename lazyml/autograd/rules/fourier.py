"""The gradient of a Fourier transform, which is linear: its adjoint, another transform."""

from __future__ import annotations

from dataclasses import replace

from lazyml.autograd.rules.table import rule
from lazyml.ir.fourier import Fourier
from lazyml.ir.node import Op
from lazyml.ops.creation import iota
from lazyml.ops.elementwise import where
from lazyml.ops.fourier import fourier
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.tensor import Tensor


@rule(Op.ROUTINE)
def _adjoint(gradients: dict[int, Tensor], forward: Forward) -> Gradients:
    how, gradient = forward.arg, gradients[0]
    assert isinstance(how, Fourier), "no other routine keeps its operands' history"
    back = replace(how, inverse=not how.inverse)
    if how.form == "from_real":
        return (fourier(_weighted(gradient, how, 0.5), replace(back, form="to_real")),)
    if how.form == "to_real":
        return (_weighted(fourier(gradient, replace(back, form="from_real")), how, 2),)
    return (fourier(gradient, back),)


def _weighted(half: Tensor, how: Fourier, weight: float) -> Tensor:
    """Scale the frequencies that also stand for their mirror images in the missing half."""
    place = iota((half.shape[how.axis],) + (1,) * (-1 - how.axis), 0, half.device)
    return where((place > 0) & (place < (how.length + 1) // 2), half * weight, half)
