"""Bessel's functions of orders 0 and 1, and Airy's.

Near zero they are power series. Further out each is an exponential or a wave, times an amplitude
that is smooth in `1 / x`.
"""

from __future__ import annotations

import cmath
import functools
import math
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.approximation import fitted, integral, power_series
from lazyml.torch.aten.promotion import computes_floats

#: Where the power series end.
_BORDER = 2
#: Where the two polynomials for the modified functions of the first kind meet.
_I_BORDER = 8


def _amplitude(w: complex, order: float) -> Any:
    """Hankel's integral: `K(z) * exp(z) * sqrt(2 * z / pi)`, for `z = _BORDER / w`."""
    area = integral(lambda t: np.exp(-t) * (t + t * t * w / (2 * _BORDER)) ** (order - 0.5))
    return area / math.gamma(order + 0.5)


def _wave_amplitude(w: float, order: float, phase: float) -> Any:
    return (_amplitude(1j * w, order) * cmath.exp(-1j * phase)).real


def _wave(x: Tensor, order: float, phase: float) -> Tensor:
    """A wave like `cos(x - phase)`. The phase goes into the amplitudes, so `x` is not rounded."""
    along, across = (
        fitted(_wave_amplitude, _BORDER / x, order, phase + turn) for turn in (0, -math.pi / 2)
    )
    return along * ops.cos(x) + across * ops.sin(x)


def _first_kind(x: Tensor, order: int, sign: int) -> Tensor:
    """The series of `I`, or with a `sign` of -1 that of `J`."""
    terms = (sign**k / (math.factorial(k) * math.factorial(k + order)) for k in range(20))
    total = power_series(terms, x * x / 4, 1)
    return total * x / 2 if order else total


def _second_kind(x: Tensor, order: int, sign: int) -> Tensor:
    """The series of `K`, or with a `sign` of -1 that of `-pi / 2 * Y`."""
    harmonic = [sum(1 / (j + 1) for j in range(k)) for k in range(21)]
    terms = (
        sign**k * (harmonic[k] + harmonic[k + order]) / 2
        / (math.factorial(k) * math.factorial(k + order))
        for k in range(20)
    )  # fmt: skip
    regular = power_series(terms, x * x / 4, 1)
    singular = (ops.log(x) + (np.euler_gamma - math.log(2))) * _first_kind(x, order, sign)
    value = ops.reciprocal(x) + (singular - regular * x / 2) * sign if order else regular - singular
    return ops.where(x == 0, math.inf, value)


def bessel_j(order: int, x: Tensor) -> Tensor:
    far = _wave(abs(x), order, (order + 0.5) * math.pi / 2) * ops.rsqrt(abs(x) * (math.pi / 2))
    far = far * ops.sign(x) if order else far
    return ops.where(abs(x) < _BORDER, _first_kind(x, order, -1), far)


def bessel_y(order: int, x: Tensor) -> Tensor:
    far = _wave(x, order, (order + 1.5) * math.pi / 2) * ops.rsqrt(x * (math.pi / 2))
    return ops.where(x < _BORDER, _second_kind(x, order, -1) * (-2 / math.pi), far)


def bessel_k(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    near = _second_kind(x, order, 1)
    far = fitted(_amplitude, _BORDER / x, order) * ops.rsqrt(x * (2 / math.pi))
    near, far = (near * ops.exp(x), far) if is_scaled else (near, far * ops.exp(-x))
    return ops.where(x < _BORDER, near, far)


def _poisson(x: float, order: int) -> float:
    """Poisson's integral for `I(x) * exp(-x) / x ** order`."""
    angles = (np.arange(2048) + 0.5) * (math.pi / 2048)
    return float(np.mean(np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.sin(angles) ** (2 * order)))


def _i_near(t: float, order: int) -> float:
    """The factor keeps the values of one size, and so the error relative."""
    return _poisson(t * _I_BORDER, order) * math.pow(1 + t * _I_BORDER, order + 0.5)


def _i_far(w: float, order: int) -> float:
    return _poisson(_I_BORDER / w, order) * math.pow(_I_BORDER / w, order + 0.5)


def scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    size = abs(x)
    near = fitted(_i_near, size / _I_BORDER, order) * ops.rsqrt(1 + size)
    far = fitted(_i_far, _I_BORDER / size, order) * ops.rsqrt(size)
    near, far = (near * x / (1 + size), far * ops.sign(x)) if order else (near, far)
    return ops.where(size < _I_BORDER, near, far)


for _n in 0, 1:
    computes_floats(f"special_bessel_j{_n}")(functools.partial(bessel_j, _n))
    computes_floats(f"special_bessel_y{_n}")(functools.partial(bessel_y, _n))
    computes_floats(f"special_modified_bessel_k{_n}")(functools.partial(bessel_k, _n, False))
    computes_floats(f"special_scaled_modified_bessel_k{_n}")(functools.partial(bessel_k, _n, True))
    computes_floats(f"special_i{_n}e")(functools.partial(scaled_bessel_i, _n))
computes_floats("i0 special_modified_bessel_i0")(ops.i0)


@computes_floats("special_i1 special_modified_bessel_i1")
def bessel_i1(x: Tensor) -> Tensor:
    half = ops.exp(abs(x) / 2)  # `exp` overflows before the result does
    return ops.where(ops.isinf(x), x, half * scaled_bessel_i(1, x) * half)


@computes_floats("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return ops.where(x == 0, 1, ops.where(ops.isinf(x), 0, ops.sin(x) / x))


def _airy_series(x: Tensor, first: int) -> Tensor:
    """The solution of `y'' = x * y` that starts as `x ** first`, divided by that."""
    powers = range(first + 3, 60, 3)
    terms = (1 / math.prod(n * (n - 1) for n in powers[:k]) for k in range(len(powers)))
    return power_series(terms, x * x * x, (1.5 * _BORDER) ** 2)


@computes_floats("special_airy_ai")
def airy_ai(x: Tensor) -> Tensor:
    value, slope = 3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3)
    near = value * _airy_series(x, 0) + slope * x * _airy_series(x, 1)
    root = ops.sqrt(abs(x))
    z = abs(x) * root * (2 / 3)
    falling = fitted(_amplitude, _BORDER / z, 1 / 3) * ops.exp(-z) / 2
    far = ops.where(x > 0, falling, _wave(z, 1 / 3, math.pi / 4)) * ops.rsqrt(root * math.pi)
    return ops.where(z < _BORDER, near, far)
