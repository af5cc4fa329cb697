"""Joining, repeating, padding and cutting into patches, and the gradients of views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.views import Window
from lazyml.ops.conversion import cast, expand
from lazyml.ops.movement import pad_constant, sliding_windows
from lazyml.ops.operands import part
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.assertions import asserted
from lazyml.torch.aten.creation import run_numbers
from lazyml.torch.aten.gradients import pulled_back
from lazyml.torch.aten.promotion import as_element, wide
from lazyml.torch.lowering import Result
from lazyml.torch.table import in_one_step, lowers

in_one_step("stack rot90 diag_embed diagonal_backward")
in_one_step("slice_scatter select_scatter diagonal_scatter as_strided_scatter")


@lowers("cat")
def cat(pieces: list[Tensor], axis: int, *, result: Result) -> Tensor:
    """An empty vector may stand among tensors of any shape, and still counts for the dtype."""
    pieces = [cast(piece, result.dtype) for piece in pieces if piece.size]
    if not pieces:
        return ops.zeros(result.shape, result.dtype)
    return ops.concat(pieces, axis) if len(pieces) > 1 else pieces[0]


@lowers("flip")
def flip(x: Tensor, axes: list[int]) -> Tensor:
    return ops.flip(x, tuple(axes)) if x.ndim else x


@lowers("roll")
def roll(x: Tensor, shifts: list[int], axes: list[int]) -> Tensor:
    return ops.roll(x, shifts, tuple(axes) or None) if x.size > 1 else x


@lowers("repeat")
def repeat(x: Tensor, counts: list[int]) -> Tensor:
    return ops.tile(x, counts)


@lowers("repeat_interleave.Tensor", meta=False)
def repeat_interleave(counts: Tensor, *, output_size: int | None) -> Tensor:
    """The positions to select. Their number is read, unless it is given."""
    if counts.ndim != 1 or counts.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError("repeats has to be a vector of int32 or int64")
    total = asserted(counts.sum(), (counts >= 0).all(), "repeats can not be negative")
    size = int(total) if output_size is None else output_size
    positions = cast(run_numbers(ops.cumsum(counts), size), counts.dtype)
    return asserted(positions, total == size, "output_size must be the sum of the repeats")


def _diagonal(x: Tensor, offset: int) -> int:
    return max(-x.shape[-2], min(offset, x.shape[-1]))


@lowers("tril")
def tril(x: Tensor, offset: int) -> Tensor:
    return ops.tril(x, _diagonal(x, offset))


@lowers("triu")
def triu(x: Tensor, offset: int) -> Tensor:
    return ops.triu(x, _diagonal(x, offset))


# The gradients of views


def _transposed(move: Callable[[Tensor], Tensor], shape: Sequence[int], y: Tensor) -> Tensor:
    """Add each element of `y` to the place in `shape` that `move` takes it from."""
    if not y.size:
        return ops.zeros(shape, y.dtype)
    if not y.dtype.is_inexact:
        raise NotImplementedError(f"the lazyml device cannot add back elements of {y.dtype}")
    return pulled_back(move, y, ops.zeros(shape, y.dtype))[0]


@lowers("slice_backward", meta=False)
def slice_backward(y: Tensor, shape: list[int], axis: int, *run: int) -> Tensor:
    return _transposed(lambda x: part(x, axis % x.ndim, *run), shape, y)


@lowers("select_backward", meta=False)
def select_backward(y: Tensor, shape: list[int], axis: int, at: int) -> Tensor:
    return _transposed(lambda x: x[(slice(None),) * (axis % x.ndim) + (at, ...)], shape, y)


@lowers("unfold_backward", meta=False)
def unfold_backward(y: Tensor, shape: list[int], axis: int, size: int, step: int) -> Tensor:
    if not shape:
        return y.sum(dtype=y.dtype)
    return _transposed(lambda x: sliding_windows(x, [Window(axis % x.ndim, size, step)]), shape, y)


# Padding. PyTorch lists the last axis first, and a negative width crops.


def _pairs(x: Tensor, widths: list[int]) -> list[tuple[int, int]]:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@lowers("constant_pad_nd")
def constant_pad(x: Tensor, widths: list[int], value: Any) -> Tensor:
    is_zero = value == 0 and math.copysign(1, value.real) > 0
    return pad_constant(x, _pairs(x, widths), 0 if is_zero else as_element(value, x))


def _mirrored(x: Tensor, axis: int, width: int) -> Tensor:
    return ops.flip(part(x, axis, 1, width + 1), axis)


def _repeated(x: Tensor, axis: int, width: int) -> Tensor:
    return expand(part(x, axis, 0, 1), (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def _padded(x: Tensor, widths: list[int], margin: Callable[[Tensor, int, int], Tensor]) -> Tensor:
    """`margin` gives what goes before a tensor. Joined views need no scatter for their gradient."""
    for axis, (before, after) in enumerate(_pairs(x, widths)):
        first = [margin(x, axis, before)] if before > 0 else []
        last = [ops.flip(margin(ops.flip(x, axis), axis, after), axis)] if after > 0 else []
        x = ops.concat([*first, x, *last], axis) if first or last else x
        x = part(x, axis, max(-before, 0), after if after < 0 else None)
    return x


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(x: Tensor, widths: list[int]) -> Tensor:
    return _padded(x, widths, _mirrored)


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(x: Tensor, widths: list[int]) -> Tensor:
    return _padded(x, widths, _repeated)


@lowers("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward")
def reflection_pad_backward(y: Tensor, x: Tensor, widths: list[int]) -> Tensor:
    return _transposed(lambda x: reflection_pad(x, widths), x.shape, wide(y))


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(y: Tensor, x: Tensor, widths: list[int]) -> Tensor:
    return _transposed(lambda x: replication_pad(x, widths), x.shape, wide(y))


# Patches


@lowers("im2col")
def im2col(
    x: Tensor, size: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    x = pad_constant(x, [(0, 0)] * (x.ndim - 2) + [(n, n) for n in padding], 0)
    windows = [Window(x.ndim - 2 + at, size[at], stride[at], dilation[at]) for at in range(2)]
    patches = ops.moveaxis(sliding_windows(x, windows), (-4, -3), (-2, -1))
    return ops.flatten(ops.flatten(patches, -2), -4, -2)


@lowers("col2im")
def col2im(columns: Tensor, image: list[int], *how: list[int], result: Result) -> Tensor:
    columns = cast(columns, dtypes.float32) if columns.dtype is dtypes.bool else columns
    return _transposed(lambda x: im2col(x, *how), result.shape, columns)
