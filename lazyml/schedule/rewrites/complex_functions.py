"""The elementwise functions of complex numbers, written with those of real ones.

No intermediate value overflows unless the result does. Branch cuts follow the sign of zero, and
infinities and NaN follow C99's Annex G, as NumPy's do. `tanh` and the inverse functions
use the identities of Kahan's "Branch cuts for complex elementary functions".
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lazyml.ir import build
from lazyml.ir.node import Node

_LN2 = math.log(2)
#: From here on, `exp(x)` is near overflowing float32, and `exp(-x)` is lost beside it in float64.
_STEEP = 40.0
#: Beside this, 1 is lost in float64. Its square still fits in float32.
_HUGE = 1e17


def _function(name: str, swapped: bool = False) -> Callable[..., Real]:
    def call(*operands: Real | float) -> Real:
        given = [x.node if isinstance(x, Real) else x for x in operands]
        return Real(build.apply(name, *(given[::-1] if swapped else given)))

    return call


class Real:
    """A node of real numbers or of booleans, with operators."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __neg__(self) -> Real:
        if self.node.arg == "negative":  # as after conjugating twice
            return Real(self.node.inputs[0])
        return Real(build.elementwise("negative", self.node))

    __add__ = __radd__ = _function("add")
    __sub__, __rsub__ = _function("subtract"), _function("subtract", swapped=True)
    __mul__ = __rmul__ = _function("multiply")
    __truediv__ = _function("divide")
    __lt__, __gt__ = _function("less"), _function("less", swapped=True)
    __and__, __or__ = _function("bitwise_and"), _function("bitwise_or")
    __abs__, __invert__ = _function("abs"), _function("invert")


class Complex(NamedTuple):
    """The parts of complex numbers. Either may have no axes, and then stands for every element."""

    re: Real
    im: Real


_equal, _where, _copysign = map(_function, ("equal", "where", "copysign"))
_maximum, _minimum, _rint = map(_function, ("maximum", "minimum", "rint"))
_exp, _expm1, _log, _log1p, _sqrt = map(_function, ("exp", "expm1", "log", "log1p", "sqrt"))
_sin, _cos, _tan, _atan2, _hypot = map(_function, ("sin", "cos", "tan", "atan2", "hypot"))
_sinh, _cosh, _asinh = map(_function, ("sinh", "cosh", "asinh"))


def _number(value: float, like: Real) -> Real:
    return Real(build.constant(value, like.node.dtype))


def _is_infinite(x: Real) -> Real:
    return _equal(abs(x), math.inf)


def _is_zero(z: Complex) -> Real:
    return _equal(z.re, 0) & _equal(z.im, 0)


def _is_huge(z: Complex) -> Real:
    return (abs(z.re) > _HUGE) | (abs(z.im) > _HUGE)


def _swapped(z: Complex) -> Complex:
    """`1j * conj(z)`, which turns an odd circular function into the hyperbolic one, and back."""
    return Complex(z.im, z.re)


def _scaled(z: Complex, factor: Real | float) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def where(condition: Real, z: Complex, w: Complex) -> Complex:
    return Complex(_where(condition, z.re, w.re), _where(condition, z.im, w.im))


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which divides by the larger part of `w` and squares nothing."""
    swap = abs(w.re) < abs(w.im)
    z, w = where(swap, _swapped(z), z), where(swap, _swapped(w), w)
    by_zero = _equal(w.re, 0)
    ratio = _where(by_zero, 0, w.im / w.re)
    room = _where(abs(w.re) > 0.5, 0.5, _number(1, ratio))  # for the sums below
    (a, b), (c, d) = _scaled(z, room), _scaled(w, room)
    below = _where(by_zero, 0, c + d * ratio)
    return Complex((a + b * ratio) / below, _where(swap, a * ratio - b, b - a * ratio) / below)


def _sign(z: Complex) -> Complex:
    larger = _maximum(abs(z.re), abs(z.im))
    x, y = (_where(_is_infinite(part), _copysign(1, part), part / larger) for part in z)
    length = _hypot(x, y)
    return Complex(*(_where(_is_zero(z), 0, part / length) for part in (x, y)))


def _square_root(z: Complex) -> Complex:
    large = _maximum(abs(z.re), abs(z.im)) > 1
    scale = _where(large, 0.5, _number(2.0**27, z.re))
    x, y = _scaled(z, scale * scale)
    endless = _is_infinite(z.im)
    major = _where(endless, math.inf, _sqrt((abs(x) + _hypot(x, y)) * 0.5) / scale)
    minor = _where(endless | _equal(major, 0), major, abs(z.im) / (major * 2))
    left = z.re < 0
    return Complex(_where(left, minor, major), _copysign(_where(left, major, minor), z.im))


def _is_lost(z: Complex) -> Real:
    """Whether `z.im` is no angle, beside a `z.re` that decides the result without one."""
    return _is_infinite(z.re) & ~(abs(z.im) < math.inf)


def _turn(z: Complex) -> Complex:
    """The cosine and sine of `z.im`. Beside an infinite `z.re`, a lost angle keeps the infinity."""
    return Complex(_where(_is_lost(z), 1, _cos(z.im)), _sin(z.im))


def _times(x: Real, y: Real, rest: Real) -> Real:
    """`x * y * rest`, for a positive `rest`. A zero among `x` and `y` outweighs infinity or NaN."""
    zero = _copysign(0, x) * _copysign(1, y)
    return _where(_equal(x, 0) | _equal(y, 0), zero, x * y * rest)


def _exponential(z: Complex) -> Complex:
    steep = z.re > _STEEP  # then the length is applied as two factors
    length = _exp(_where(steep, z.re * 0.5, z.re))
    re, im = (length * part * _where(steep, length, 1) for part in _turn(z))
    return Complex(re, _where(_equal(z.im, 0), z.im, _where(_is_lost(z) & (z.re < 0), 0, im)))


def _exponential_less_one(z: Complex) -> Complex:
    whole, half = _exponential(z), _sin(z.im * 0.5)
    near = _where(_is_zero(z), 0, _expm1(z.re) * _cos(z.im) - half * half * 2)
    return Complex(_where(abs(z.re) < 1, near, whole.re - 1), whole.im)


def _log_length(z: Complex) -> Real:
    x, y = abs(z.re), abs(z.im)
    larger = _maximum(x, y)
    ratio = _where(_equal(larger, 0), 0, _minimum(x, y) / larger)
    result = _log(larger) + _log1p(ratio * ratio) * 0.5
    return _where(_is_infinite(x) | _is_infinite(y), math.inf, result)


def _logarithm(z: Complex) -> Complex:
    return Complex(_log_length(z), _atan2(z.im, z.re))


def _logarithm_of_one_more(z: Complex) -> Complex:
    x, y = z
    whole, near = _logarithm(Complex(x + 1, y)), _log1p(x * (x + 2) + y * y) * 0.5
    return Complex(_where(_maximum(abs(x), abs(y)) < 0.5, near, whole.re), whole.im)


def _power(z: Complex, w: Complex) -> Complex:
    result, zero = _exponential(multiply(w, _logarithm(z))), _number(0, z.re)
    of_zero = _where(w.re > 0, zero, math.nan)
    result = where(_is_zero(z), Complex(of_zero, of_zero), result)
    return where(_is_zero(w), Complex(_number(1, zero), zero), result)


def _hyperbolic(
    z: Complex, first: Callable[[Real], Real], second: Callable[[Real], Real]
) -> Complex:
    """`first(x) * cos(y) + 1j * second(x) * sin(y)`, where the two are `sinh` and `cosh`."""
    steep, turn = abs(z.re) > _STEEP, _turn(z)
    x = _where(steep, z.re * 0.5, z.re)
    rest = _where(steep, _cosh(x) * 2, 1)
    return Complex(_times(first(x), turn.re, rest), _times(second(x), turn.im, rest))


def _hyperbolic_tangent(z: Complex) -> Complex:
    x, y = z
    tangent, sine = _tan(y), _sinh(x)
    secant_squared = tangent * tangent + 1
    below = secant_squared * sine * sine + 1
    near = Complex(
        _where(_equal(x, 0), x, secant_squared * _cosh(x) * sine / below), tangent / below
    )
    far = _where(_is_lost(z), 0, tangent / secant_squared * _exp(abs(x) * -2) * 4)
    result = where((abs(x) > _STEEP / 2) & _equal(far, far), Complex(_copysign(1, x), far), near)
    return Complex(result.re, _where(_equal(y, 0), y, result.im))


def _roots(z: Complex) -> tuple[Complex, Complex]:
    return _square_root(Complex(1 - z.re, -z.im)), _square_root(Complex(z.re + 1, z.im))


def _inverse_sine(z: Complex) -> Complex:
    (a, b), (c, d) = _roots(z)
    near = Complex(_atan2(z.re, a * c - b * d), _asinh(a * d - b * c))
    result = where(_is_huge(z), Complex(_atan2(z.re, abs(z.im)), _log_length(z) + _LN2), near)
    return Complex(_where(_equal(z.re, 0), z.re, result.re), _copysign(result.im, z.im))


def _inverse_cosine(z: Complex) -> Complex:
    (a, _), (c, _) = _roots(z)
    angle = _where(_is_huge(z), _atan2(abs(z.im), z.re), _atan2(a, c) * 2)
    return Complex(_where(_equal(z.re, 0), math.pi / 2, angle), -_inverse_sine(z).im)


def _inverse_hyperbolic_cosine(z: Complex) -> Complex:
    angle, length = _inverse_cosine(z)
    return Complex(abs(length), _copysign(angle, z.im))


def _inverse_hyperbolic_tangent(z: Complex) -> Complex:
    x, y = abs(z.re), z.im
    to_pole = _hypot(1 - x, y)
    length = _log1p(x / to_pole / to_pole * 4) * 0.25
    length = _where(to_pole < 1 / _HUGE, (_LN2 - _log(to_pole)) * 0.5, length)
    length = _where(_equal(x, 0) | _is_infinite(to_pole), 0, length)
    angle = _atan2(y * 2, (1 - x) * (1 + x) - y * y) * 0.5
    is_far = (abs(y) > _HUGE) & (_is_infinite(y) | _equal(x, x)) | (x > _HUGE) & _equal(y, y)
    return Complex(_copysign(length, z.re), _where(is_far, _copysign(math.pi / 2, y), angle))


def _twin(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    return lambda z: _swapped(function(_swapped(z)))


def _are_equal(z: Complex, w: Complex) -> Real:
    return _equal(z.re, w.re) & _equal(z.im, w.im)


#: Each takes a `Complex` for a complex operand and a `Real` for another, and returns either.
FORMULAS: dict[str, Callable[..., Any]] = {
    "complex": Complex,
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "conj": lambda z: Complex(z.re, -z.im),
    "negative": lambda z: Complex(-z.re, -z.im),
    "abs": lambda z: _hypot(*z),
    "sign": _sign,
    "rint": lambda z: Complex(*map(_rint, z)),
    "add": lambda z, w: Complex(z.re + w.re, z.im + w.im),
    "subtract": lambda z, w: Complex(z.re - w.re, z.im - w.im),
    "multiply": multiply,
    "divide": _divide,
    "pow": _power,
    "equal": _are_equal,
    "not_equal": lambda z, w: ~_are_equal(z, w),
    "where": where,
    "sqrt": _square_root,
    "rsqrt": lambda z: _divide(Complex(_number(1, z.re), _number(0, z.re)), _square_root(z)),
    "exp": _exponential,
    "exp2": lambda z: _exponential(_scaled(z, _LN2)),
    "expm1": _exponential_less_one,
    "log": _logarithm,
    "log2": lambda z: _scaled(_logarithm(z), 1 / _LN2),
    "log10": lambda z: _scaled(_logarithm(z), 1 / math.log(10)),
    "log1p": _logarithm_of_one_more,
    "sinh": lambda z: _hyperbolic(z, _sinh, _cosh),
    "cosh": lambda z: _hyperbolic(z, _cosh, _sinh),
    "tanh": _hyperbolic_tangent,
    "sin": _twin(lambda z: _hyperbolic(z, _sinh, _cosh)),
    "cos": lambda z: _hyperbolic(Complex(-z.im, z.re), _cosh, _sinh),
    "tan": _twin(_hyperbolic_tangent),
    "asin": _inverse_sine,
    "acos": _inverse_cosine,
    "atan": _twin(_inverse_hyperbolic_tangent),
    "asinh": _twin(_inverse_sine),
    "acosh": _inverse_hyperbolic_cosine,
    "atanh": _inverse_hyperbolic_tangent,
}
