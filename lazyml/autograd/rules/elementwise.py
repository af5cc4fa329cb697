"""Gradients of the elementwise functions. At kinks and ties they are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable

from lazyml.autograd.rules.table import rule, summed
from lazyml.ir.node import Op
from lazyml.ops import elementwise as ops
from lazyml.ops.complex_numbers import complex_of, conj, imag, real
from lazyml.ops.conversion import cast
from lazyml.ops.creation import zeros_like
from lazyml.tensor.building import apply, constant
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.tensor import Tensor

#: (the result's gradient, the forward operation) to one operand's gradient, in the result's shape.
Partial = Callable[[Tensor, Forward], Tensor]


def _like(g: Tensor, name: str, *operands: Tensor) -> Tensor:
    """A function whose result has the shape and dtype of `g`, without the checks of `ops`."""
    return apply(Op.ELEMENTWISE, operands, g._node.shape, g._node.dtype, name)


def _number(value: float, g: Tensor) -> Tensor:
    return constant(value, g._node.dtype, g._device)


def _same(g: Tensor, forward: Forward) -> Tensor:
    return g


def _negated(g: Tensor, forward: Forward) -> Tensor:
    return _like(g, "negative", g)


def _zero(g: Tensor, forward: Forward) -> Tensor:
    return zeros_like(g)


def _of_input(formula: Callable[[Tensor, Tensor], Tensor]) -> tuple[Partial]:
    return (lambda g, forward: formula(g, forward.input(0)),)


def _of_output(formula: Callable[[Tensor, Tensor], Tensor]) -> tuple[Partial]:
    return (lambda g, forward: formula(g, forward.output),)


def _gaussian(g: Tensor, x: Tensor) -> Tensor:
    return g * (ops.exp(-(x * x)) * _number(2 / math.sqrt(math.pi), g))


def _one_less_square(x: Tensor) -> Tensor:
    return (1 - x) * (1 + x)


def _extreme(own: int, loses: Callable[[Tensor, Tensor], Tensor]) -> Partial:
    def partial(g: Tensor, forward: Forward) -> Tensor:
        x, other = forward.input(own), forward.input(1 - own)
        return ops.where(loses(x, other), _number(0, g), ops.where(x == other, g * 0.5, g))

    return partial


def _pow_base(g: Tensor, forward: Forward) -> Tensor:
    base, exponent = forward.inputs()
    # Masking the exponent, and not the result, keeps 0 * inf out of higher derivatives too.
    lowered = ops.where((exponent == 0) & ~(abs(base) > 0), _number(0, g), exponent - 1)
    return g * (exponent * ops.pow(base, lowered))


def _pow_exponent(g: Tensor, forward: Forward) -> Tensor:
    base, exponent = forward.inputs()
    return g * (forward.output * ops.log(ops.where((base == 0) & (real(exponent) >= 0), 1, base)))


def _atan2(g: Tensor, forward: Forward, other: int) -> Tensor:
    length = ops.hypot(*forward.inputs())
    length = ops.where(length == 0, 1, length)
    return g * (forward.input(other) / length / length)


def _hypot(g: Tensor, forward: Forward, own: int) -> Tensor:
    """At the origin it is 0, as a norm's is."""
    return g * (forward.input(own) / ops.where(forward.output == 0, 1, forward.output))


def _copysign(g: Tensor, forward: Forward) -> Tensor:
    return g * ops.sign(forward.input(0)) * ops.sign(forward.output)


def _cast(g: Tensor, forward: Forward) -> Tensor:
    source = forward.record.inputs[0].dtype
    return cast(real(g) if g._node.dtype.is_complex and not source.is_complex else g, source)


def _sign(g: Tensor, forward: Forward) -> Tensor:
    """A complex sign only turns, so it passes on the part of `g` that lies along the circle."""
    if not g.dtype.is_complex:
        return zeros_like(g)
    length, turned = abs(forward.input(0)), forward.output  # both are conjugated
    return conj(turned) * complex_of(0.0, imag(g * turned) / ops.where(length == 0, 1, length))


PARTIALS: dict[str, tuple[Partial, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "multiply": (
        lambda g, forward: _like(g, "multiply", g, forward.input(1)),
        lambda g, forward: _like(g, "multiply", g, forward.input(0)),
    ),
    "divide": (
        lambda g, forward: _like(g, "divide", g, forward.input(1)),
        lambda g, forward: -g * (forward.output / forward.input(1)),
    ),
    "where": (
        _zero,
        lambda g, forward: _like(g, "where", forward.input(0), g, _number(0, g)),
        lambda g, forward: _like(g, "where", forward.input(0), _number(0, g), g),
    ),
    "cast": (_cast,),
    "maximum": (_extreme(0, ops.less), _extreme(1, ops.less)),
    "minimum": (_extreme(0, ops.greater), _extreme(1, ops.greater)),
    "pow": (_pow_base, _pow_exponent),
    "atan2": (lambda g, forward: _atan2(g, forward, 1), lambda g, forward: -_atan2(g, forward, 0)),
    "hypot": (lambda g, forward: _hypot(g, forward, 0), lambda g, forward: _hypot(g, forward, 1)),
    "remainder": (_same, lambda g, forward: -g * ops.floor_divide(*forward.inputs())),
    "fmod": (
        _same,
        lambda g, forward: -g * ops.rint((forward.input(0) - forward.output) / forward.input(1)),
    ),
    "floor_divide": (_zero, _zero),
    "copysign": (_copysign, _zero),
    "nextafter": (_same, _zero),
    "negative": (_negated,),
    "real": (lambda g, forward: complex_of(g, _number(0, g)),),
    "imag": (lambda g, forward: complex_of(_number(0, g), g),),
    "conj": (lambda g, forward: conj(g),),
    "complex": (lambda g, forward: real(g), lambda g, forward: imag(g)),
    "sign": (_sign,),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), (_zero,)),
    "abs": _of_input(lambda g, x: g * ops.sign(x)),
    "sqrt": _of_output(lambda g, y: g / (y + y)),
    "rsqrt": _of_output(lambda g, y: g * _number(-0.5, g) * (y * y * y)),
    **dict.fromkeys(("exp", "rough_exp"), _of_output(lambda g, y: _like(g, "multiply", g, y))),
    "exp2": _of_output(lambda g, y: g * y * _number(math.log(2), g)),
    "expm1": _of_input(lambda g, x: g * ops.exp(x)),
    "log": _of_input(lambda g, x: _like(g, "divide", g, x)),
    "log2": _of_input(lambda g, x: g / (x * _number(math.log(2), g))),
    "log10": _of_input(lambda g, x: g / (x * _number(math.log(10), g))),
    "log1p": _of_input(lambda g, x: g / (x + 1)),
    **dict.fromkeys(
        ("sigmoid", "rough_sigmoid"), _of_output(lambda g, y: g * (y * (_number(1, g) - y)))
    ),
    "tanh": _of_output(lambda g, y: g * (_number(1, g) - y * y)),
    "erf": _of_input(_gaussian),
    "erfc": _of_input(lambda g, x: -_gaussian(g, x)),
    "sin": _of_input(lambda g, x: g * ops.cos(x)),
    "cos": _of_input(lambda g, x: -g * ops.sin(x)),
    "tan": _of_output(lambda g, y: g * (y * y + 1)),
    "asin": _of_input(lambda g, x: g * ops.rsqrt(_one_less_square(x))),
    "acos": _of_input(lambda g, x: -g * ops.rsqrt(_one_less_square(x))),
    "atan": _of_input(lambda g, x: g / (x * x + 1)),
    "sinh": _of_input(lambda g, x: g * ops.cosh(x)),
    "cosh": _of_input(lambda g, x: g * ops.sinh(x)),
    "asinh": _of_input(
        lambda g, x: g / (ops.sqrt(x * x + 1) if x.dtype.is_complex else ops.hypot(x, 1))
    ),
    "acosh": _of_input(lambda g, x: g * ops.rsqrt(x - 1) * ops.rsqrt(x + 1)),
    "atanh": _of_input(lambda g, x: g / _one_less_square(x)),
}


@rule(Op.ELEMENTWISE)
def _elementwise(gradient: Tensor, forward: Forward) -> Gradients:
    shape = gradient._node.shape
    results = []
    for partial, needed, source in zip(
        PARTIALS[forward.arg], forward.needs, forward.record.inputs, strict=True
    ):
        result = partial(gradient, forward) if needed else None
        if result is not None and shape and not source.shape:
            result = summed(result, range(len(shape)), ())
        results.append(result)
    return results
