"""Short Fourier transforms in a thread's registers, and the roots of unity that join them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.math import coefficients
from lazyml.codegen.math.floats import fma, odd_polynomial, polynomial, select
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType


class Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, real: Operand, imag: Operand) -> Complex:
        a, b = self
        return Complex(fma(a, real, -(b * imag)), fma(a, imag, b * real))

    def turned(self, number: int, order: int) -> Complex:
        """Times `exp(-2πi number / order)`. Quarter turns need no arithmetic."""
        quarters, real, imag = _constant_root(number, order)
        result = self.times(real, imag) if imag else self
        for _ in range(quarters):
            result = Complex(result.imag, -result.real)
        return result


def _constant_root(number: int, order: int) -> tuple[int, float, float]:
    """A root of unity as whole quarter turns and the rest, whose small angle rounds least."""
    quarters = round(4 * number / order)
    angle = (quarters * order - 4 * number) / order * math.pi / 2
    return quarters % 4, math.cos(angle), math.sin(angle)


def root(number: Value, order: int, dtype: DType) -> Complex:
    """`exp(-2πi number / order)`, for a uint32 below `order`. Quarter turns come out exactly."""
    quarters = (number.to(dtypes.float32) * (4 / order) + 0.5).to(dtypes.uint32)
    rest = (quarters * order - number * 4).bitcast(dtypes.int32)
    angle = rest.to(dtype) * (math.pi / 2 / order)
    square = angle * angle
    cosine = fma(square, polynomial(square, coefficients.COS), 1)
    sine = odd_polynomial(angle, coefficients.SIN)
    is_odd, is_late = (quarters & 1).differs(0), (quarters & 2).differs(0)
    real, imag = select(is_odd, sine, cosine), select(is_odd, -cosine, sine)
    return Complex(select(is_late, -real, real), select(is_late, -imag, imag))


def twiddled(xs: Sequence[Complex], number: Value, order: int) -> list[Complex]:
    """Each `xs[k]` times `root(number * k, order)`.

    Squaring a root would double its error, so powers of two are computed afresh.
    """
    roots: dict[int, Complex] = {}
    for k in range(1, len(xs)):
        low = k & -k
        if k == low:
            roots[k] = root(number * k, order, xs[0].real.dtype)
        else:
            roots[k] = roots[k - low].times(*roots[low])
    return [x.times(*roots[k]) if k else x for k, x in enumerate(xs)]


def butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """The forward transform of a few numbers, by Cooley and Tukey's recursion."""
    length = len(xs)
    if length < 3:
        return [xs[0].plus(xs[1]), xs[0].minus(xs[1])] if length == 2 else list(xs)
    factor = next((n for n in (4, *range(2, length)) if n < length and length % n == 0), None)
    if factor is None:
        return _prime_butterfly(xs)
    parts = [butterfly(xs[first::factor]) for first in range(factor)]
    merged = [
        butterfly([part[k].turned(first * k, length) for first, part in enumerate(parts)])
        for k in range(length // factor)
    ]
    return [results[at] for at in range(factor) for results in merged]


def _prime_butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """Numbers `j` and `-j` meet the same cosines and opposite sines, and so do such results."""
    length, results = len(xs), list(xs)
    half = range(1, length // 2 + 1)
    sums, differences = [xs[j].plus(xs[-j]) for j in half], [xs[j].minus(xs[-j]) for j in half]
    results[0] = functools.reduce(Complex.plus, sums, xs[0])
    for k in half:
        # The angle nearest to 0 rounds least.
        angles = [math.remainder(j * k, length) / length * math.tau for j in half]
        even = _weighted(sums, list(map(math.cos, angles)), xs[0])
        odd = _weighted(differences, list(map(math.sin, angles))).turned(1, 4)
        results[k], results[-k] = even.plus(odd), even.minus(odd)
    return results


def _weighted(
    xs: Sequence[Complex], weights: Sequence[float], start: Complex | None = None
) -> Complex:
    for x, weight in zip(xs, weights, strict=True):
        if start is None:
            start = Complex(x.real * weight, x.imag * weight)
        else:
            start = Complex(fma(x.real, weight, start.real), fma(x.imag, weight, start.imag))
    assert start is not None
    return start
