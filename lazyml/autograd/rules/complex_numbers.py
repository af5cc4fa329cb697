"""How the rules for real numbers serve for complex ones.

As in PyTorch, the gradient of a real loss for `x + 1j * y` is `dL/dx + 1j * dL/dy`. Through a
holomorphic function it is then multiplied by the conjugate of the derivative. Every such function
here is real on the real axis, so that is its derivative at the conjugate of its operands.
"""

from __future__ import annotations

from lazyml.ir.node import Op
from lazyml.ops.complex_numbers import conj
from lazyml.tensor.gradient_rule import Forward
from lazyml.tensor.tensor import Tensor

#: The kinds of node whose rules are given `Conjugated`, if their result is complex.
HOLOMORPHIC = frozenset(
    {Op.ELEMENTWISE, Op.REDUCE, Op.SCAN, Op.MATMUL}
    | {Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD}
)


class Conjugated(Forward):
    """An operation of the forward pass, mirrored in the real axis."""

    __slots__ = ()

    def input(self, position: int) -> Tensor:
        return conj(super().input(position))

    @property
    def output(self) -> Tensor:
        return conj(super().output)
