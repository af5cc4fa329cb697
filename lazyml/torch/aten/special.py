"""Special functions of statistics, and orthogonal polynomials. See also `gamma` and `bessel`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.ops.operands import alike
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.approximation import fitted, integral
from lazyml.torch.aten.promotion import computes_floats

# Logarithms


@computes_floats("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def xlogy(x: Any, y: Any, log: Callable[[Tensor], Tensor] = ops.log) -> Tensor:
    x, y = alike(x, y)
    return ops.where((x == 0) & ~ops.isnan(y), 0, x * log(y))


@computes_floats("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar")
def xlog1py(x: Any, y: Any) -> Tensor:
    return xlogy(x, y, ops.log1p)


@computes_floats("special_entr")
def entropy(x: Tensor) -> Tensor:
    return ops.where(x < 0, -math.inf, xlogy(-x, x))


@computes_floats("logit")
def logit(x: Tensor, eps: float | None) -> Tensor:
    if eps is not None and eps >= 0:
        x, low = alike(x, eps)
        x = ops.where(x < low, low, ops.minimum(x, 1 - low))
    return ops.log(x / (1 - x))


@computes_floats("logit_backward")
def logit_backward(gradient: Tensor, x: Tensor, eps: float | None) -> Tensor:
    is_clipped = eps is not None and eps >= 0
    x, low = alike(x, eps if is_clipped else 0)
    outside = 0 if is_clipped else math.nan
    return ops.where((x < low) | (x > 1 - low), outside, gradient / (x * (1 - x)))


# The error function


def _erfcx_shape(w: float) -> float:
    """`(1 + x) * erfcx(x)`, for `w = 4 / (4 + x)`."""
    x = 4 / w - 4
    return float((1 + x) * integral(lambda t: np.exp(-t * (t + 2 * x))) * 2 / math.sqrt(math.pi))


@computes_floats("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    positive = fitted(_erfcx_shape, 4 / (4 + abs(x))) / (1 + abs(x))
    return ops.where(x < 0, 2 * ops.exp(x * x) - positive, positive)


@computes_floats("special_log_ndtr")
def log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return ops.where(x < -1, ops.log(erfcx(-t) / 2) - t * t, ops.log1p(ops.erfc(t) / -2))


# `erfinv(p) / p` is smooth in the depth `-log(1 - p * p)`, and grows as the root of it.

_SHALLOW = 4
#: The logarithm of the depth of the smallest normal float64, in units of `_SHALLOW`.
_DEEPEST = math.log(710 / _SHALLOW)


def _shallow_ratio(t: float) -> float:
    p = math.sqrt(-math.expm1(-t * _SHALLOW))
    return -NormalDist().inv_cdf(math.exp(-t * _SHALLOW) / (1 + p) / 2) * math.sqrt(0.5) / p


def _deep_ratio(t: float) -> float:
    return _shallow_ratio(math.exp(t * _DEEPEST)) / math.exp(t * _DEEPEST / 2)


def _erfinv(p: Tensor, depth: Tensor) -> Tensor:
    t = depth / _SHALLOW
    deep = fitted(_deep_ratio, ops.log(t) / _DEEPEST) * ops.sqrt(t)
    return p * ops.where(t < 1, fitted(_shallow_ratio, t), ops.where(t == math.inf, t, deep))


@computes_floats("erfinv")
def erfinv(p: Tensor) -> Tensor:
    return _erfinv(p, -ops.log((1 - p) * (1 + p)))


@computes_floats("special_ndtri")
def ndtri(p: Tensor) -> Tensor:
    return _erfinv(2 * p - 1, -ops.log(4 * p * (1 - p))) * math.sqrt(2)


# Orthogonal polynomials

#: Each degree is a step in the graph.
_MAX_DEGREE = 1000

#: From the degree, `x`, the polynomial of that degree and the one before, to the next.
Step = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def _polynomial(
    name: str, linear: Callable[[Tensor], Tensor], step: Step, x: Any, n: Any
) -> Tensor:
    """With a tensor of degrees, the highest is read from the device."""
    x, degrees = alike(x, n)
    if isinstance(n, Tensor):
        n = float(ops.max(ops.fmax(n, 0))) if n.size else 0
    if n > _MAX_DEGREE:
        raise NotImplementedError(f"{name} has no degree above {_MAX_DEGREE} on the lazyml device")
    x = 2 * x - 1 if "shifted" in name else x
    before, value = ops.ones_like(x), linear(x)
    result = ops.where(degrees > -1, before, 0)
    for k in range(1, int(n) + 1):
        result = ops.where(degrees >= k, value, result)
        before, value = value, step(k, x, value, before)
    return result


def _chebyshev_step(k: int, x: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return (x + x) * p - q


_FAMILIES: dict[str, tuple[Callable[[Tensor], Tensor], Step]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev_step),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev_step),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev_step),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev_step),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda k, x, p, q: (x + x) * p - 2 * k * q),
    "hermite_polynomial_he": (lambda x: x, lambda k, x, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda k, x, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}
_FAMILIES |= {f"shifted_{name}": row for name, row in _FAMILIES.items() if "chebyshev" in name}
for _family, _row in _FAMILIES.items():
    _name = f"special_{_family}"
    _forms = f"{_name} {_name}.x_scalar {_name}.n_scalar"
    computes_floats(_forms)(functools.partial(_polynomial, _name, *_row))
