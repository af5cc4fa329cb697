"""The gamma function and its relatives.

No kernel loops until it converges: each function takes the same steps for every element.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.ops.float_functions import series
from lazyml.ops.operands import alike
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.approximation import integral, power_series
from lazyml.torch.aten.promotion import computes_floats

#: Bernoulli's numbers of even index, from the second.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
#: From here on, asymptotic series with those numbers are as accurate as float64.
_FAR = 10


def _bernoulli(x: Tensor) -> list[tuple[int, float]]:
    """Those that the dtype of `x` needs, each with its index."""
    count = len(_BERNOULLI) if x.dtype is dtypes.float64 else 4
    return [(2 * at + 2, number) for at, number in enumerate(_BERNOULLI[:count])]


def _stirling_rest(x: Tensor) -> Tensor:
    """What Stirling's formula lacks of `lgamma(x)`."""
    return series([b / (k * (k - 1)) for k, b in _bernoulli(x)], ops.reciprocal(x * x)) / x


@functools.cache
def _taylor_term(k: int) -> float:
    """That of `t ** k` in `lgamma(2 + t)`, which has `zeta(k) - 1`."""
    if k == 1:
        return 1 - np.euler_gamma
    rest = integral(lambda t: t ** (k - 1) * np.exp(-2 * t) / -np.expm1(-t)) / math.gamma(k)
    return float((-1) ** k * rest / k)


def _lgamma_near_two(t: Tensor) -> Tensor:
    """`lgamma(2 + t)`, up to a half either way."""
    return t * power_series(map(_taylor_term, range(1, 40)), t, 0.5)


@computes_floats("lgamma")
def lgamma(x: Tensor) -> Tensor:
    is_reflected = x < -0.5
    y = ops.where(is_reflected, -x, x)
    whole = ops.rint(y)
    t = y - whole
    # Steps of 1 lead to 2 + t, which keeps the zeros at 1 and 2 exact.
    product = ops.where(whole == 0, abs(t), 1)
    for k in range(2, _FAR):
        product = ops.where(whole > k, product * (t + k), product)
    steps = ops.where(whole == 0, -ops.log(product), ops.log(product))
    near = _lgamma_near_two(t) + ops.where(whole < 2, steps - ops.log1p(t), steps)
    far = (y - 0.5) * (ops.log(y) - 1) + (math.log(math.tau) - 1) / 2 + _stirling_rest(y)
    value = ops.where(y < _FAR, near, far)
    reflected = -ops.log(abs(y * ops.sin(t * math.pi) / math.pi)) - value
    return ops.where(ops.isinf(x), math.inf, ops.where(is_reflected, reflected, value))


@computes_floats("digamma")
def digamma(x: Tensor) -> Tensor:
    y = ops.where(x < 0, 1 - x, x)
    far = y + _FAR
    inverse_square = ops.reciprocal(far * far)
    rest = series([b / k for k, b in _bernoulli(x)], inverse_square) * inverse_square + 0.5 / far
    for k in reversed(range(_FAR)):
        rest = rest + ops.reciprocal(y + k if k else y)
    t = x - ops.rint(x)
    reflection = ops.where(t == 0, math.nan, math.pi / ops.tan(t * math.pi))
    return ops.log(far) - rest - ops.where(x < 0, reflection, 0)


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` for a positive `q`, by Euler and Maclaurin's formula."""
    far = q + _FAR
    power = far**-s
    total, term = far ** (1 - s) / (s - 1) + power / 2, power * s / far
    for k, number in _bernoulli(s):
        total = total + term * (number / math.factorial(k))
        term = term * ((s + (k - 1)) / far) * ((s + k) / far)
    for k in reversed(range(_FAR)):
        total = total + (q + k) ** -s
    return total


@computes_floats("special_zeta special_zeta.self_scalar special_zeta.other_scalar")
def zeta(s: Any, q: Any) -> Tensor:
    s, q = alike(s, q)
    s = ops.minimum(s, 1e30)
    above, below = q - ops.floor(q), ops.ceil(q) - q
    positive = _hurwitz(s, ops.where(q > 0, q, above))
    # The terms that are below zero mirror a part of another such sum.
    sign = ops.where(s == ops.floor(s), 1 - 2 * (s % 2), math.nan)
    total = positive + sign * _hurwitz(s, below) - sign * _hurwitz(s, 1 - q)
    total = ops.where(q > 0, positive, total)
    is_pole = (s == 1) | ((q <= 0) & (q == ops.floor(q)))
    return ops.where(s < 1, math.nan, ops.where(is_pole, math.inf, total))


@computes_floats("polygamma")
def polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return digamma(x)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return zeta(n + 1, x) * (factorial if n % 2 else -factorial)


def _shares_by_series(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both incomplete gamma functions, for `x` up to 1."""
    term, total = ops.ones_like(x), ops.zeros_like(x)
    for k in range(1, 19 if x.dtype is dtypes.float64 else 12):
        term = term * x / -k
        total = total + term / (a + k)
    log_factorial = ops.where(a < 0.5, _lgamma_near_two(a) - ops.log1p(a), lgamma(a + 1))
    exponent = a * ops.log(x) - log_factorial
    rest = ops.exp(exponent) * a * total
    return ops.exp(exponent) + rest, -ops.expm1(exponent) - rest


def _tail_by_quadrature(a: Tensor, x: Tensor) -> Tensor:
    """The share of the gamma distribution on the side of `x` that faces away from `a`.

    With `t = x * exp(u)` the integrand falls from 1, and the double exponential rule suits it.
    """
    density = 16 if x.dtype is dtypes.float64 else 8
    v = (cast(ops.arange(8 * density, dtype=dtypes.int32), x.dtype) - 3.7 * density) / density
    points = ops.exp(v - ops.exp(-v))
    width = ops.reciprocal(abs(x - a) + ops.sqrt(x))
    u = ops.where(x < a, -width, width)[..., None] * points
    heights = ops.exp((a - x)[..., None] * u - x[..., None] * (ops.expm1(u) - u))
    area = ops.sum(heights * points * (1 + ops.exp(-v)), -1) * width / density
    # x**a * exp(-x) / gamma(a). For a large `a`, its large terms are cancelled by hand.
    excess = (x - a) / a
    log_ratio = ops.where(excess < -0.5, ops.log(x / a), ops.log1p(excess))
    far = ops.exp(a * (log_ratio - excess) - _stirling_rest(a)) * ops.sqrt(a / math.tau)
    return ops.where(a < _FAR, ops.exp(a * ops.log(x) - x - lgamma(a)), far) * area


def _shares(a: Tensor, x: Tensor) -> list[Tensor]:
    """The regularised lower and upper incomplete gamma functions."""
    is_infinite = ops.isinf(a) | ops.isinf(x)
    tail = ops.where(is_infinite | (a == 0), 0, _tail_by_quadrature(a, x))
    large = ops.where(x < a, tail, 1 - tail), ops.where(x < a, 1 - tail, tail)
    is_defined = (a >= 0) & (x >= 0) & ~((a == x) & (is_infinite | (a == 0)))
    return [
        ops.where(is_defined, ops.where((x < 1) & ~is_infinite, small, other), math.nan)
        for small, other in zip(_shares_by_series(a, x), large, strict=True)
    ]


@computes_floats("igamma")
def igamma(a: Tensor, x: Tensor) -> Tensor:
    return _shares(a, x)[0]


@computes_floats("igammac")
def igammac(a: Tensor, x: Tensor) -> Tensor:
    return _shares(a, x)[1]
