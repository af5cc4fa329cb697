"""Sequences, which are lists of tensors, and optional values, which may be None."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazyml import ops
from lazyml.onnx.graph import Value
from lazyml.onnx.operators.movement import pieces
from lazyml.onnx.operators.table import (
    Static,
    integer,
    integers,
    operator,
)
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def construct(*xs: Tensor) -> list[Tensor]:
    return list(xs)


@operator("SequenceLength")
def length(sequence: Value) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def item(sequence: Value, position: Static) -> Value:
    return sequence[integer(position)]


@operator("SequenceInsert")
def insert(sequence: Value, x: Tensor, position: Static = None) -> list[Tensor]:
    at = len(sequence) if position is None else integer(position)
    if abs(at) > len(sequence):
        raise IndexError(f"position {at} is out of range for a sequence of {len(sequence)}")
    return [*sequence[:at], x, *sequence[at:]]


@operator("SequenceErase")
def erase(sequence: Value, position: Static = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[-1 if position is None else integer(position)]
    return rest


@operator("ConcatFromSequence")
def join(sequence: Value, *, axis: int, new_axis: int = 0) -> Tensor:
    return (ops.stack if new_axis else ops.concat)(sequence, axis)


@operator("SplitToSequence")
def split(x: Tensor, split: Static = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None and not keepdims:
        return list(ops.unstack(x, axis=axis))
    if split is not None and split.ndim:
        return pieces(x, axis, integers(split))
    step, extent = 1 if split is None else integer(split), x.shape[axis]
    return pieces(x, axis, [min(step, extent - start) for start in range(0, extent, step)])


@operator("Optional")
def optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@operator("OptionalHasElement")
def has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@operator("OptionalGetElement")
def element(x: Value) -> Value:
    if x is None:
        raise ValueError("the optional value is empty")
    return x
