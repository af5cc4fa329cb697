"""Calling a function of the user's on parts of a tensor. For speed, `lm.vmap` calls it once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from lazyml.ops.arguments import ShapeLike, as_axis, axis_numbers
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors
from lazyml.ops.joining import stack
from lazyml.ops.movement import expand_dims, moveaxis, reshape
from lazyml.tensor.tensor import Tensor


def apply_along_axis(
    func1d: Callable[..., TensorLike], axis: int, arr: TensorLike, *args: Any, **kwargs: Any
) -> Tensor:
    """Call `func1d` on each vector along `axis`. The axes of its results take that axis's place.

    It is called once for each vector, as in NumPy. `vmap` calls a function once for all.
    """
    x = as_tensor(arr)
    axis = as_axis(axis, x.ndim)
    x = moveaxis(x, axis, -1)
    if 0 in x.shape[:-1]:
        raise ValueError(f"there is no vector along axis {axis} to show the shape of the result")
    places = itertools.product(*map(range, x.shape[:-1]))
    results = as_tensors(*(func1d(x[at], *args, **kwargs) for at in places), device=x.device)
    rank, whole = results[0].ndim, reshape(stack(results), x.shape[:-1] + results[0].shape)
    return moveaxis(whole, range(-rank, 0), range(axis, axis + rank))


def apply_over_axes(
    func: Callable[[Tensor, int], TensorLike], a: TensorLike, axes: ShapeLike
) -> Tensor:
    """Call `func(a, axis)` for each of `axes` in turn. An axis that it drops stays with size 1."""
    x = as_tensor(a)
    for axis in (as_axis(at, x.ndim) for at in axis_numbers(axes)):
        result = as_tensor(func(x, axis), x.device)
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError(f"the function turned shape {x.shape} into {result.shape}")
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x
