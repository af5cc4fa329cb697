"""Polynomials for special functions, with coefficients that are derived from definitions.

NumPy evaluates a function's integral at a few points, once. Kernels hold only the polynomial.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from lazyml.ir import dtypes
from lazyml.nn.functional.operands import fixed
from lazyml.ops.float_functions import series
from lazyml.tensor.tensor import Tensor


def tolerance(x: Tensor) -> float:
    """The relative size of a term that can be dropped."""
    return 1e-15 if x.dtype is dtypes.float64 else 2e-8


def integral(integrand: Callable[[Any], Any]) -> Any:
    """From 0 to infinity, of a function that decays exponentially: the trapezoid rule in log t."""
    t = np.exp(np.arange(-90, 7, 1 / 16))
    return (integrand(t) * t).sum() / 16


@functools.cache
def _interpolant(function: Callable[..., float], *parameters: Any) -> list[float]:
    values = np.vectorize(lambda t: function((t + 1) / 2, *parameters))
    return chebyshev.chebinterpolate(values, 63).tolist()  # type: ignore[no-any-return]


def fitted(function: Callable[..., float], x: Tensor, *parameters: Any) -> Tensor:
    """`function(x, *parameters)` for `x` in [0, 1], by Chebyshev's interpolant."""
    terms = _interpolant(function, *parameters)
    least = tolerance(x) * max(map(abs, terms))
    count = max(at for at, term in enumerate(terms) if max(map(abs, terms[at:][:2])) > least)
    twice = x * fixed(4, x) - fixed(2, x)
    total, previous = fixed(0, x), fixed(0, x)
    for term in terms[count:0:-1]:  # Clenshaw's recurrence
        total, previous = twice * total - previous + fixed(term, x), total
    return twice * fixed(0.5, x) * total - previous + fixed(terms[0], x)


def power_series(terms: Iterable[float], x: Tensor, radius: float) -> Tensor:
    """As many of some shrinking terms as matter within `radius`. The first are of order 1."""
    needed = itertools.takewhile(
        lambda pair: not pair[0] or abs(pair[1]) * radius ** pair[0] > tolerance(x) / 8,
        enumerate(terms),
    )
    return series([term for _, term in needed], x)
