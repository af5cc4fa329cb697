"""Node constructors for rewrites of the graph. They infer shapes, and trust their arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazyml.ir import dtypes, views
from lazyml.ir.dtypes import DType, Number
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.node import Node, Op, Reduction
from lazyml.ir.views import Shape, Span, View


def constant(value: Number, dtype: DType) -> Node:
    if dtype.is_complex:
        parts = (constant(value.real, dtype.real), constant(value.imag, dtype.real))
        return Node(Op.ELEMENTWISE, parts, (), dtype, "complex")
    # Text keeps -0.0 apart from 0.0, and makes NaN equal to itself, in cache keys.
    number = float(value) if dtype.is_float else int(value)
    return Node(Op.CONSTANT, (), (), dtype, repr(number))


def constant_value(node: Node) -> Number:
    return float(node.arg) if node.dtype.is_float else int(node.arg)


def full(shape: Shape, value: Number, dtype: DType) -> Node:
    return broadcast(constant(value, dtype), shape)


def iota(shape: Shape, axis: int) -> Node:
    """A tensor in which each element is its own coordinate along `axis`."""
    line = Node(Op.IOTA, (), (shape[axis],), dtypes.int32)
    return broadcast(reshape(line, (shape[axis],) + (1,) * (len(shape) - axis - 1)), shape)


def view(source: Node, how: View, *offsets: Node) -> Node:
    return Node(Op.VIEW, (source, *offsets), how.shape, source.dtype, how)


def is_view(node: Node, kind: views.ViewKind) -> bool:
    return node.op is Op.VIEW and node.arg.kind == kind


def reshape(source: Node, shape: Sequence[int]) -> Node:
    if is_view(source, "reshape"):
        source = source.inputs[0]
    shape = tuple(shape)
    return source if source.shape == shape else view(source, views.reshape(source.shape, shape))


def permute(source: Node, order: Sequence[int]) -> Node:
    if is_view(source, "permute"):
        order, source = [source.arg.parameters[axis] for axis in order], source.inputs[0]
    moved = [axis for axis in order if source.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(source, [source.shape[axis] for axis in order])
    return view(source, views.permute(source.shape, tuple(order)))


def swap_axes(source: Node, first: int, second: int) -> Node:
    order = list(range(len(source.shape)))
    order[first], order[second] = order[second], order[first]
    return permute(source, order)


def broadcast(source: Node, shape: Shape) -> Node:
    if is_view(source, "broadcast"):
        source = source.inputs[0]
    if source.size == math.prod(shape) > 0:
        return reshape(source, shape)
    return view(source, views.broadcast(source.shape, shape))


def _spans_along(shape: Shape, axis: int, span: Span) -> tuple[Span, ...]:
    return tuple(span if at == axis else Span(0, 1, extent) for at, extent in enumerate(shape))


def narrow(source: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    """Slice one axis: `length` elements, `step` apart, the lowest of which is at `start`."""
    if length == source.shape[axis] and step > 0:
        return source
    spans = _spans_along(source.shape, axis, Span(start, step, length))
    return view(source, views.slice_of(source.shape, spans))


def pad(source: Node, axis: int, before: int, after: int, fill: Number = 0) -> Node:
    """Pad one axis. A negative amount crops."""
    if not before and not after:
        return source
    shape = list(source.shape)
    shape[axis] += before + after
    spans = _spans_along(source.shape, axis, Span(before, 1, source.shape[axis]))
    how = views.embed(tuple(shape), spans)
    if fill == 0:
        return view(source, how)
    inside = view(full(source.shape, True, dtypes.bool), how)
    return elementwise("where", inside, view(source, how), constant(fill, source.dtype))


def elementwise(name: str, *operands: Node) -> Node:
    """Apply a function to operands of one dtype, broadcasting them."""
    rank = max(len(operand.shape) for operand in operands)
    aligned = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in operands]
    shape = tuple(max(extents) if min(extents) else 0 for extents in zip(*aligned, strict=True))
    inputs = tuple(broadcast(operand, shape) if operand.shape else operand for operand in operands)
    dtype = dtypes.bool if FUNCTIONS[name].gives_bool else operands[-1].dtype
    return Node(Op.ELEMENTWISE, inputs, shape, dtype, name)


def apply(name: str, *operands: Node | Number) -> Node:
    """Like `elementwise`, but numbers are allowed: they take the dtype of the last node."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
    return elementwise(name, *(x if isinstance(x, Node) else constant(x, dtype) for x in operands))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return Node(Op.CONCAT, tuple(pieces), tuple(shape), pieces[0].dtype, axis)


def bitcast(source: Node, dtype: DType) -> Node:
    return Node(Op.ELEMENTWISE, (source,), source.shape, dtype, "bitcast")


def cast(source: Node, dtype: DType) -> Node:
    if source.dtype is dtype:
        return source
    return Node(Op.ELEMENTWISE, (source,), source.shape, dtype, "cast")


def reduce(source: Node, combine: str, axes: Sequence[int]) -> Node:
    if all(source.shape[axis] == 1 for axis in axes):
        return source
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
    return Node(Op.REDUCE, (source,), shape, source.dtype, Reduction(combine, tuple(sorted(axes))))


def scan(source: Node, combine: str, axis: int) -> Node:
    return Node(Op.SCAN, (source,), source.shape, source.dtype, Reduction(combine, (axis,)))


def matmul(
    left: Node, right: Node, dtype: DType | None = None, choices: Node | None = None
) -> Node:
    inputs = (left, right) if choices is None else (left, right, choices)
    return Node(Op.MATMUL, inputs, (*left.shape[:-1], right.shape[-1]), dtype or left.dtype)


def boundary(source: Node) -> Node:
    """A node with the value of `source`, which forces that value to be stored."""
    return Node(Op.BOUNDARY, (source,), source.shape, source.dtype)


def without_repeats(index: Node) -> Node:
    """Undo a broadcast of `index`: the axes that it repeats along get extent 1."""
    if not is_view(index, "broadcast"):
        return index
    small = index.inputs[0]
    return reshape(small, (1,) * (len(index.shape) - len(small.shape)) + small.shape)
