"""Finding values: in a sorted tensor, and among the elements of another."""

from __future__ import annotations

from typing import Literal

from lazyml.ir import dtypes
from lazyml.ops.arguments import Axes
from lazyml.ops.conversion import TensorLike, as_tensor, asarray, cast, common_device
from lazyml.ops.creation import as_positions, zeros
from lazyml.ops.elementwise import isnan, minimum, where
from lazyml.ops.indexing import nonzero, take, taken
from lazyml.ops.joining import stack
from lazyml.ops.movement import flatten, reshape
from lazyml.ops.promotion import prepare, promoted_dtype
from lazyml.ops.reduction import sum
from lazyml.ops.sorting import differ, key_columns, sort
from lazyml.tensor.tensor import Tensor


def _alike(first: TensorLike, second: TensorLike) -> tuple[Tensor, Tensor]:
    values = prepare((first, second))
    dtype, device = promoted_dtype(*values), common_device(*values)
    return asarray(values[0], dtype, device=device), asarray(values[1], dtype, device=device)


def searchsorted(
    x1: TensorLike,
    x2: TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: TensorLike = None,
) -> Tensor:
    """For each element of `x2`, the position at which it fits into the ascending vector `x1`.

    Among equal elements, `side` chooses the place before the first or after the last. If `x1` is
    not in order, `sorter` gives the indices that sort it.
    """
    line, wanted = _alike(x1, x2)
    if line.ndim != 1:
        raise ValueError(f"searchsorted needs a tensor with one axis, not shape {line.shape}")
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    columns = key_columns(line if sorter is None else take(line, sorter))
    pairs, length = list(zip(columns, key_columns(wanted), strict=True)), len(columns[0])
    # The answer is built bit by bit, from the highest.
    found = zeros(wanted.shape, dtypes.int32, device=line.device)
    for bit in reversed(range(length.bit_length())):
        further, passes = minimum(found + (1 << bit), length), None
        for keys, sought in reversed(pairs):
            key = taken(keys, further - 1)
            if passes is None:
                passes = key < sought if side == "left" else key <= sought
            else:
                passes = where(key == sought, passes, key < sought)
        found = where(passes, further, found)
    return as_positions(found, length)


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals any element of `x2`; with `invert`, whether none."""
    wanted, pool = _alike(x1, x2)
    if pool.size:
        line = sort(pool, None)
        nearest = taken(line, minimum(searchsorted(line, wanted), pool.size - 1))
        found = ~differ(nearest, wanted) & ~isnan(wanted)
    else:
        found = zeros(wanted.shape, dtypes.bool, device=wanted.device)
    return ~found if invert else found


def count_nonzero(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The number of non-zero elements over one axis or several, by default all."""
    return sum(cast(as_tensor(x), dtypes.bool), axis, keepdims=keepdims)


def flatnonzero(x: TensorLike, /) -> Tensor:
    """The positions of the non-zero elements of the flattened tensor."""
    return nonzero(flatten(x))[0]


def argwhere(x: TensorLike, /) -> Tensor:
    """The coordinates of the non-zero elements, one row for each."""
    x = as_tensor(x)
    if not x.ndim:
        return reshape(flatnonzero(x), (-1, 1))[:, :0]
    return stack(nonzero(x), 1)
