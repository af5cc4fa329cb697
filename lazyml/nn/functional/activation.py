"""Activation functions. Those with several steps work in float32 and round once.

A branch that `where` discards still gets a zero gradient, and 0 * inf is NaN. So each branch is
given an argument at which it is finite.
"""

from __future__ import annotations

import math

from lazyml import ops
from lazyml.autograd.composite import composite
from lazyml.ir.dtypes import HALVES, DType, DTypeLike
from lazyml.nn.functional.operands import as_input, fixed, widened, with_gradient
from lazyml.ops.arguments import as_axis
from lazyml.ops.autocasting import in_full
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.elementwise import elementwise
from lazyml.ops.indexing import store_result
from lazyml.ops.reduction import reduce
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.tensor import Tensor


def finished(x: TensorLike, result: Tensor, inplace: bool) -> Tensor:
    """Return `result`, and with `inplace` write it to `x` first."""
    return store_result(x, result) if inplace and isinstance(x, Tensor) else result


def _relu_gradient(gradient: Tensor, forward: Forward) -> Gradients:
    """It reads the result, which the next layer keeps anyway, so the input need not be stored."""
    zero = fixed(0, gradient)
    return (ops.where(forward.output <= zero, zero, gradient),)


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`max(x, 0)` of each element.

    With `inplace`, here and in the other activations, the result is also written to `input`.

        >>> F.relu(lm.asarray([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    x = as_input(input)
    result = with_gradient(ops.maximum(x._snapshot(), fixed(0, x)), x, _relu_gradient)
    return finished(input, result, inplace)


def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_input(input)
    return finished(input, ops.where(x > fixed(0, x), x, x * negative_slope), inplace)


def prelu(input: TensorLike, weight: Tensor) -> Tensor:
    """A leaky ReLU whose `weight` holds one slope, or one for each channel of (N, C, ...)."""
    x = as_input(input, weight)
    if weight.size != 1 and weight.shape != x.shape[1:2]:
        raise ValueError(f"slopes of shape {weight.shape} do not fit an input of shape {x.shape}")
    slope = weight.reshape(() if weight.size == 1 else (-1,) + (1,) * (x.ndim - 2))
    return ops.where(x > fixed(0, x), x, x * cast(slope, x.dtype))


def hardtanh(
    input: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clip each element to between `min_val` and `max_val`. The gradient at a bound is zero."""
    if min_val > max_val:
        raise ValueError(f"min_val {min_val} is above max_val {max_val}")
    x = as_input(input)
    # Not `clip`: here the gradient at a bound is zero.
    result = ops.where(x <= min_val, min_val, ops.where(x >= max_val, max_val, x))
    return finished(input, result, inplace)


def relu6(input: TensorLike, inplace: bool = False) -> Tensor:
    """Clip each element to between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: TensorLike, inplace: bool = False) -> Tensor:
    """`clip(x + 3, 0, 6) / 6`, a sigmoid made of straight lines."""
    x, dtype = widened(input)
    return finished(input, cast(relu6(x + fixed(3, x)) / fixed(6, x), dtype), inplace)


def hardswish(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)` of each element."""
    x, dtype = widened(input)
    return finished(input, cast(x * hardsigmoid(x), dtype), inplace)


def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x, dtype = widened(input)
    zero = fixed(0, x)
    positive = x > zero
    result = ops.where(positive, x, ops.expm1(ops.where(positive, zero, x)) * alpha)
    return finished(input, cast(result, dtype), inplace)


def selu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`1.0507 * elu(x, alpha=1.6733)`, the activation of self-normalising networks."""
    x, dtype = widened(input)
    result = elu(x, 1.6732632423543772) * fixed(1.0507009873554805, x)
    return finished(input, cast(result, dtype), inplace)


def _sigmoid(x: Tensor, result: DType) -> Tensor:
    """That of a widened `x`, with the accuracy that a value of dtype `result` needs."""
    return elementwise("rough_sigmoid" if result in HALVES else "sigmoid", x)


def sigmoid(input: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))` of each element."""
    x, dtype = widened(input)
    return cast(_sigmoid(x, dtype), dtype)


def logsigmoid(input: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, which stays accurate for large negative `x`."""
    x, dtype = widened(input)
    negative = x < fixed(0, x)
    decay = ops.exp(ops.where(negative, x, -x))  # unlike `abs`, this has a gradient at zero
    return cast(ops.where(negative, x, fixed(0, x)) - ops.log1p(decay), dtype)


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and just `x` where `beta * x` is above `threshold`."""
    x, dtype = widened(in_full(input))
    scaled = x * beta
    return cast(ops.where(scaled > threshold, x, logsigmoid(-scaled) / -beta), dtype)


def softsign(input: TensorLike) -> Tensor:
    """`x / (1 + abs(x))` of each element."""
    x, dtype = widened(input)
    return cast(x / (ops.abs(x) + fixed(1, x)), dtype)


def tanh(input: TensorLike) -> Tensor:
    """The hyperbolic tangent of each element."""
    return ops.tanh(as_input(input))


def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`, also known as swish."""
    x, dtype = widened(input)
    return finished(input, cast(x * _sigmoid(x, dtype), dtype), inplace)


def mish(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))` of each element."""
    x, dtype = widened(input)
    return finished(input, cast(x * ops.tanh(softplus(x)), dtype), inplace)


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the standard normal distribution function at `x`.

    `approximate` is "none" for the exact form, or "tanh" for the approximation that GPT-2 uses.
    """
    return _gelu(input, approximate)


@composite
def _gelu(input: TensorLike, approximate: str) -> Tensor:
    x, dtype = widened(input)
    if approximate == "none":
        half = fixed(0.5, x)
        step = ops.erf(x * fixed(math.sqrt(0.5), x)) * half + half
    elif approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        scale = 2 * math.sqrt(2 / math.pi)
        step = _sigmoid(x * (x * x * fixed(0.044715 * scale, x) + fixed(scale, x)), dtype)
    else:
        raise ValueError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return cast(x * step, dtype)


def glu(input: TensorLike, dim: int = -1) -> Tensor:
    """Split `input` along `dim` into halves `a` and `b`, and return `a * sigmoid(b)`."""
    values, gates = ops.split(as_input(input), 2, dim)
    return values * sigmoid(gates)


def shifted_rows(x: Tensor, dim: int | None) -> tuple[Tensor, tuple[int, ...]]:
    """`x` less each row's maximum, which cancels from softmax and so needs no gradient."""
    if dim is None and x.ndim > 2:  # where PyTorch guesses, and not the last axis
        raise ValueError(f"softmax over shape {x.shape} needs a dim, such as dim=-1")
    axis = as_axis(-1 if dim is None else dim, max(x.ndim, 1))
    axes = (axis,) if x.ndim else ()
    return x - reduce(x._snapshot(), "maximum", axes), axes


def softmax(input: TensorLike, dim: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Turn scores into probabilities that sum to 1 along `dim`: `exp(x) / sum(exp(x))`.

    `dim=None` means the last axis, and raises for more than two axes, where PyTorch guesses. With a
    `dtype`, the input is converted to it first.

        >>> F.softmax(lm.asarray([[3.0, 3.0]]), dim=-1).tolist()
        [[0.5, 0.5]]
    """
    return _softmax(in_full(input), dim, dtype)


@composite
def _softmax(input: TensorLike, dim: int | None, dtype: DTypeLike | None) -> Tensor:
    x, result = widened(ops.astype(input, dtype, copy=False))
    shifted, axes = shifted_rows(x._snapshot(), dim)
    weights = ops.exp(shifted)

    def rule(gradient: Tensor, forward: Forward) -> Gradients:
        shares = forward.output
        return (shares * (gradient - reduce(gradient * shares, "add", axes)),)

    return cast(with_gradient(weights / reduce(weights, "add", axes), x, rule), result)


def log_softmax(
    input: TensorLike, dim: int | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    """The logarithm of `softmax`, with the same arguments, computed without underflow."""
    x, result = widened(ops.astype(in_full(input), dtype, copy=False))
    shifted, axes = shifted_rows(x, dim)
    return cast(shifted - ops.log(reduce(ops.exp(shifted), "add", axes)), result)
