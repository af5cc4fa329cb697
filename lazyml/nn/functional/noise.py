"""Dropout. The mask is a function of the random counter, so it fuses and need not be stored."""

from __future__ import annotations

from lazyml import ops, random
from lazyml.ir.views import Shape
from lazyml.nn.functional.activation import finished
from lazyml.nn.functional.operands import widened
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.random import masks
from lazyml.tensor.tensor import Tensor


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability is between 0 and 1, not {p}")
    return p


def _drop(x: Tensor, mask: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if check_probability(p) == 0 or not training:
        return x
    wide, dtype = widened(x)
    kept = masks.kept(random.stream(x.device), mask, p)
    return finished(x, cast(ops.where(kept, wide * masks.gain(p), 0), dtype), inplace)


def dropout(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero each element with probability `p`, and divide the rest by `1 - p`.

    If `training` is false, it returns the input. The mask comes from `lm.random`.
    """
    x = as_tensor(input)
    return _drop(x, x.shape, p, training, inplace)


def dropout1d(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Like `dropout`, but it zeroes whole channels of (N, C, L) or (C, L)."""
    x = as_tensor(input)
    return _drop(x, (*x.shape[:-1], 1), p, training, inplace)


def dropout2d(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Like `dropout`, but it zeroes whole channels of (N, C, ...)."""
    x = as_tensor(input)
    return _drop(x, x.shape[:2] + (1,) * (x.ndim - 2), p, training, inplace)
