"""Choosing elements by conditions, and the smallest ones by their rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from lazyml.ir import dtypes
from lazyml.ops.arguments import as_integers, broadcast_shapes, is_sequence
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, cast, expand
from lazyml.ops.coordinates import Mode, in_range
from lazyml.ops.creation import zeros_like
from lazyml.ops.elementwise import where
from lazyml.ops.indexing import nonzero, take, take_along_axis
from lazyml.ops.joining import stack
from lazyml.ops.movement import flatten
from lazyml.ops.operands import alike, along, integers
from lazyml.ops.sorting import argsort, sort
from lazyml.tensor.tensor import Tensor


def select(
    condlist: Sequence[TensorLike], choicelist: Sequence[TensorLike], default: TensorLike = 0
) -> Tensor:
    """Each element from the choice of the first condition that holds there, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"{len(condlist)} conditions do not fit {len(choicelist)} choices")
    conditions = as_tensors(*condlist, *(x for x in choicelist if isinstance(x, Tensor)))
    conditions = conditions[: len(condlist)]
    if any(condition.dtype is not dtypes.bool for condition in conditions):
        raise TypeError("the conditions of select must be boolean")
    _, result, *choices = alike(conditions[0], default, *choicelist)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return result


def piecewise(
    x: TensorLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any
) -> Tensor:
    """Apply each function to the elements of `x` where its condition holds, and give 0 elsewhere.

    A number stands for a constant function, and one more function than conditions serves where
    none holds. A function is given only its own elements, so their number is read from the device.
    """
    x = as_tensor(x)
    if not is_sequence(condlist) or (x.ndim and not is_sequence(condlist[0])):
        condlist = [condlist]
    conditions = [cast(as_tensor(condition, x.device), dtypes.bool) for condition in condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~stack(conditions).any(0))
    if len(funclist) != len(conditions):
        raise ValueError(f"{len(conditions)} conditions do not fit {len(funclist)} functions")
    result = zeros_like(x)
    for condition, function in zip(conditions, funclist, strict=True):
        if not callable(function):
            result[condition] = function
        elif (elements := x[condition]).size:
            result[condition] = function(elements, *args, **kw)
    return result


def choose(a: TensorLike, choices: Sequence[TensorLike], *, mode: Mode = "raise") -> Tensor:
    """Each element from the choice that `a` numbers there. All of them broadcast.

    `mode` says what becomes of a number out of range: "raise", "wrap" or "clip".
    """
    index = integers("choose", a, next((x for x in choices if isinstance(x, Tensor)), None))
    _, *options = alike(cast(index, dtypes.bool), *choices)
    if not options:
        raise ValueError("choose needs at least one choice")
    shape = broadcast_shapes(index.shape, *(option.shape for option in options))
    index = in_range(a if mode == "raise" else index, len(options), mode, index.device)
    stacked = stack([expand(option, shape) for option in options])
    return take_along_axis(stacked, expand(index, (1, *shape)), 0).reshape(shape)


def compress(condition: TensorLike, a: TensorLike, axis: int | None = None) -> Tensor:
    """The slices along `axis`, or elements of the flattened tensor, where a vector is true.

    Those past the end of the vector are left out. Their number is read from the device.
    """
    flags, x = as_tensors(condition, a)
    if flags.ndim != 1:
        raise ValueError(f"the condition must be a vector, not of shape {flags.shape}")
    x, axis = along(x, axis)
    if flags.size > x.shape[axis] and flags[x.shape[axis] :].any():
        raise IndexError(f"the condition holds past the {x.shape[axis]} elements of axis {axis}")
    return take(x, nonzero(flags)[0], axis)


def extract(condition: TensorLike, arr: TensorLike) -> Tensor:
    """The elements of `arr` where `condition` holds, with both flattened."""
    flags, x = as_tensors(condition, arr)
    return compress(flatten(flags), x)


def _check_ranks(a: TensorLike, kth: TensorLike, axis: int | None) -> None:
    x, axis = along(a, axis)
    for rank in as_integers(kth):
        if x.size and not -x.shape[axis] <= rank < x.shape[axis]:
            raise ValueError(f"kth {rank} is out of range for {x.shape[axis]} elements")


def partition(
    a: TensorLike,
    kth: TensorLike,
    axis: int | None = -1,
    kind: Literal["introselect"] = "introselect",
) -> Tensor:
    """A copy with the elements of ranks `kth` in their sorted places, and none larger before them.

    NumPy leaves the order of the others open, and here they are sorted too. For only the few
    smallest or largest, `topk` does less work.
    """
    _check_ranks(a, kth, axis)
    return sort(a, axis)


def argpartition(
    a: TensorLike,
    kth: TensorLike,
    axis: int | None = -1,
    kind: Literal["introselect"] = "introselect",
) -> Tensor:
    """The positions that would `partition` the tensor."""
    _check_ranks(a, kth, axis)
    return argsort(a, axis)
