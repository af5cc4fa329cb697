"""Checks and normal forms for shapes and axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from numpy.exceptions import AxisError

from lazyml.ir.views import Shape

Axes = int | Sequence[int] | None
ShapeLike = int | Sequence[int]


def is_sequence(values: object) -> bool:
    return isinstance(values, tuple | Sequence) or bool(getattr(values, "shape", ()))


def as_integers(values: ShapeLike) -> tuple[int, ...]:
    if is_sequence(values):
        return tuple(map(operator.index, values))  # type: ignore[arg-type]
    return (operator.index(values),)  # type: ignore[arg-type]


def as_shape(shape: ShapeLike) -> Shape:
    result = as_integers(shape)
    if result and min(result) < 0:
        raise ValueError(f"a shape cannot have negative extents: {result}")
    return result


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(own in (1, extent) for own, extent in pairs)


def as_axis(axis: int, rank: int) -> int:
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise AxisError(axis, rank)
    return axis % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Non-negative axes, in the order given. None means all."""
    if type(axes) is int:
        return (as_axis(axes, rank),)
    if axes is None:
        return tuple(range(rank))
    result = tuple(as_axis(axis, rank) for axis in as_integers(axes))
    if len(set(result)) != len(result):
        raise ValueError(f"an axis is repeated in {axes}")
    return result


@functools.lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)
