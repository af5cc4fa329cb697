"""The gradients of gamma and Dirichlet variates for their concentrations, which `rsample` needs.

A variate moves so as to keep its quantile. Its speed is the integral, over either tail, of the
score times the density, divided by the density at the variate. The lighter tail is taken, in
logarithms or logits, where the density is smooth and falls at least exponentially.
"""

from __future__ import annotations

from collections.abc import Callable

from lazyml import ops
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.gamma import digamma
from lazyml.torch.aten.promotion import wide
from lazyml.torch.table import lowers

_FIRST, _STEP, _NODES = -2.75, 0.1, 64


def _tail(integrand: Callable[[Tensor], Tensor], reach: Tensor) -> Tensor:
    """The integral from 0 outwards of a function that falls off over about the signed `reach`.

    The trapezoidal rule converges quickly after the substitution `exp(t - exp(-t))`.
    """
    t = cast(iota((_NODES,), 0, reach.device), reach.dtype) * _STEP + _FIRST
    at = reach * ops.exp(t - ops.exp(-t))
    return (integrand(at) * at * (1 + ops.exp(-t))).sum(-1, keepdims=True) * _STEP


def _excess(a: Tensor) -> Tensor:
    """`digamma(a) - log(a)`, without cancellation."""
    return ops.where(a > 30, -(0.5 + 1 / (12 * a)) / a, digamma(a) - ops.log(a))


def _columns(*tensors: Tensor) -> list[Tensor]:
    return [wide(x)[..., None] for x in tensors]


@lowers("_standard_gamma_grad", meta=False)
def standard_gamma_grad(concentration: Tensor, variate: Tensor) -> Tensor:
    a, x = _columns(concentration, variate)
    score, steepness = ops.log(x / a) - _excess(a), abs(a - x) + ops.sqrt(x)
    rate = ops.where(x < ops.maximum(a, 1), -ops.where(a < 1, a, steepness), steepness)
    speed = _tail(lambda u: (score + u) * ops.exp(a * u - x * ops.expm1(u)), 1 / rate)
    return cast(ops.where(x == 0, 0, x * speed)[..., 0], variate.dtype)


def _log_growth(x: Tensor, rest: Tensor, u: Tensor) -> Tensor:
    """The change in `log(x)` when its logit rises by `u`. `rest` is `1 - x`."""
    far = ops.logaddexp(ops.log(x), ops.log(rest) - u)
    return -ops.where(abs(u) < 1, ops.log1p(rest * ops.expm1(-u)), far)


@lowers("_dirichlet_grad", meta=False)
def dirichlet_grad(share: Tensor, concentration: Tensor, concentrations: Tensor) -> Tensor:
    """That of a beta variate, divided by `1 - share`."""
    x, a, total = _columns(share, concentration, concentrations)
    b, rest = total - a, 1 - x
    score = ops.log(x * total / a) - _excess(a) + _excess(total)

    def integrand(u: Tensor) -> Tensor:
        growth = _log_growth(x, rest, u)
        return (score + growth) * ops.exp(a * growth + b * _log_growth(rest, x, -u))

    steepness = abs(a - total * x) + ops.sqrt(total * x * rest)
    left, right = (ops.where(side < 1, side, steepness) for side in (a, b))
    speed = _tail(integrand, 1 / ops.where(x * total < a, -left, right))
    return cast(ops.where((x == 0) | (b <= 0), 0, x * speed)[..., 0], share.dtype)
