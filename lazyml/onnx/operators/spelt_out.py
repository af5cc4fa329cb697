"""The operators that replace the groups of nodes that `patterns` finds, such as attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.views import Shape
from lazyml.nn import functional as F
from lazyml.onnx.graph import Node, Value, dtype_of
from lazyml.onnx.operators.activation import exact_log_softmax
from lazyml.onnx.operators.table import integers, on_device, operator
from lazyml.ops.arguments import broadcasts_to
from lazyml.tensor.tensor import Tensor

#: Adding a number below this to a score is the same as putting it in the score's place.
_ABSORBING = -1e30


class Found(NamedTuple):
    """The original nodes, and their inputs by name."""

    nodes: list[Node]
    values: dict[str, Value]

    def all(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    def reduced_axes(self, op: str, rank: int) -> list[int] | None:
        """The axes that every `op` node reduces and keeps, if they agree."""
        found = set()
        for node in self.all(op):
            axes = self.values.get(node.inputs[-1]) if node.inputs[1:] else None
            if isinstance(axes, Tensor) or not node.attributes.get("keepdims", 1):
                return None
            listed = integers(node.attributes.get("axes", axes))
            found.add(tuple(sorted(axis + rank * (axis < 0) for axis in listed)))
        return list(found.pop()) if len(found) == 1 else None


def _pattern(name: str) -> Callable[[Callable[..., Any]], None]:
    """Enter a function that takes a `Found`, and the pattern's variables as keywords."""

    def enter(function: Callable[..., Any]) -> None:
        @operator(name)
        def call(*inputs: Value, variables: dict[str, str], node: Node) -> Any:
            assert node.original is not None
            values = dict(zip(node.inputs, inputs, strict=True))
            named = {variable: values[name] for variable, name in variables.items()}
            return function(Found(node.original.nodes, values), **named)

    return enter


def _is_float(x: Value) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_float


def _number(value: Value, rank: int) -> float:
    """A host value that broadcasts as a number does. Any other gives NaN, which fails each test."""
    is_number = isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= rank
    return float(value.item()) if is_number else math.nan


@_pattern("lazyml.Attention")
def attention(
    found: Found,
    query: Value,
    keys: Value,
    value: Value,
    mask: Value = None,
    hidden: Value = None,
    visible: Value = None,
    fill: Value = None,
    blind: Value = None,
    zero: Value = None,
    **factors: Value,
) -> Any:
    """`keys` is transposed. A factor whose name ends in `_by` divides."""
    if not all(map(_is_float, (query, keys, value))):
        return NotImplemented
    rank, (softmax,) = query.ndim, found.all("Softmax")
    axis = softmax.attributes.get("axis", -1 if softmax.version >= 13 else 1)
    numbers = {name: _number(factor, rank) for name, factor in factors.items()}
    scores, wide = (*query.shape[:-1], *keys.shape[-1:]), dtypes.accumulator(query.dtype)
    if not (
        rank == keys.ndim == value.ndim > 2
        and axis in (-1, rank - 1)
        and query.dtype is keys.dtype is value.dtype
        and query.shape[:-2] == keys.shape[:-2] == value.shape[:-2]
        and all(0 < number < math.inf for number in numbers.values())
        and all(dtype_of(n.attributes["to"]) in (query.dtype, wide) for n in found.all("Cast"))
        and all(x is None or broadcasts_to(x.shape, scores) for x in (mask, hidden, visible))
        and (fill is None or _number(fill, rank) < _ABSORBING)
        and (zero is None or _number(zero, rank) == 0)
        and (blind is None or broadcasts_to(blind.shape, (*scores[:-1], 1)))
    ):
        return NotImplemented
    mask = on_device(mask)
    if fill is not None:
        shown = ~on_device(hidden) if visible is None else on_device(visible)
        filling = ops.where(shown, 0, on_device(fill))
        mask = filling if mask is None else filling + mask
    scale = math.prod(x ** (-1 if name.endswith("_by") else 1) for name, x in numbers.items())
    result = F.scaled_dot_product_attention(query, keys.mT, value, mask, scale=scale)
    return result if blind is None else ops.where(on_device(blind), 0, result)


def _normalized_shape(found: Found, x: Value, epsilon: Value, *weights: Value) -> Shape | None:
    """The last axes of `x`, if those are what the means run over and what the weights have."""
    if not _is_float(x) or not _number(epsilon, x.ndim) >= 0:
        return None
    axes = found.reduced_axes("ReduceMean", x.ndim)
    if not axes or axes[0] < 0 or axes != list(range(axes[0], x.ndim)):
        return None
    shape: Shape = x.shape[axes[0] :]
    return shape if all(w is None or w.shape == shape for w in weights) else None


@_pattern("lazyml.LayerNorm")
def layer_norm(
    found: Found, x: Value, epsilon: Value, weight: Value = None, bias: Value = None
) -> Any:
    if shape := _normalized_shape(found, x, epsilon, weight, bias):
        return F.layer_norm(x, shape, on_device(weight), on_device(bias), float(epsilon.item()))
    return NotImplemented


@_pattern("lazyml.RMSNorm")
def rms_norm(found: Found, x: Value, epsilon: Value, weight: Value = None) -> Any:
    if shape := _normalized_shape(found, x, epsilon, weight):
        return F.rms_norm(x, shape, on_device(weight), float(epsilon.item()))
    return NotImplemented


@_pattern("lazyml.Gelu")
def gelu(found: Found, x: Value) -> Any:
    return F.gelu(x) if _is_float(x) else NotImplemented


@_pattern("lazyml.TanhGelu")
def tanh_gelu(found: Found, x: Value) -> Any:
    return F.gelu(x, "tanh") if _is_float(x) else NotImplemented


@_pattern("lazyml.LogSoftmax")
def log_softmax(found: Found, x: Value) -> Any:
    axes = found.reduced_axes("ReduceSum", x.ndim)
    if _is_float(x) and axes and len(axes) == 1 and 0 <= axes[0] < x.ndim:
        return exact_log_softmax(x, axes[0])
    return NotImplemented


@_pattern("lazyml.Angle")
def angle(found: Found, y: Value, x: Value) -> Any:
    """As it was spelt, but that the origin has the angle 0, as it had before the export.

    Models take the phases of a spectrum so. Where a bin is empty, whether its parts are exactly 0
    depends on how the transform rounds, and one NaN would spread through the whole result.
    """
    y, x = on_device(y), on_device(x)
    slope = ops.atan(y / ops.where((x == 0) & (y == 0), 1, x))
    return ops.where(x < 0, ops.where(y > 0, slope + math.pi, slope - math.pi), slope)
