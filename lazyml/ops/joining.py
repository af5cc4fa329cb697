"""Joining tensors, and splitting one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from lazyml.ops.arguments import as_axis, as_integers, is_sequence
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors, joined, stacked
from lazyml.ops.indexing import narrow
from lazyml.ops.movement import flatten
from lazyml.ops.operands import alike
from lazyml.tensor.tensor import Tensor


def _tensors(arrays: Sequence[TensorLike], action: str) -> list[Tensor]:
    arrays = list(arrays)
    if not arrays:
        raise ValueError(f"there are no tensors to {action}")
    return as_tensors(*arrays)


def concat(arrays: Sequence[TensorLike], /, axis: int | None = 0) -> Tensor:
    """Join tensors end to end along `axis`, in their common dtype.

    Their other axes must have equal sizes. `axis=None` flattens them first.

        >>> lm.concat([lm.ones((2, 3)), lm.zeros((1, 3))]).shape
        (3, 3)
    """
    pieces = _tensors(arrays, "concatenate")
    if axis is None:
        pieces, axis = [flatten(piece) for piece in pieces], 0
    first = pieces[0].shape
    axis = as_axis(axis, len(first))
    for piece in pieces:
        shape = piece.shape
        if (
            len(shape) != len(first)
            or shape[:axis] + shape[axis + 1 :] != first[:axis] + first[axis + 1 :]
        ):
            raise ValueError(f"shapes {first} and {shape} cannot be joined along axis {axis}")
    return joined(pieces, axis)


def stack(arrays: Sequence[TensorLike], /, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis, which has the position `axis` in the result."""
    pieces = _tensors(arrays, "stack")
    return stacked(pieces, as_axis(axis, pieces[0].ndim + 1))


def array_split(
    x: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Tensor]:
    """Like `split`, but a count need not divide the axis: the first parts are then one longer."""
    x = as_tensor(x)
    extent = x.shape[as_axis(axis, x.ndim)]
    cuts = as_integers(indices_or_sections)
    if not is_sequence(indices_or_sections):
        if cuts[0] < 1:
            raise ValueError(f"cannot split into {cuts[0]} sections")
        length, longer = divmod(extent, cuts[0])
        cuts = tuple(number * length + min(number, longer) for number in range(1, cuts[0]))
    ranges = (range(extent)[start:stop] for start, stop in itertools.pairwise((0, *cuts, extent)))
    return [narrow(x, axis, run.start, len(run)) for run in ranges]


def split(x: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut `x` along `axis` into views: a number of equal parts, or at the given positions.

    An integer counts the parts, as in NumPy, where PyTorch takes it for their length.

        >>> [part.tolist() for part in lm.split(lm.arange(6), 2)]
        [[0, 1, 2], [3, 4, 5]]
    """
    pieces = array_split(x, indices_or_sections, axis)
    by_count = not is_sequence(indices_or_sections)
    if by_count and pieces[0].shape != pieces[-1].shape:
        raise ValueError(
            f"axis {axis} of shape {as_tensor(x).shape} does not split into "
            f"{indices_or_sections} equal sections"
        )
    return pieces


def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, as views without that axis. It undoes `stack`."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    return tuple(x[(slice(None),) * axis + (at, ...)] for at in range(x.shape[axis]))


def _of_rank(x: TensorLike, least: int, action: str) -> Tensor:
    tensor = as_tensor(x)
    if tensor.ndim < least:
        raise ValueError(f"{action} needs at least {least} axes, not shape {tensor.shape}")
    return tensor


def vsplit(ary: TensorLike, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    """`split` a tensor with two axes or more along axis 0."""
    return split(_of_rank(ary, 2, "vsplit"), indices_or_sections, 0)


def hsplit(ary: TensorLike, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    """`split` along axis 1, or a vector along its only axis."""
    x = _of_rank(ary, 1, "hsplit")
    return split(x, indices_or_sections, int(x.ndim > 1))


def dsplit(ary: TensorLike, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    """`split` along axis 2."""
    return split(_of_rank(ary, 3, "dsplit"), indices_or_sections, 2)


def _blocks(arrays: Any) -> tuple[int, list[TensorLike]]:
    """How deeply lists are nested, and what the innermost hold."""
    if isinstance(arrays, tuple):
        raise TypeError("block arranges lists, not tuples")
    if not isinstance(arrays, list):
        return 0, [arrays]
    parts = list(map(_blocks, arrays))
    if len({depth for depth, _ in parts}) != 1:
        raise ValueError("the lists of block must be nested equally deep, and none may be empty")
    return parts[0][0] + 1, [leaf for _, leaves in parts for leaf in leaves]


def block(arrays: Any) -> Tensor:
    """Assemble a tensor from nested lists of blocks. The innermost join along the last axis.

    >>> lm.block([[lm.ones((1, 2)), 2], [3, 4, 5]]).tolist()
    [[1.0, 1.0, 2.0], [3.0, 4.0, 5.0]]
    """
    depth, leaves = _blocks(arrays)
    tensors = alike(*leaves)
    rank, remaining = max(depth, *(x.ndim for x in tensors)), iter(tensors)

    def assembled(nested: Any, level: int) -> Tensor:
        if level:
            return concat([assembled(inner, level - 1) for inner in nested], -level)
        x = next(remaining)
        return x.reshape((1,) * (rank - x.ndim) + x.shape).copy()

    return assembled(arrays, depth)
