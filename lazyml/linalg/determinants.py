"""Determinants."""

from __future__ import annotations

from typing import Any, NamedTuple

from lazyml.linalg import methods
from lazyml.linalg.operands import result_dtype, squares, working
from lazyml.linalg.parts import adjoint, per_matrix
from lazyml.linalg.running import together
from lazyml.linalg.solving import Inverse, singular_check
from lazyml.ops import reduction
from lazyml.ops.complex_numbers import complex_of, conj, imag
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.custom_gradients import Function
from lazyml.tensor.tensor import Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class _Determinant(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        determinant = methods.determinant(a)[0]
        ctx.save_for_backward(a, determinant == 0)
        return determinant

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, is_singular = ctx.saved_tensors
        return per_matrix(gradient) * _Adjugate.apply(adjoint(a), is_singular)


class _Adjugate(Function):
    """The derivative of a determinant, even of a singular matrix. Its own needs an inverse."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, is_singular: Tensor) -> Tensor:
        adjugate = methods.adjugate(a, is_singular)
        ctx.save_for_backward(a, adjugate)
        return adjugate

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, adjugate = ctx.saved_tensors
        inverse = adjoint(Inverse.apply(a, singular_check(a)))
        weight = reduction.sum(gradient * conj(adjugate), (-2, -1), keepdims=True)
        return weight * inverse - inverse @ gradient @ adjoint(adjugate), None


class _LogDeterminant(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> tuple[Tensor, ...]:
        sign, logarithm = together(methods.determinant(a)[1:])
        ctx.save_for_backward(a, sign)
        return sign, logarithm

    @staticmethod
    def backward(ctx: Any, of_sign: Tensor, gradient: Tensor) -> Any:
        a, sign = ctx.saved_tensors
        if a.dtype.is_complex:
            gradient = complex_of(gradient, imag(of_sign * conj(sign)))
        return per_matrix(gradient) * adjoint(Inverse.apply(a, None))


def det(a: TensorLike, /) -> Tensor:
    """The determinant of each matrix. Its gradient is right for a singular matrix too.

    >>> round(lm.linalg.det([[1.0, 2.0], [3.0, 4.0]]).item(), 5)
    -2.0
    """
    a = squares(a, "det")
    dtype = result_dtype(a)
    return cast(_Determinant.apply(working(a, dtype)), dtype)


def slogdet(a: TensorLike, /) -> SlogdetResult:
    """The `sign` of each determinant and `logabsdet`, the logarithm of its magnitude.

    These stay in range where `det` does not. A singular matrix gives 0 and `-inf`. The sign of a
    complex determinant is a number of magnitude 1.
    """
    a = squares(a, "slogdet")
    dtype = result_dtype(a)
    sign, logarithm = _LogDeterminant.apply(working(a, dtype))
    return SlogdetResult(cast(sign, dtype), cast(logarithm, dtype.real))
